// Numbers and names as text. What is undefined is a dash, never a zero.

import { describe } from "./data.js";

export const integer = (value) => (value == null ? "–" : value.toLocaleString("en-US"));

export function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(digits - 1);
  return size >= 10 ** digits ? integer(Math.round(value)) : `${Number(value.toPrecision(digits))}`;
}

export function percent(share) {
  if (share == null) return "–";
  const text = number(100 * share);
  return text === "100" && share < 1 ? ">99.9%" : `${text}%`;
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
