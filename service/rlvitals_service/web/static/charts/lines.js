// Series as lines, with their spikes, spread and unfinished steps.

import { view } from "../address.js";
import { series } from "../api.js";
import { describe } from "../data.js";
import { fill, h } from "../dom.js";
import { formatOf, integer, steps } from "../format.js";
import { color } from "../theme.js";
import { badge } from "./card.js";
import { axis } from "./plot.js";
import * as maths from "./points.js";

const POINTS = 600;

// A derived metric is computed from pooled moments. Averaging it over steps would give a different,
// wrong number, so it is never smoothed.
const isDerived = (metric) => describe(metric)?.derived;
const smoothingWindow = (metric) => (isDerived(metric) ? 0 : view().smooth);

/** A source's series, with the steps before `from` that smoothing needs. */
export function fetchSeries({ run, role, metric, attempt }, { from, to }, by) {
  const leadIn = smoothingWindow(metric);
  const range = { from: from && Math.max(0, from - leadIn), to, points: POINTS + leadIn };
  return series({ run, role: role.role, metric, attempt, by, ...range });
}

/** Add each point's smoothed value, and drop the lead-in that was fetched only to smooth. */
function prepared(line, from) {
  const window = smoothingWindow(line.metric);
  const smooth = window > 1 ? maths.smoothed(line.points, window) : null;
  const undefinedFields = isDerived(line.metric) && { mean_of_means: null };
  const points = line.points.map((point, i) => ({
    ...point,
    ...undefinedFields,
    smooth: smooth?.[i],
  }));
  return {
    ...line,
    isSmooth: !!smooth,
    points: points.filter((point) => point.step >= (from ?? 0)),
  };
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
  const y = values(isSmooth ? "smooth" : "mean");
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
    points.some(maths.coversSeveralSteps) && band("extremes", extremes, 0.2, 1),
    isSmooth && line("raw", values("mean"), { color: color(name, 0.35), width: 1 }),
    view().naive &&
      line("naive", values("mean_of_means"), { color: color("text", 0.7), width: 1, dash: "dot" }),
    line("mean", y, { color: color(name), width: 1.6 }),
    dots("alone", isAlone, { size: 5 }),
    dots("unfinished", (point) => point.state !== "complete", { symbol: "circle-open", size: 7 }),
    nonfinite && { ...nonfinite, yaxis: "y2" },
  ].filter(Boolean);
}

/** Make the function that writes each line's value at a step beside the chart. */
function readoutWriter(lines) {
  const { naive, spread } = view();
  const pick = ({ points }, step) =>
    step == null ? maths.latest(points) : maths.nearest(points, step);
  const where = (point) => steps(maths.firstStep(point), point.step);

  function entry(line, point, shared) {
    const format = formatOf(line.metric);
    const extras = [
      !shared && where(point),
      point.state !== "complete" && point.state,
      maths.coversSeveralSteps(point) &&
        `${format(point.lowest_mean)} to ${format(point.highest_mean)}`,
      line.isSmooth && `smoothed ${format(point.smooth)}`,
      spread && point.variance != null && `σ ${format(Math.sqrt(point.variance))}`,
      naive && `mean of means ${format(point.mean_of_means)}`,
      point.nonfinite && `${integer(point.nonfinite)} non-finite`,
      lines.length === 1 && `n ${integer(point.count)}`,
    ];
    const key = line.label != null && [
      h("i", { style: `background: var(--${line.color})` }),
      line.label,
    ];
    const tag = line.isSuspect ? "span.entry.suspect" : "span.entry";
    return h(tag, key, h("b", format(point.mean)), h("small", extras.filter(Boolean).join(" · ")));
  }

  return (element, step) => {
    const points = lines.map((line) => pick(line, step));
    const shared = new Set(points.map(where)).size === 1;
    const entries = lines.map((line, index) => entry(line, points[index], shared));
    fill(element, h("span.entries", entries), shared && h("small.where", where(points[0])));
  };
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

/** A line is a source `{run, role, metric}` with `points`, a `color` and perhaps a `label`. */
export function lineFigure(given, window, notes = []) {
  const lines = given
    .map((line) => prepared(line, window.from))
    .filter((line) => line.points.length);
  if (!lines.length) return "Nothing was reported in these steps.";
  const points = lines.flatMap((line) => line.points);
  const values = points
    .flatMap((point) => [point.mean, point.lowest_mean])
    .filter((v) => v != null);
  const positive = values.filter((value) => value > 0);
  const log = view().log && positive.length > 0 && values.every((value) => value >= 0);
  const floor = log ? Math.min(...positive) : 0;
  const { metric } = lines[0];
  const isShare = describe(metric)?.fraction;
  const logFormat = floor < 1e-4 ? ".3~e" : ".3~g"; // More zeros would not fit in the margin.
  const ticks = { nticks: 5, tickformat: isShare ? ".3~p" : log ? logFormat : "" };
  // Plotly would label every digit of a short log axis, and they overlap.
  const ratio = Math.max(...positive) / floor;
  if (log && ratio > 3 && ratio < 300) ticks.dtick = "D2";
  // Plotly would span a constant by ±1, where a small one looks like zero.
  const isConstant = values.every((value) => value === values[0]);
  const yaxis = axis({
    type: log ? "log" : "linear",
    rangemode: isShare || isConstant ? "tozero" : "normal",
    ...ticks,
  });
  return {
    traces: lines.flatMap((line) => traces(line, floor)),
    layout: { yaxis, yaxis2: axis({ overlaying: "y", range: [0, 1], visible: false }) },
    range: extent(points, lines, window),
    sources: lines,
    read: readoutWriter(lines),
    notes: [
      notes,
      lines.some((line) => line.role.unpooled?.includes(line.metric)) &&
        badge("not pooled", "Imported as means without counts, so each one weighs the same."),
      view().smooth > 1 &&
        !smoothingWindow(metric) &&
        badge("not smoothed", "It is derived after pooling, and an average of it would be wrong."),
      view().log && !log && badge("linear", "A log scale needs positive values."),
      log && positive.length < values.length && badge("zeros hidden", "A log scale has no zero."),
    ],
  };
}
