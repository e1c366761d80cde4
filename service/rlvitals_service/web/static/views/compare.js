// Several runs at the top of their page: the worst verdict, a row for each, and what sets them apart.

import { freshLink, link, linkWithin, view } from "../address.js";
import { data, runNamed } from "../data.js";
import { fill, h, stackingTable } from "../dom.js";
import { fetched } from "../fetched.js";
import { formatOf, integer, plural, steps } from "../format.js";
import { pill, verdict, worstFirst } from "../health.js";
import { shortened, withSharedWordsMuted } from "../names.js";
import { lineColor } from "../theme.js";

const MAX_SETTING_COLUMNS = 3;
const STEPS_AROUND_PARTING = 30;

const fetchComparison = fetched("compare");

/** The sidecar's comparison of the runs in view. */
export function readComparison() {
  const version = data.runs.map((run) => [run.run, run.heard_at]);
  return fetchComparison({ run: view().runs }, version);
}

/** The stroke that stands for a run, in the colour of its lines. */
export function runKey(name) {
  const index = data.runs.findIndex(({ run }) => run === name);
  return index >= 0 && h("i.key", { style: `background: var(--${lineColor(index)})` });
}

export const settingValue = (text) => (text == null ? h("span.muted", "not set") : h("code", text));

function removeLink(name) {
  const { runs, of } = view();
  const href = link({ run: runs.filter((each) => each !== name), of: of !== name && of });
  return h("a", { href, "aria-label": `Remove ${name}` }, "Remove");
}

function scoreColumn(found, { role, metric, title, values }) {
  function cell(name) {
    const value = values[found.runs.indexOf(name)];
    if (!value) return "–";
    const { best } = found;
    const isBest = best?.run === name && best.role === role && best.metric === metric;
    const text = formatOf(metric)(value.mean);
    return h(
      "span",
      { title: steps(value.first_step, value.step) },
      isBest && h(best.clear ? "span.badge.cause" : "span.badge", best.clear ? "best" : "ahead"),
      " ",
      text,
    );
  }
  const isPooled = values.some((value) => value && value.first_step !== value.step);
  return [isPooled ? `Recent ${title}` : title, cell];
}

function partingColumn({ runs, partings }) {
  function cell(name) {
    if (name === runs[0]) return h("span.muted", "baseline");
    const { step, metric, message } = partings.find(({ run }) => run === name) ?? {};
    const text = step == null ? "–" : [`step ${integer(step)} `, h("small", metric)];
    return h("span", { title: message }, text);
  }
  return ["Parts near", cell];
}

function settingColumn({ configured }, { key, values }) {
  const given = values.filter((text) => text != null);
  const short = shortened(given);
  function cell(name) {
    if (!configured.includes(name)) return "–";
    const text = values[configured.indexOf(name)];
    return h("span.setting", { title: text }, settingValue(short[given.indexOf(text)]));
  }
  const parts = key.split(/(?<=\.)/).map((part) => [part, h("wbr")]);
  return [h("span", parts), cell];
}

const settingsThatDiffer = (found) => found.differences.filter((each) => !each.incidental);

function columnsOf(found) {
  if (!found || found.runs.length < 2) return [];
  const settings = settingsThatDiffer(found).slice(0, MAX_SETTING_COLUMNS);
  return [
    ...found.scores.map((board) => scoreColumn(found, board)),
    partingColumn(found),
    ...settings.map((setting) => settingColumn(found, setting)),
  ];
}

function row(run, columns) {
  const { tone, word, reason } = verdict(run);
  const words = withSharedWordsMuted(run.run, data.runs.map((each) => each.run));
  const name = h("a", { href: freshLink({ run: run.run }), title: "Open it alone" }, words);
  return h(
    "tr",
    { "data-key": run.run },
    h("td", runKey(run.run), name, run.imported && [" ", h("span.badge", "imported")]),
    h("td", { title: reason }, pill(tone, word)),
    h("td", integer(run.step)),
    columns.map(([, cell]) => h("td", cell(run.run))),
    h("td", removeLink(run.run)),
  );
}

function partingFinding({ runs, partings }) {
  const [{ step, message }] = partings;
  if (step == null) {
    // The run that shares the most steps says the most.
    const [longest] = partings.toSorted((a, b) => b.shared_steps - a.shared_steps);
    return [longest.message, partings.length > 1 && " No other run clearly parts from it either."];
  }
  const zoom = { from: Math.max(0, step - STEPS_AROUND_PARTING), to: step + STEPS_AROUND_PARTING };
  return [message, " ", h("a", { href: linkWithin(runs[0], zoom) }, "Zoom there")];
}

/** In a sentence, how many settings differ, and which runs have no config to compare. */
export function differenceSummary(found) {
  const { runs, configured, reconfigured } = found;
  if (!configured.length) return "None of them has sent a config.";
  const count = settingsThatDiffer(found).length;
  const without = runs.filter((name) => !configured.includes(name));
  const differing = count === 1 ? "1 setting differs." : `${count || "No"} settings differ.`;
  const absent = `No config came from ${without.join(", ")}.`;
  const changed = `Earlier steps of ${reconfigured.join(", ")} ran with other settings.`;
  return [configured.length > 1 && differing, without.length && absent, reconfigured.length && changed]
    .filter(Boolean)
    .join(" ");
}

function findings({ reply: found, error }) {
  const gone = view().runs.filter((name) => !runNamed(name));
  const item = (label, ...content) => h("div", h("dt", label), h("dd", content));
  const configLink = h("a", { href: linkWithin(view().runs[0], { config: true }) }, "See the configs");
  return [
    gone.map((name) =>
      item("Missing", `There is no run named ${name}. It may have been deleted. `, removeLink(name)),
    ),
    error && item("Out of date", error),
    found?.runs.length > 1 && [
      found.best && item("Best", found.best.message),
      item("Parting", partingFinding(found)),
      item("Config", differenceSummary(found), " ", found.configured.length > 0 && configLink),
    ],
  ];
}

export function comparison() {
  const [words, rows, notes] = [h("div.words"), h("div"), h("dl.contrasts")];
  const heading = h("div", words);
  const element = h("section.card.comparison", { "aria-label": "Comparison" }, heading, rows, notes);

  function render() {
    const [worst] = worstFirst(data.runs);
    const { tone, word, reason } = verdict(worst);
    const title = plural(data.runs.length, "run");
    document.title = `${word} · ${title} · rlvitals`;
    heading.className = `verdict ${tone}`;
    const isAllWell = data.runs.every(({ health }) => ["healthy", "finished"].includes(health));
    const why = isAllWell && word !== "Unknown" ? "No warning is firing." : `${worst.run}: ${reason}`;
    fill(words, h("strong", word), h("div", h("h1", title), h("p", why)));

    const known = readComparison();
    const columns = columnsOf(known.reply);
    const headings = ["Run", "Health", "Step", ...columns.map(([name]) => name), ""];
    fill(
      rows,
      stackingTable(
        headings,
        data.runs.map((run) => row(run, columns)),
      ),
    );
    fill(notes, findings(known));
  }

  return { element, render };
}
