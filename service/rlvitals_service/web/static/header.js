// The bar that stays at the top. It says how far to trust the page, wherever the user has scrolled.

import { view } from "./address.js";
import { lastAnswer } from "./api.js";
import { data, mayAct } from "./data.js";
import { fill, h } from "./dom.js";
import { ago, integer, plural } from "./format.js";
import { isOutOfDate, verdict, worstFirst } from "./health.js";
import { connection } from "./live.js";

const CONNECTIONS = {
  connecting: ["idle", "Connecting", "Waiting for the sidecar's events."],
  live: ["good", "Live", "Each step shows as it arrives."],
  polling: ["warning", "Polling", "No events arrive, so the page asks every few seconds."],
  offline: ["critical", "Offline", "The sidecar does not answer. The page keeps trying."],
};

const byId = (id) => document.getElementById(id);
const sign = (tone, text, title) => h(`span.pill.${tone}`, { title }, text);

/** What sets a run's data apart from that of a live run on its first launch. */
const CAVEATS = [
  {
    applies: (run) => run.imported,
    tone: "info",
    words: () => "Imported",
    forSeveral: "imported",
    meaning: "This is history from a file. Its alerts notify nobody.",
  },
  {
    applies: (run) => !run.imported && run.state === "silent",
    tone: "warning",
    words: (run) => `Last heard ${ago(run.heard_at)}`,
    forSeveral: "not reporting",
    meaning: "It has stopped reporting, so its latest values are old.",
  },
  {
    applies: (run) => resumedAt(run) != null,
    tone: "idle",
    words: (run) => `Resumed from step ${integer(resumedAt(run))}`,
    forSeveral: "resumed",
    meaning: "A later launch took over. What the earlier one reported from there is rolled back.",
  },
];

const resumedAt = (run) => run.roles.find((role) => role.resumed_at.length)?.resumed_at.at(-1);

function caveat({ applies, tone, words, forSeveral, meaning }, runs) {
  const found = runs.filter(applies);
  if (!found.length) return null;
  if (runs.length === 1) return sign(tone, words(found[0]), meaning);
  const names = found.map(({ run }) => run).join(", ");
  return sign(tone, `${plural(found.length, "run")} ${forSeveral}`, `${names}: ${meaning}`);
}

function signs() {
  const runs = view().runs.length ? data.runs : null;
  if (!runs?.length) return null;
  const { tone, word, reason } = verdict(worstFirst(runs)[0]);
  return [sign(tone, word, reason), CAVEATS.map((each) => caveat(each, runs))];
}

function access() {
  if (!data.access?.needs_token) return null;
  if (mayAct()) return sign("idle", "Admin", "This token may acknowledge and mute alerts.");
  const title = "Give the admin token, to acknowledge and mute alerts.";
  return h("a.pill.idle", { href: `sign-in${location.search}`, title }, "Read only");
}

function problems() {
  const messages = connection.problem ? [connection.problem] : [...new Set(data.problems.values())];
  if (isOutOfDate() && data.runs) {
    const since = connection.problem && lastAnswer.at && new Date(lastAnswer.at).toLocaleString();
    messages.push(since ? `What is shown is from ${since}.` : "What is shown may be out of date.");
  }
  return messages.join(" ");
}

export function renderHeader() {
  const [tone, word, title] = CONNECTIONS[connection.state];
  Object.assign(byId("connection"), { className: `pill ${tone}`, title });
  fill(byId("connection"), word);
  fill(byId("place"), view().runs.join(", "));
  fill(byId("signs"), signs());
  fill(byId("access"), access());
  const text = problems();
  fill(byId("problem"), text);
  byId("problem").hidden = !text;
}

// Whatever else sticks to the top, or is scrolled to, goes below this bar.
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.setProperty("--header-height", `${target.offsetHeight}px`);
}).observe(byId("header"));
