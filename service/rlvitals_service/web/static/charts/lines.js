// Series as lines, with their spikes, spread and unfinished steps.

import { view } from "../address.js";
import { describe } from "../data.js";
import { integer, steps } from "../format.js";
import { color } from "../theme.js";
import { badge, warningBadge } from "./card.js";
import { axis } from "./plot.js";
import * as maths from "./points.js";
import { readoutWriter } from "./readout.js";
import { valueAxis } from "./scale.js";

export { fetchLines, fetchSeries } from "./fetching.js";

const poolsSteps = (point) => !point.isGap && maths.coversSeveralSteps(point);

/** Give each gap a point without a value, which breaks the line there. */
function prepared(line) {
  const { smooth } = view();
  const asShown = (point) => ({
    ...point,
    // A derived metric is computed from pooled moments, so it has no mean of means.
    ...(describe(line.metric)?.derived && { mean_of_means: null }),
    // A point that pools more steps than the smoothing does is already the smoother of the two.
    ...(poolsSteps(point) && point.step - maths.firstStep(point) >= smooth && { smoothed: null }),
  });
  const gap = ([first_step, step]) => ({ first_step, step, state: "complete", isGap: true });
  const points = [...line.points.map(asShown), ...line.gaps.map(gap)];
  points.sort((a, b) => a.step - b.step);
  const isSmooth = points.some((point) => point.smoothed != null);
  return { ...line, isSmooth, points, latest: asShown(line.latest) };
}

/** Plotly's traces for one line. `floor` is the lowest value of a log axis, and otherwise 0. */
function traces({ points, isSmooth, color: name }, floor) {
  const x = points.map(maths.middle);
  const drawable = (value) => (value == null || (floor && value <= 0) ? null : value);
  const values = (field) => points.map((point) => drawable(point[field]));
  const line = (role, y, style) => ({ name: role, x, y, mode: "lines", line: style });
  const band = (role, bounds, opacity, width) => {
    const drawableBounds = bounds.map(([low, high]) => [
      low == null ? null : (drawable(low) ?? floor),
      drawable(high),
    ]);
    const style = { fill: "toself", fillcolor: color(name, opacity), mode: "lines" };
    return {
      name: role,
      ...maths.outline(x, drawableBounds),
      ...style,
      line: { width, color: color(name, 0.5) },
    };
  };
  const y = points.map((point) => drawable(point.smoothed ?? point.mean));
  const dots = (role, test, marker, heights = y) => {
    const pick = (list) => list.filter((_, index) => test(points[index], index));
    const trace = { name: role, x: pick(x), y: pick(heights), mode: "markers", cliponaxis: false };
    return trace.x.length > 0 && { ...trace, marker: { color: color(name), ...marker } };
  };
  const extremes = points.map((point) => [point.lowest_mean, point.highest_mean]);
  const isAlone = (_, i) => y[i] != null && y[i - 1] == null && y[i + 1] == null;
  const cross = { symbol: "x", size: 7, color: color("critical") };
  const nonfinite = dots(
    "nonfinite",
    (point) => point.nonfinite,
    cross,
    x.map(() => 0.97),
  );
  return [
    view().spread && band("spread", points.map(maths.spread), 0.12, 0),
    points.some(poolsSteps) && band("extremes", extremes, 0.2, isSmooth ? 0 : 1),
    isSmooth && line("raw", values("mean"), { color: color(name, 0.35), width: 1 }),
    view().naive &&
      line("naive", values("mean_of_means"), { color: color("text", 0.7), width: 1, dash: "dot" }),
    line("mean", y, { color: color(name), width: 1.6 }),
    dots("alone", isAlone, { size: 5 }),
    dots("unfinished", (point) => point.state !== "complete", { symbol: "circle-open", size: 7 }),
    nonfinite && { ...nonfinite, yaxis: "y2" },
  ].filter(Boolean);
}

/** The steps that a chart spans: the window's bounds, or else those of its points. */
export function extent(points, sources, { from, to }) {
  const first = points.reduce((least, point) => Math.min(least, maths.firstStep(point)), Infinity);
  const last = [...points, ...sources.map(({ role }) => role)].reduce(
    (most, { step }) => Math.max(most, step),
    0,
  );
  return [from ?? first, to ?? last];
}

const stepsOf = ({ first, last }) => steps(first, last);

function whyEmpty(lines, { from }) {
  const lost = lines.find((line) => line.rolled_back)?.rolled_back;
  if (lost) return `A rollback took away ${stepsOf(lost)}, which the run has not reached again.`;
  const ends = lines.flatMap((line) => line.reported?.last ?? []);
  if (ends.length && from > Math.max(...ends)) {
    return `The zoom starts after the last step, which is ${integer(Math.max(...ends))}.`;
  }
  return "Nothing was reported in these steps.";
}

/** What a reader must know of where these lines' values come from. */
function dataNotes(given, lines, [, to]) {
  const spans = lines
    .flatMap((line) => line.points.filter((point) => !point.isGap))
    .map((point) => point.step - maths.firstStep(point) + 1)
    .sort((a, b) => a - b);
  const width = spans[spans.length >> 1];
  const lost = given.filter((line) => line.rolled_back?.first <= to);
  const absent = given.filter((line) => !line.points.length && line.label != null);
  const names = (some) => some.map((line) => line.label ?? line.run).join(", ");
  return [
    width > 1 &&
      badge(`${integer(width)} steps a point`, "They are pooled exactly. Zoom in to see each one."),
    lines.some((line) => !line.pooled) &&
      badge("not pooled", "These came as means without counts, so each one weighs the same."),
    lost.length > 0 &&
      warningBadge(
        lost.length === 1 ? `${stepsOf(lost[0].rolled_back)} rolled back` : "steps rolled back",
        `Not reached again since the rollback: ${names(lost)}.`,
      ),
    absent.length > 0 &&
      warningBadge(`${absent.length} without values`, `Nothing in these steps: ${names(absent)}.`),
  ];
}

/** A line is a source `{run, role, metric}` with its series, a `color` and perhaps a `label`. */
export function lineFigure(given, window, notes = []) {
  const lines = given.filter((line) => line.points.length).map(prepared);
  if (!lines.length) return whyEmpty(given, window);
  const points = lines.flatMap((line) => line.points);
  const values = points
    .flatMap((point) => [point.mean, point.lowest_mean])
    .filter((v) => v != null);
  const positive = values.filter((value) => value > 0);
  const log = view().log && positive.length > 0 && values.every((value) => value >= 0);
  const floor = log ? positive.reduce((a, b) => Math.min(a, b)) : 0;
  const drawn = lines.flatMap((line) => traces(line, floor));
  const heights = drawn.flatMap((trace) => (trace.yaxis ? [] : trace.y)).filter(Number.isFinite);
  const { metric } = lines[0];
  const { layout, digits } = valueAxis(heights, { log, isShare: describe(metric)?.fraction });
  const range = extent(points, lines, window);
  return {
    traces: drawn,
    layout: { ...layout, yaxis2: axis({ overlaying: "y", range: [0, 1], visible: false }) },
    range,
    stops: [...new Set(points.map((point) => point.step))].sort((a, b) => a - b),
    sources: lines,
    read: readoutWriter(lines, digits),
    notes: [
      notes,
      dataNotes(given, lines, range),
      view().smooth > 1 &&
        lines.some((line) => line.latest.smoothed === undefined) &&
        badge("not smoothed", "It is derived after pooling, and an average of it would be wrong."),
      view().log && !log && badge("linear", "A log scale needs positive values."),
      log && positive.length < values.length && badge("zeros hidden", "A log scale has no zero."),
    ],
  };
}
