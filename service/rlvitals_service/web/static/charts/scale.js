// A value axis: its range, and ticks with enough digits to differ. Plotly's own would magnify
// rounding error into swings, repeat a label on a narrow range, and cut off a long one.

import { digitsToResolve, tickLabel } from "../format.js";
import { axis, MARGIN } from "./plot.js";

const PADDING = 0.06;
const MAX_INTERVALS = 5;
const PIXELS_PER_CHARACTER = 7;
/** Sums of float64 values that should be equal differ by far less than this share. */
export const ROUNDING = 1e-12;

const sequence = (first, last) => Array.from({ length: last - first + 1 }, (_, i) => first + i);

/** Round values from `low` to `high`, and the distance between them. */
function evenTicks(low, high) {
  const least = high / MAX_INTERVALS - low / MAX_INTERVALS;
  const unit = 10 ** Math.floor(Math.log10(least));
  const spacing = unit * ([1, 2, 5].find((each) => each * unit >= least) ?? 10);
  const multiples = sequence(Math.ceil(low / spacing), Math.floor(high / spacing));
  return { values: multiples.map((multiple) => multiple * spacing), spacing };
}

function logTicks(low, high) {
  const decades = Math.log10(high) - Math.log10(low);
  if (decades < 0.9) return evenTicks(low, high);
  const stride = Math.ceil(decades / MAX_INTERVALS);
  const leading = decades < 1.8 ? [1, 2, 5] : decades < 2.8 ? [1, 3] : [1];
  const values = sequence(Math.floor(Math.log10(low)), Math.floor(Math.log10(high)))
    .filter((power) => power % stride === 0)
    .flatMap((power) => leading.map((digit) => Number(`${digit}e${power}`)))
    .filter((value) => value >= low && value <= high);
  return { values, spacing: high };
}

const finite = (value) => Math.max(-Number.MAX_VALUE, Math.min(value, Number.MAX_VALUE));

function linearRange(least, most, isConstant, isShare) {
  const fromZero = isConstant || isShare;
  const [low, high] = fromZero ? [Math.min(least, 0), Math.max(most, 0)] : [least, most];
  if (high - low < 1e-300) return [0, 1];
  const padding = (isConstant ? 0.25 : PADDING) * finite(high - low);
  return [fromZero && !low ? 0 : low - padding, high + padding].map(finite);
}

function logRange(least, most, isConstant) {
  const factor = isConstant ? 3 : 10 ** (PADDING * (Math.log10(most) - Math.log10(least)));
  return [Math.max(least / factor, Number.MIN_VALUE), finite(most * factor)];
}

/**
 * The `layout` that fits these values, which must be positive for `log`, and the significant
 * `digits` that tell them apart.
 */
export function valueAxis(values, { log, isShare }) {
  const least = values.reduce((a, b) => Math.min(a, b), values[0] ?? 0);
  const most = values.reduce((a, b) => Math.max(a, b), least);
  const size = Math.max(-least, most);
  const isConstant = most - least <= ROUNDING * size;
  const range = (log ? logRange : linearRange)(least, most, isConstant, isShare);
  const { values: tickvals, spacing } = (log ? logTicks : evenTicks)(...range);
  const tickDigits = digitsToResolve(Math.max(-range[0], range[1]), spacing);
  const ticktext = tickvals.map((value) => tickLabel(value, tickDigits, isShare));
  const longest = Math.max(...ticktext.map((text) => text.length));
  const margin = { ...MARGIN, l: Math.max(MARGIN.l, 16 + PIXELS_PER_CHARACTER * longest) };
  const type = log ? "log" : "linear";
  const yaxis = axis({ type, range: log ? range.map(Math.log10) : range, tickvals, ticktext });
  return {
    layout: { yaxis, margin },
    digits: isConstant ? undefined : digitsToResolve(size, (most - least) / 10),
  };
}
