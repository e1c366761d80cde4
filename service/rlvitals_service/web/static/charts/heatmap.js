// One metric by rank and step.

import { series } from "../api.js";
import { fill, h } from "../dom.js";
import { formatOf, integer, steps } from "../format.js";
import { color } from "../theme.js";
import { badge, warningBadge } from "./card.js";
import { extent } from "./lines.js";
import { axis, MARGIN } from "./plot.js";
import { coversSeveralSteps, firstStep } from "./points.js";
import { ROUNDING } from "./scale.js";

const MAX_COLUMNS = 200;
const MAX_CELLS = 40_000;
const MAX_CROSSES = 200;
const MAX_LABELS = 11;
/** With more rows than this, an outline or a gap would cover the row itself. */
export const FEW_RANKS = 16;

/** From the lowest value to the highest. Warm colours are for bad values only. */
const SHADES = {
  higher: ["heat-0", "heat-1", "heat-2"],
  lower: ["heat-2", "heat-1", "heat-0"],
  neither: ["heat-0", "accent"],
};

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

function grid(rows, width, valueOf) {
  return rows.map(({ points }) => {
    const row = Array(width).fill(null);
    for (const point of points) row[point.column] = valueOf(point);
    return row;
  });
}

const ascending = (values) => values.filter((value) => value != null).sort((a, b) => a - b);

function medianOf(points) {
  const means = ascending(points.map((point) => point.mean));
  return means[means.length >> 1];
}

/** A cell of several steps shows its worst, or its most unusual, so that no spike is lost. */
function extremeOf(points, worse) {
  const median = medianOf(points);
  return ({ lowest_mean: low, highest_mean: high }) => {
    const isHigh = worse ? worse === "higher" : high - median >= median - low;
    return isHigh ? high : low;
  };
}

/** The values at the ends of the colour scale. Nothing on the good side of `usual` is shaded. */
function scaleEnds(values, worse, usual) {
  let [low, high] = [values[0] ?? 0, values.at(-1) ?? 0];
  if (worse === "higher" && usual != null && usual < high) low = usual;
  if (worse === "lower" && usual != null && usual > low) high = usual;
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (high - low > ROUNDING * size) return [low, high];
  return worse === "lower" ? [high - (size || 1), high] : [low, low + (size || 1)];
}

/** An outline around a thick row, and a bar on each side of a thin one. */
function suspectMarks(row, rowCount) {
  const mark = { type: "rect", name: "suspect", xref: "paper", y0: row - 0.5, y1: row + 0.5 };
  const line = { color: color("critical"), width: 1.5 };
  if (rowCount <= FEW_RANKS) return [{ ...mark, x0: 0, x1: 1, line }];
  const bar = { ...mark, xsizemode: "pixel", line, fillcolor: color("critical") };
  return [
    { ...bar, xanchor: 0, x0: -6, x1: -2 },
    { ...bar, xanchor: 1, x0: 2, x1: 9 },
  ];
}

/** As many rows' names as fit, the suspects' first. */
function rankAxis(names, suspectRows) {
  const spacing = Math.ceil(names.length / MAX_LABELS);
  const regular = names.map((_, row) => row).filter((row) => row % spacing === 0);
  const rows = [];
  for (const row of [...suspectRows, ...regular]) {
    if (rows.every((other) => Math.abs(other - row) >= spacing)) rows.push(row);
  }
  const suspect = (name) => `<span style="color:${color("critical")}"><b>${name}</b></span>`;
  return axis({
    type: "category",
    categoryarray: names,
    range: [names.length - 0.5, -0.5],
    showgrid: false,
    ticklabelstandoff: 7,
    tickvals: rows.map((row) => names[row]),
    ticktext: rows.map((row) => (suspectRows.includes(row) ? suspect(names[row]) : names[row])),
  });
}

/** Cells with a NaN or an infinity get a colour outside the scale, and a cross if they are few. */
function nonfiniteTraces(counts, columns, shared) {
  const cells = counts.flatMap((row, y) => row.flatMap((count, x) => (count ? [[x, y]] : [])));
  const solid = [0, 1].map((end) => [end, color("text")]);
  const z = counts.map((row) => row.map((count) => (count ? 1 : null)));
  return [
    cells.length > 0 && { ...shared, name: "nonfinite", z, colorscale: solid, hoverinfo: "skip" },
    cells.length > 0 &&
      cells.length <= MAX_CROSSES && {
        name: "crosses",
        mode: "markers",
        x: cells.map(([x]) => (columns[x].from + columns[x].to) / 2),
        y: cells.map(([, y]) => shared.y[y]),
        marker: { symbol: "x", size: 8, color: color("critical") },
        hoverinfo: "skip",
      },
  ].filter(Boolean);
}

const spanOf = ({ points }) => steps(firstStep(points[0]), points.at(-1).step);
const COMPACTED =
  "only the latest steps keep each rank's own values, as many as the setting keep_rank_steps.";

