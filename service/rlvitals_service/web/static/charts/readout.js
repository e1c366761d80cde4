// The values beside a line chart: the latest, or those at the cursor.

import { view } from "../address.js";
import { fill, h } from "../dom.js";
import { formatOf, integer, steps } from "../format.js";
import { shortened } from "../names.js";
import { coversSeveralSteps, firstStep, nearest } from "./points.js";
import { ROUNDING } from "./scale.js";

const STATES = { open: "open: ranks still to come", partial: "partial: some ranks missing" };

const where = (point) => steps(firstStep(point), point.step);

function deviation({ mean, variance }) {
  const value = Math.sqrt(variance);
  return value > ROUNDING * Math.abs(mean) ? value : 0;
}

function remarks(line, point, format, isOnlyLine) {
  if (point.isGap) return ["not reported"];
  const { naive, spread } = view();
  return [
    STATES[point.state],
    coversSeveralSteps(point) &&
      `range ${format(point.lowest_mean)} to ${format(point.highest_mean)}`,
    point.smoothed != null && `smoothed ${format(point.smoothed)}`,
    spread && point.variance != null && `σ ${formatOf(line.metric)(deviation(point))}`,
    naive && `mean of means ${format(point.mean_of_means)}`,
    point.nonfinite && `${integer(point.nonfinite)} non-finite`,
    // Someone else's average has no count of its own.
    isOnlyLine && line.pooled && `n ${integer(point.count)}`,
  ];
}

/** Make the function that writes each line's value at a step, or its latest for null. */
export function readoutWriter(lines, digits) {
  const someArePooled = lines.some((line) => line.pooled);
  const labels = shortened(lines.map((line) => line.label ?? ""));

  function entry(line, point, sharesSteps) {
    const format = (value) => formatOf(line.metric)(value, digits);
    const extras = [
      !sharesSteps && where(point),
      ...remarks(line, point, format, lines.length === 1),
      someArePooled && !line.pooled && "not pooled",
    ];
    const key = line.label != null && [
      h("i", { style: `background: var(--${line.color})` }),
      h("span.label", { title: line.label }, labels[lines.indexOf(line)]),
    ];
    const tag = line.isSuspect ? "span.entry.suspect" : "span.entry";
    const value = h("span.keyed", key, h("b", format(point.mean)));
    return h(tag, value, h("small", extras.filter(Boolean).join(" · ")));
  }

  return (element, step) => {
    const points = lines.map((line) => (step == null ? line.latest : nearest(line.points, step)));
    const sharesSteps = new Set(points.map(where)).size === 1;
    const entries = lines.map((line, index) => entry(line, points[index], sharesSteps));
    fill(element, h("span.entries", entries), sharesSteps && h("small.where", where(points[0])));
  };
}
