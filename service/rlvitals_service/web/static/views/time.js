// Where the time goes: a step's phases, tokens per second, and the slowest rank.

import { change, view } from "../address.js";
import { get } from "../api.js";
import { badge, card } from "../charts/card.js";
import { axis } from "../charts/plot.js";
import { valueAxis } from "../charts/scale.js";
import { stepChart } from "../charts/steps.js";
import { data } from "../data.js";
import { arrange, fill, getOrCreate, h, stackingTable } from "../dom.js";
import { integer, number, percent, steps } from "../format.js";
import { color, lineColor } from "../theme.js";
import { stepRange } from "./controls.js";

const POINTS = 200;
const NO_TIMINGS = 'No timings in these steps. Add some: with reporter.timer(step, "generate"): …';
const NO_TOKENS = "No token counts. Log each response's length with measure, as response_length.";

const seconds = (value) => (value == null ? "–" : `${number(value)} s`);
const nameOf = ({ name }, all) => name ?? (all.length > 1 ? "untimed" : "whole step");
const swatch = (shade) => h("i.phase", { style: `background: ${shade}` });
const span = ({ first_step, step }) => step - first_step + 1;
const centre = ({ first_step, step }) => (first_step + step) / 2;

/** Each name's place among the colours, so that compared runs agree. */
const places = new Map();
/** The line colours that are easiest to tell apart where they touch. */
const COLORS = [0, 1, 2, 3, 4, 9, 6, 7];
function shadeOf({ name }) {
  if (name == null) return color("muted", 0.35);
  const place = getOrCreate(places, name, () => places.size);
  return color(lineColor(COLORS[place % 8]), place % 16 < 8 ? 1 : 0.55);
}

/** What both charts share. `entries` words a point, and its point is the latest with no cursor. */
function figure(run, time, traces, layout, entries) {
  const [{ from, to }, { points }] = [view(), time];
  const role = data.runs?.find((each) => each.run === run)?.roles.find((r) => r.role === time.role);
  const averaged = "Each bar or point is the mean of several steps. Zoom in to see single steps.";
  return {
    traces,
    layout,
    range: [from ?? points[0].first_step, to ?? points.at(-1).step],
    sources: role ? [{ run, role, metric: null }] : [],
    notes: [
      time.steps > points.length && badge("averaged", averaged),
      time.overlapping && badge("phases overlap", "They add up to more than the step took."),
    ],
    read(element, step) {
      const holds = (point) => point.first_step <= step && step <= point.step;
      const point = step == null ? points.at(-1) : points.find(holds);
      const where = point ? steps(point.first_step, point.step) : steps(step, step);
      fill(element, h("span.entries", entries(point)), h("small.where", where));
    },
  };
}

function phasesFigure(run, time) {
  const { phases, points } = time;
  const traces = phases.map((phase, index) => ({
    type: "bar",
    x: points.map(centre),
    y: points.map((point) => point.phases[index]),
    width: points.map((point) => span(point) * (points.length > 60 ? 1 : 0.9)),
    marker: { color: shadeOf(phase) },
  }));
  const layout = { barmode: "stack", yaxis: axis({ rangemode: "tozero", tickformat: ",~r" }) };
  return figure(run, time, traces, layout, (point) => [
    h("span.entry", "step", h("b", seconds(point?.seconds))),
    phases.map((phase, index) => {
      const name = nameOf(phase, phases);
      const key = [swatch(shadeOf(phase)), h("span.label", { title: name }, name)];
      return h("span.entry", h("span.keyed", key, h("b", seconds(point?.phases[index]))));
    }),
  ]);
}

function tokensFigure(run, time) {
  if (!time.tokens) return NO_TOKENS;
  const trace = {
    type: "scatter",
    mode: time.points.length < 40 ? "lines+markers" : "lines",
    x: time.points.map(centre),
    y: time.points.map((point) => point.tokens_per_second),
    line: { color: color(lineColor(0)), width: 1.5 },
  };
  const { layout } = valueAxis([0, ...trace.y.filter(Number.isFinite)], {});
  return figure(run, time, [trace], layout, (point) => [
    h("span.entry", h("b", number(point?.tokens_per_second)), `${time.tokens} tokens`),
    h("span.entry", "overall", h("b", number(time.tokens_per_second))),
  ]);
}

function phaseRow(phase, { phases, rank_steps }) {
  const { slowest } = phase;
  const compared = slowest && [
    h(slowest.stands_out ? "b" : "span", `rank ${integer(slowest.rank)}`),
    `: ${seconds(slowest.seconds)}, others ${seconds(slowest.others_seconds)}`,
  ];
  return h(
    "tr",
    { "data-key": JSON.stringify(phase.name) },
    h("td", h("div.named", swatch(shadeOf(phase)), nameOf(phase, phases))),
    h("td", seconds(phase.seconds)),
    h("td", percent(phase.share)),
    rank_steps && h(slowest?.stands_out ? "td" : "td.even", compared ?? "–"),
  );
}

function section(run) {
  let reply;
  /** The three cards share one request, until the next refresh. */
  const shown = (draw) => async (tools) => {
    const { from, to } = view();
    const time = await (reply ??= get("time", { run, from, to, points: POINTS }));
    return time.points.length ? draw(time, tools) : NO_TIMINGS;
  };
  const heading = (title, meaning) => ({ name: title, title, meaning });
  const body = h("div.phases");
  function fillTable(time, { note }) {
    const ranks = time.rank_steps ? [`Slowest, ${steps(...time.rank_steps)}`] : [];
    note(steps(time.points[0].first_step, time.points.at(-1).step));
    const rows = time.phases.map((phase) => phaseRow(phase, time));
    fill(body, stackingTable(["Phase", "Per step", "Share", ...ranks], rows));
  }
  const cards = [
    stepChart(
      heading("Seconds per step", "Wall time in each phase, as the mean over the ranks."),
      shown((time) => phasesFigure(run, time)),
    ),
    card(
      heading("Phases", "A rank that is slow in one phase makes the others wait in a later one."),
      body,
      shown(fillTable),
    ),
    stepChart(
      heading("Tokens per second", "All ranks' tokens, over the time of the whole step."),
      shown((time) => tokensFigure(run, time)),
    ),
  ];
  const title = h("h2", run);
  const grid = h("div.grid.time", cards.map((each) => each.element));
  function refresh() {
    reply = null;
    for (const each of cards) each.refresh();
  }
  return { element: h("section.timed", title, grid), title, refresh };
}

function rangeToolbar() {
  const range = stepRange();
  const reset = h("button", { onclick: () => change({ from: null, to: null }, true) }, "Reset zoom");
  function render() {
    range.render();
    reset.disabled = view().from == null && view().to == null;
  }
  return { element: h("div.toolbar", h("span.range", range.element, reset)), render };
}

export function timeView() {
  const [element, sections] = [h("div"), new Map()];
  function render() {
    const shown = data.runs.map(({ run }) => getOrCreate(sections, run, () => section(run)));
    for (const { title } of shown) title.hidden = shown.length === 1;
    arrange(element, shown.map((each) => each.element));
  }
  const refresh = () => sections.forEach((each) => each.refresh());
  return { element, toolbar: rangeToolbar(), render, refresh };
}
