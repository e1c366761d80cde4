// A small line without axes. It needs no Plotly, so the list of runs loads without it.

import { middle } from "./points.js";

const [WIDTH, HEIGHT, PAD] = [96, 24, 2];

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export function sparkline(points) {
  const defined = points.filter((point) => point.mean != null);
  // The scale includes zero, so that a constant's rounding error is never drawn as swings.
  const low = Math.min(0, ...defined.map((point) => point.lowest_mean));
  const high = Math.max(0, ...defined.map((point) => point.highest_mean));
  const [first, last] = [middle(points[0]), middle(points.at(-1))];
  const x = (point) => PAD + ((middle(point) - first) / (last - first || 1)) * (WIDTH - 2 * PAD);
  const y = (value) => HEIGHT - PAD - ((value - low) / (high - low || 1)) * (HEIGHT - 2 * PAD);
  const line = points.map((point, index) => {
    if (point.mean == null) return "";
    return `${points[index - 1]?.mean == null ? "M" : "L"}${x(point)} ${y(point.mean)}h0`;
  });
  const extremes = defined.map((p) => `M${x(p)} ${y(p.lowest_mean)}V${y(p.highest_mean)}`);
  const image = svg("svg", {
    class: "spark",
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    "aria-hidden": true,
  });
  image.append(
    svg("path", { d: extremes.join(""), opacity: 0.4 }),
    svg("path", { d: line.join("") }),
  );
  return image;
}
