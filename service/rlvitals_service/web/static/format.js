// Numbers and names as text. What is undefined is a dash, never a zero.

import { describe } from "./data.js";

export const integer = (value) => (value == null ? "–" : value.toLocaleString("en-US"));

const [USUAL_DIGITS, MAX_DIGITS] = [3, 15];

/** How many significant digits show a difference of `resolution` in a value of this size. */
export function digitsToResolve(size, resolution) {
  const digits = Math.floor(Math.log10(size)) - Math.floor(Math.log10(resolution)) + 1;
  return Math.min(Math.max(digits || 0, USUAL_DIGITS), MAX_DIGITS);
}

function significant(value, digits) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(digits - 1);
  if (size >= 10 ** digits) return integer(Math.round(value));
  const rounded = Number(value.toPrecision(digits));
  return size < 1000 ? `${rounded}` : rounded.toLocaleString("en-US", { maximumFractionDigits: 12 });
}

/** A ratio is read by how far it is from 1, so a value near 1 keeps two digits of that distance. */
export function number(value, digits) {
  if (value == null) return "–";
  const distance = Math.abs(value - 1);
  const needed = distance > 1e-9 && distance < 0.01 ? digitsToResolve(value, distance / 10) : 0;
  return significant(value, Math.max(digits ?? USUAL_DIGITS, needed));
}

export function percent(share, digits) {
  if (share == null) return "–";
  const text = significant(100 * share, digits ?? USUAL_DIGITS);
  return text === "100" && share < 1 ? ">99.9%" : `${text}%`;
}

/** A round value on an axis, without trailing zeros. */
export function tickLabel(value, digits, isShare) {
  const text = significant(isShare ? 100 * value : value, digits).replace(/\.?0*e/, "e");
  return isShare ? `${text}%` : text;
}

export const formatOf = (metric) => (describe(metric)?.fraction ? percent : number);
export const titleOf = (metric) => (metric === "rejection_fraction" ? "Mask rate" : metric);
export const plural = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
export const spaced = (name) => name.replaceAll("_", " ");
export const suspectName = (suspect) => Object.entries(suspect).flat().join(" ");

export function steps(first, last) {
  return first === last ? `step ${integer(last)}` : `steps ${integer(first)}–${integer(last)}`;
}

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const units = [
    [86400, "day"],
    [3600, "hour"],
    [60, "minute"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [];
  return unit ? `${plural(Math.floor(seconds / size), unit)} ago` : "just now";
}
