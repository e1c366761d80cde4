// An incident as the sidecar tells it: what happened, the cause, the way back, and its charts.

import { linkWithin, view } from "../address.js";
import { get } from "../api.js";
import { badge } from "../charts/card.js";
import { fetchSeries, lineFigure } from "../charts/lines.js";
import { stepChart } from "../charts/steps.js";
import { copyButton } from "../clipboard.js";
import { alertsOf, MAIN_ROLES, runNamed } from "../data.js";
import { arrange, fill, getOrCreate, h, stackingTable } from "../dom.js";
import { integer, steps, titleOf } from "../format.js";
import { pill } from "../health.js";
import { coalesced } from "../tasks.js";
import { lineColor } from "../theme.js";
import { heading } from "./metrics.js";

const REFRESH_GAP_MILLISECONDS = 1000;
const CERTAINTIES = {
  diagnosed: ["info", "Diagnosed"],
  possible: ["warning", "Possible"],
  located: ["idle", "Place known"],
  unknown: ["idle", "Unknown"],
};

/** The alert whose incident a run's tab opens: the leading one of the latest that matters. */
export function latestIncident(run) {
  const leaders = alertsOf(run.run).filter((alert) => alert.leads);
  const isOpen = (lead) =>
    alertsOf(run.run).some((each) => each.incident === lead.incident && each.state === "firing");
  const serious = leaders.filter((alert) => alert.severity !== "info");
  return (serious.findLast(isOpen) ?? serious.at(-1) ?? alertsOf(run.run).at(-1))?.id;
}

const section = (title, ...content) => h("section", h("h3", title), content);
const alertLink = (story, parameters) =>
  linkWithin(story.run, { ...parameters, from: null, to: null });
const nameOf = ({ role, metric }) =>
  MAIN_ROLES.includes(role) ? titleOf(metric) : `${titleOf(metric)} (${role})`;

function event(story, { step, title, text, notes, alert, severity }) {
  const evidence = alert != null && h("a", { href: alertLink(story, { alert }) }, "Evidence");
  const label = [`Step ${integer(step)}`, h("b", title), severity && pill(severity, severity)];
  return h(
    `li.${severity ?? "idle"}`,
    h("div.when", label, evidence),
    h("p", text),
    notes.map((note) => h(alert == null ? "p.setting" : "p.muted", note)),
  );
}

function nextSteps(story) {
  const { checkpoint, rollouts, worst } = story;
  const copyable = (text, what) =>
    h("div.copyable", h("code", text), copyButton("Copy", text, { "aria-label": `Copy ${what}` }));
  const href = rollouts && alertLink(story, { alert: rollouts.alert, rollouts: true });
  return [
    h("p", story.way_back),
    checkpoint && copyable(checkpoint, "the checkpoint's path"),
    rollouts
      ? h("p", h("a", { href }, `Read the rollouts of ${steps(rollouts.first, rollouts.last)}`))
      : h("p.muted", "No rollouts are kept from the trouble."),
    worst.length > 0 && h("p.muted", `Worst sequences: ${worst.join(", ")}`),
  ];
}

function figures({ periods, metrics }) {
  if (!periods.length) return null;
  const column = ({ label, first, last }) => [label, h("small", steps(first, last))];
  const row = (each) =>
    h(
      "tr",
      h("td", nameOf(each), !each.pooled && h("small", "not pooled")),
      each.figures.map((figure) => h("td", figure?.text ?? "–")),
    );
  return section("Figures", stackingTable(["Metric", ...periods.map(column)], metrics.map(row)));
}

function narrative(story) {
  const { cause } = story;
  return [
    h(
      "header",
      h("div", h("h2", story.title), h("p.muted", story.status)),
      copyButton("Copy as Markdown", story.markdown, { id: "copy-story", class: "primary" }),
    ),
    section("What happened", h("ol", story.events.map((each) => event(story, each)))),
    section(
      ["Cause", pill(...CERTAINTIES[cause.certainty])],
      h("p", cause.summary),
      cause.detail && h("p", cause.detail),
    ),
    figures(story),
    section("Where to go from here", nextSteps(story)),
  ];
}

export function storyView() {
  const [problem, text] = [h("p.failure", { role: "alert" }), h("div")];
  const [charts, cards] = [h("div.charts"), new Map()];
  const loading = h("p.nothing", "Loading…");
  const element = h("div.story", h("div.card.narrative", problem, loading, text), charts);
  const keyOf = ({ role, metric }) => JSON.stringify([role, metric]);
  let story;

  function chart(first) {
    async function figure() {
      const { metric, role, earlier } = story.metrics.find((m) => keyOf(m) === keyOf(first)) ?? first;
      const holder = runNamed(story.run)?.roles.find((each) => each.role === role);
      if (!holder) return "This run has not reported that metric.";
      // Every chart is given both ends, so that all of them have the same axis.
      const to = view().to ?? Math.max(story.last_step, view().from ?? 0);
      const window = { from: view().from ?? Math.min(story.first_step, to), to };
      const { attempt, launch } = earlier ?? {};
      const source = { run: story.run, role: holder, metric, attempt, launch, color: lineColor(0) };
      const note = earlier && badge("earlier launch", "The launch on which the alert fired.");
      const [series] = await fetchSeries(source, window);
      return lineFigure([{ ...source, points: [], ...series }], window, note);
    }
    return stepChart({ ...heading(first.metric, nameOf(first)), meaning: null }, figure);
  }

  async function load() {
    const { alert } = view();
    if (alert == null) return fill(loading, "Choose an alert to read its incident.");
    try {
      const found = await get(`alerts/${alert}/story`);
      if (!view().runs.includes(found.run)) throw new Error(`This run has no alert ${alert}.`);
      story = found;
      fill(problem);
    } catch (error) {
      fill(problem, error.message, story && " What is shown may be out of date.");
    }
    loading.hidden = true;
    if (!story) return;
    fill(text, narrative(story));
    const shown = story.metrics.map((each) => getOrCreate(cards, keyOf(each), () => chart(each)));
    arrange(charts, shown.map((card) => card.element));
    shown.forEach((card) => card.refresh());
  }

  // A zoom should not wait for the story, which is fetched at most once a second.
  const reload = coalesced(load, REFRESH_GAP_MILLISECONDS);
  let lastAddress = location.search;
  function refresh(changedRun) {
    if (lastAddress !== location.search) cards.forEach((card) => card.refresh());
    lastAddress = location.search;
    if (!changedRun || !story || changedRun === story.run) reload();
  }

  return { element, render() {}, refresh };
}
