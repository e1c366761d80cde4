// One metric by rank and step.

import { series } from "../api.js";
import { fill, h } from "../dom.js";
import { formatOf, steps } from "../format.js";
import { color } from "../theme.js";
import { badge } from "./card.js";
import { extent } from "./lines.js";
import { axis } from "./plot.js";
import { coversSeveralSteps, firstStep } from "./points.js";

const MAX_COLUMNS = 200;
const MAX_CELLS = 40_000;
const SHADES = ["heat-0", "heat-1", "heat-2"];

/**
 * Group the points into columns, and set each one's `column`. A point may cover several steps, and
 * fewer on a rank that missed some, so a column is a set of points whose steps overlap.
 */
function columnsOf(points) {
  const columns = [];
  for (const point of points.toSorted((a, b) => firstStep(a) - firstStep(b))) {
    const last = columns.at(-1);
    if (last && firstStep(point) <= last.to) last.to = Math.max(last.to, point.step);
    else columns.push({ from: firstStep(point), to: point.step });
    point.column = columns.length - 1;
  }
  return columns;
}

/** A cell of several steps shows the one furthest from the median, so that no spike is lost. */
function cells(rows, width) {
  const means = rows
    .flatMap((row) => row.points.map((point) => point.mean))
    .filter((m) => m != null);
  const median = means.sort((a, b) => a - b)[means.length >> 1];
  return rows.map(({ points }) => {
    const row = Array(width).fill(null);
    for (const { column, lowest_mean: low, highest_mean: high } of points) {
      row[column] = high - median >= median - low ? high : low;
    }
    return row;
  });
}

function outlineRow(row) {
  const span = { xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row + 0.5 };
  return { type: "rect", name: "suspect", ...span, line: { color: color("critical"), width: 1.5 } };
}

export async function heatmapFigure(source, window, suspects) {
  const { run, role, metric, attempt } = source;
  const limit = Math.max(1, Math.min(MAX_COLUMNS, Math.floor(MAX_CELLS / role.world_size)));
  const found = await series({
    run,
    role: role.role,
    metric,
    attempt,
    by: "rank",
    points: limit,
    ...window,
  });
  const rows = found.filter(({ labels }) => labels.rank != null);
  const points = rows.flatMap((row) => row.points);
  const columns = columnsOf(points);
  const z = cells(rows, columns.length);
  const values = z
    .flat()
    .filter((value) => value != null)
    .sort((a, b) => a - b);
  if (!values.length) return "These steps have no values by rank.";

  const [format, ranks] = [formatOf(metric), rows.map(({ labels }) => Number(labels.rank))];
  const [low, high] = [values[0], values.at(-1)];
  const trace = {
    type: "heatmap",
    x: [...columns.map(({ from }) => from - 0.5), columns.at(-1).to + 0.5],
    y: ranks.map((rank) => `rank ${rank}`),
    z,
    text: z.map((row) =>
      row.map((value, i) => `${steps(columns[i].from, columns[i].to)}: ${format(value)}`),
    ),
    hovertemplate: "%{y}, %{text}<extra></extra>",
    hoverongaps: false,
    zmin: low,
    zmax: high > low ? high : low + (Math.abs(low) || 1),
    colorscale: SHADES.map((name, index) => [index / (SHADES.length - 1), color(name)]),
    showscale: false,
    ygap: rows.length <= 32 ? 2 : 0,
  };
  const suspectRows = ranks.flatMap((rank, row) => (suspects.includes(`${rank}`) ? [row] : []));

  function read(element, step) {
    const column =
      step == null ? -1 : columns.findIndex(({ from, to }) => from <= step && step <= to);
    const top = z.reduce(
      (best, row, i) => ((row[column] ?? -Infinity) > (z[best][column] ?? -Infinity) ? i : best),
      0,
    );
    const value = z[top][column];
    const scale = h(
      "span.entry",
      h("small", format(low)),
      h("span.scale"),
      h("small", format(high)),
    );
    fill(
      element,
      scale,
      value != null && h("small.where", `highest: rank ${ranks[top]}, ${format(value)}`),
    );
  }

  const yaxis = axis({ type: "category", autorange: "reversed", showgrid: false });
  return {
    traces: [trace],
    layout: { yaxis, hovermode: "closest", shapes: suspectRows.map(outlineRow) },
    range: extent(points, [source], window),
    sources: [source],
    read,
    notes:
      points.some(coversSeveralSteps) &&
      badge("extremes", "A cell of several steps shows the most unusual."),
  };
}
