// The shares that a criterion would reject, against its threshold.
//
// The axis is the log of the threshold's score. For a ratio that is its distance from 1, so 1.001,
// 1.01 and 1.1 lie evenly apart, where a plain log axis would put them all at one end.

import { color, lineColor } from "../theme.js";
import { axis, draw, MARGIN, verticalLine } from "./plot.js";

export const UNITS = ["tokens", "sequences"];

const POWERS = Array.from({ length: 28 }, (_, i) => i - 13);
const multiples = (digits) => POWERS.flatMap((power) => digits.map((d) => Number(`${d}e${power}`)));
const [PIXELS_PER_CHARACTER, PIXELS_BETWEEN] = [6.5, 14];

/** A threshold's place on the axis, which rises as it gets looser. */
export function placeOf(threshold, bound) {
  const score = bound === "upper" ? threshold : Math.abs(Math.log(threshold));
  return Math.log10(Math.max(score, 1e-13));
}

/** Round thresholds, the roundest first. */
function roundThresholds(bound) {
  return [[1], [3], [2, 5], [1.5, 4, 7]].flatMap((digits) => {
    const round = multiples(digits);
    const [small, large] = [round.filter((v) => v < 1), round.filter((v) => v >= 2)];
    if (bound === "band") return [...small.map((v) => 1 + v), 2, ...large];
    if (bound === "lower") return [...small.map((v) => 1 - v), ...small.toReversed()];
    return round;
  });
}

function label(threshold) {
  const rounded = Number(threshold.toPrecision(14));
  return rounded < 1e-3 || rounded >= 1e5 ? rounded.toExponential() : `${rounded}`;
}

function ticks(bound, [low, high], pixels) {
  const chosen = [];
  const isClear = (a, b) =>
    (Math.abs(a.place - b.place) / (high - low)) * pixels >=
    ((a.text.length + b.text.length) / 2) * PIXELS_PER_CHARACTER + 2 * PIXELS_BETWEEN;
  for (const threshold of roundThresholds(bound)) {
    const tick = { place: placeOf(threshold, bound), text: label(threshold) };
    const fits = tick.place >= low && tick.place <= high;
    if (fits && chosen.every((other) => isClear(tick, other))) chosen.push(tick);
  }
  chosen.sort((a, b) => a.place - b.place);
  return { tickvals: chosen.map(({ place }) => place), ticktext: chosen.map(({ text }) => text) };
}

/** The curve without its strict end, which can stay flat for a dozen powers of ten. */
export function withoutFlatStart(curve) {
  const isFlat = (point) => UNITS.every((unit) => point[unit] >= 0.99 * curve[0][unit]);
  return curve.slice(Math.min(Math.max(0, curve.findLastIndex(isFlat)), curve.length - 2));
}

/** `chosen` gets a solid line, and each threshold of `inForce` a dashed one. */
export function drawThresholds(plot, { curve, bound }, chosen, inForce) {
  const place = (threshold) => placeOf(threshold, bound);
  const x = curve.map(({ threshold }) => place(threshold));
  const traces = UNITS.map((unit, index) => {
    const line = { color: color(lineColor(index)), width: 1.6 };
    return { name: unit, x, y: curve.map((each) => each[unit]), mode: "lines", line };
  });
  const marked = [chosen, ...inForce].filter((threshold) => threshold != null).map(place);
  const places = [...withoutFlatStart(curve).map(({ threshold }) => place(threshold)), ...marked];
  const padding = Math.max(0.04 * (Math.max(...places) - Math.min(...places)), 0.1);
  const range = [Math.min(...places) - padding, Math.max(...places) + padding];
  const shapes = [
    ...inForce.map((each) => ({ ...verticalLine(place(each), "muted", "dash"), name: "in force" })),
    ...(chosen == null ? [] : [verticalLine(place(chosen), "text")]),
  ];
  const pixels = plot.clientWidth - MARGIN.l - MARGIN.r;
  const xaxis = axis({ range, showgrid: false, tickangle: 0, ...ticks(bound, range, pixels) });
  const yaxis = axis({ tickformat: ".0%", range: [-0.03, 1.05], dtick: 0.5 });
  return draw(plot, traces, { xaxis, yaxis, shapes });
}