/**
 * `suspects` are ranks. `worse` is "higher", "lower" or null, and `before` is the healthy steps if
 * they are known. `quoted` is the step to describe when there is no cursor. An alert about
 * non-finite values says nothing of the finite ones, so it sets `isAboutNonfinite`.
 */
export async function heatmapFigure(source, window, options) {
  const { run, role, metric, attempt, launch } = source;
  const { suspects, before, quoted, isAboutNonfinite } = options;
  const limit = Math.max(1, Math.min(MAX_COLUMNS, Math.floor(MAX_CELLS / role.world_size)));
  const query = { run, role: role.role, metric, attempt, launch, by: "rank", points: limit };
  const found = await series({ ...query, ...window });
  const rows = found.filter(({ labels }) => labels.rank != null);
  const merged = found.find(({ labels }) => labels.rank == null);
  if (!rows.length && merged) return `The ranks of ${spanOf(merged)} were merged: ${COMPACTED}`;
  if (!rows.length) return "No rank reported it in these steps.";

  const worse = isAboutNonfinite ? null : options.worse;
  const points = rows.flatMap((row) => row.points);
  const columns = columnsOf(points);
  const z = grid(rows, columns.length, extremeOf(points, worse));
  const nonfinite = grid(rows, columns.length, (point) => point.nonfinite);
  const values = ascending(z.flat());
  const healthy = points.filter(({ step }) => step >= before?.from && step <= before.to);
  const usual = worse && medianOf(healthy);
  const [low, high] = scaleEnds(values, worse, usual);
  const shades = SHADES[worse ?? "neither"];
  const [format, names] = [formatOf(metric), rows.map(({ labels }) => `rank ${+labels.rank}`)];
  const describe = (row, column) =>
    nonfinite[row][column]
      ? `${integer(nonfinite[row][column])} non-finite`
      : format(z[row][column]);
  const shared = {
    type: "heatmap",
    x: [...columns.map(({ from }) => from - 0.5), columns.at(-1).to + 0.5],
    y: names,
    showscale: false,
    ygap: rows.length <= FEW_RANKS ? 2 : 0,
  };
  const trace = {
    ...shared,
    z,
    text: z.map((values, row) =>
      values.map((_, i) => `${steps(columns[i].from, columns[i].to)}: ${describe(row, i)}`),
    ),
    hovertemplate: "%{y}, %{text}<extra></extra>",
    hoverongaps: false,
    opacity: isAboutNonfinite ? 0.35 : 1,
    zmin: low,
    zmax: high,
    colorscale: shades.map((name, index) => [index / (shades.length - 1), color(name)]),
  };
  const suspectRows = suspects
    .map((rank) => rows.findIndex(({ labels }) => labels.rank === rank))
    .filter((row) => row >= 0);

  /** The rank that stands out in a column, in words. */
  function standingOut(column) {
    const [counts, cells] = [nonfinite, z].map((each) => each.map((row) => row[column]));
    const ordered = ascending(cells);
    const [word, row] = counts.some(Boolean)
      ? ["most", counts.indexOf(Math.max(...counts))]
      : worse === "lower"
        ? ["lowest", cells.indexOf(ordered[0])]
        : ["highest", cells.indexOf(ordered.at(-1))];
    const { from, to } = columns[column];
    return row >= 0 && `${word}: ${names[row]}, ${describe(row, column)} · ${steps(from, to)}`;
  }

  const hasNonfinite = points.some((point) => point.nonfinite);
  function read(element, cursor) {
    const step = cursor ?? quoted ?? columns.at(-1).to;
    const column = columns.findIndex(({ from, to }) => from <= step && step <= to);
    const gradient = shades.map((name) => `var(--${name})`).join(", ");
    const bar = h("span.scale", { style: `background: linear-gradient(90deg, ${gradient})` });
    const isConstant = values.at(-1) - values[0] <= ROUNDING * Math.abs(values[0]);
    const scale =
      isConstant
        ? h("small", `all ${format(values[0])}`)
        : [h("small", format(low)), bar, h("small", format(high))];
    fill(
      element,
      values.length > 0 && h("span.entry", scale),
      hasNonfinite && h("span.entry", h("span.nonfinite"), h("small", "non-finite")),
      column >= 0 && h("small.where", standingOut(column)),
    );
  }

  return {
    traces: [trace, ...nonfiniteTraces(nonfinite, columns, shared)],
    layout: {
      yaxis: rankAxis(names, suspectRows),
      margin: { ...MARGIN, l: Math.max(MARGIN.l, 14 + 7 * names.at(-1).length) },
      hovermode: "closest",
      shapes: suspectRows.flatMap((row) => suspectMarks(row, rows.length)),
    },
    range: extent(points, [source], window),
    sources: [source],
    rankCount: rows.length,
    read,
    notes: [
      merged && warningBadge(`${spanOf(merged)} merged`, `They are blank, because ${COMPACTED}`),
      points.some(coversSeveralSteps) &&
        badge("extremes", "A cell of several steps shows the most extreme."),
    ],
  };
}
