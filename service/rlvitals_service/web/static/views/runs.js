// The front page: every run, or how to start one.

import { change, freshLink, view } from "../address.js";
import { series } from "../api.js";
import { coversSeveralSteps, latest } from "../charts/points.js";
import { sparkline } from "../charts/sparkline.js";
import { data, HEADLINE, roleWith, runNamed } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { ago, formatOf, integer, plural, titleOf } from "../format.js";
import { firing, pill, ranks, standing, stateOf, verdict } from "../health.js";
import { whenVisible } from "../tasks.js";
import { searchBox } from "./controls.js";

const SPARK_POINTS = 48;

function welcome() {
  const lines = `import rlvitals as rv

reporter = rv.Reporter("my-run", "${location.origin}${location.pathname.slice(0, -1)}")

# In the training loop, on every rank:
reporter.log(step, rv.policy_stats(logp, old_logp, mask, advantages=advantages))
reporter.log(step, rv.mismatch_stats(old_logp, rollout_logp, mask) + rv.rejection_stats(mask, kept))
reporter.end_step(step)`;
  return h(
    "section.card.welcome",
    h("h1", "No runs yet"),
    h("p", "Add these lines to your trainer. The run appears here with its first step."),
    h("pre", { tabindex: 0 }, lines),
    h("p", "To see one first, run ", h("code", "rlvitals demo"), "."),
  );
}

async function trend(run, metric) {
  const role = roleWith(run, metric)?.role;
  const read = async (query) => (await series({ run: run.run, role, metric, ...query }))[0]?.points;
  const points = role && (await read({ points: SPARK_POINTS }));
  if (!points) return h("span.muted", "–");
  const recent = coversSeveralSteps(points.at(-1)) && (await read({ from: points.at(-2).step }));
  return [sparkline(points), h("b", formatOf(metric)(latest(recent || points).mean))];
}

function row(name, onChoose) {
  const box = h("input", { type: "checkbox", "aria-label": `Compare ${name}`, onchange: onChoose });
  const [health, about, step, reporting] = ["health", "about", "fact", "fact"].map((c) =>
    h(`div.${c}`),
  );
  step.dataset.label = "Step";
  reporting.dataset.label = "Ranks";
  const trends = HEADLINE.map((metric) => h("div.trend", { "data-label": titleOf(metric) }));
  const why = h("div.why");
  const element = h("li.run", box, health, about, step, reporting, trends, why);
  let metrics;

  const refresh = whenVisible(element, async () => {
    const failed = (error) => h("span.muted", { title: error.message }, "unavailable");
    const contents = await Promise.all(HEADLINE.map((m) => trend(runNamed(name), m).catch(failed)));
    contents.forEach((content, index) => fill(trends[index], content));
  });

  function render(run) {
    const [{ tone, word }, [alert, ...others]] = [verdict(run), standing(run)];
    const more = others.length > 0 && h("small", ` and ${plural(others.length, "more alert")}`);
    fill(health, pill(tone, word));
    fill(
      about,
      h("a.name", { href: freshLink({ run: name }) }, name),
      h("small", `${stateOf(run)} · heard ${ago(run.heard_at)}`),
    );
    const href = alert && freshLink({ run: name, alert: alert.id });
    const isQuoted = run.error == null || alert?.message.includes(run.error);
    fill(
      why,
      !isQuoted && h("div", `It raised ${run.error}`),
      alert && [h("a", { href, "data-key": alert.id }, alert.message), more],
    );
    fill(step, integer(run.step));
    fill(reporting, ranks(run.roles[0]));
    const previous = metrics;
    metrics = HEADLINE.filter((metric) => roleWith(run, metric)).join();
    if (previous !== metrics) refresh();
  }

  return { element, box, render, refresh };
}

export function runsView() {
  const rows = new Map();
  const chosen = () => [...rows].filter(([, { box }]) => box.checked).map(([name]) => name);
  const onclick = () => change({ run: chosen(), search: null }, true);
  const compare = h("button", { disabled: true, onclick }, "Compare");
  const onChoose = () => (compare.disabled = chosen().length < 2);
  const [summary, list, search] = [h("span.muted"), h("ul"), searchBox("Search runs")];
  const headings = ["", "Health", "Run", "Step", "Ranks", ...HEADLINE.map(titleOf)];
  const head = h(
    "div.run.head",
    headings.map((text) => h("div", text)),
  );
  const bar = h("div.title", h("h1", "Runs"), summary, search.element, compare);
  const [listing, empty] = [h("section", bar, h("div.card.runs", head, list)), welcome()];
  const element = h("div");

  function render() {
    const alerting = data.runs.filter((run) => firing(run).length).length;
    document.title = alerting ? `(${alerting}) rlvitals` : "rlvitals";
    fill(
      summary,
      plural(data.runs.length, "run"),
      alerting > 0 && `, ${alerting} with alerts firing`,
    );
    // Not by when they were last heard, or live runs would keep swapping places.
    const isLive = (run) => run.state === "running";
    const shown = data.runs
      .filter((run) => run.run.toLowerCase().includes(view().search.toLowerCase()))
      .sort((a, b) => isLive(b) - isLive(a) || b.created_at - a.created_at);
    for (const run of shown) getOrCreate(rows, run.run, () => row(run.run, onChoose)).render(run);
    arrange(
      list,
      shown.map((run) => rows.get(run.run).element),
    );
    arrange(element, [data.runs.length ? listing : empty]);
    search.render();
  }

  function refresh(run) {
    for (const [name, each] of rows) if (run == null || run === name) each.refresh();
  }

  return { element, render, refresh };
}
