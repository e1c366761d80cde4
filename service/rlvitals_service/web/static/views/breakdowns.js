// The evidence's charts by step: a metric in total, and by rank, slice or criterion.

import { badge } from "../charts/card.js";
import { FEW_RANKS, heatmapFigure } from "../charts/heatmap.js";
import { fetchSeries, lineFigure } from "../charts/lines.js";
import { stepChart } from "../charts/steps.js";
import { CRITERION_PREFIX, describe, MAIN_ROLES } from "../data.js";
import { titleOf } from "../format.js";
import { LINE_COLORS, lineColor } from "../theme.js";
import { heading } from "./metrics.js";
import { criteriaOf, launchBadge, withSubject } from "./subject.js";

const titled = (title, meaning) => ({ name: title, title, meaning });

/** A source's series. Under an alert, the value beside the chart is that of the alert's step. */
async function seriesOf(source, { window, quoted }, by) {
  const [all, atStep] = await Promise.all([
    fetchSeries(source, window, by),
    quoted == null ? null : fetchSeries(source, { from: quoted, to: quoted }, by),
  ]);
  if (!atStep) return all;
  const key = ({ labels }) => JSON.stringify(labels);
  const exact = new Map(atStep.map((each) => [key(each), each.latest]));
  return all.map((each) => {
    const earlier = each.points.findLast(({ step }) => step <= quoted);
    return { ...each, latest: exact.get(key(each)) ?? earlier ?? each.points[0] };
  });
}

async function lineOf(source, found, style) {
  const [series] = await seriesOf(source, found);
  return { ...source, ...series, ...style };
}

/** What the run did in place of the steps that were rolled back, which shows whether that helped. */
async function relaunchLine(source, { window }) {
  const from = Math.max(window.from, source.redoneFrom ?? Infinity);
  if (from > window.to) return null;
  const current = { ...source, attempt: null, launch: null };
  const [series] = await fetchSeries(current, { from, to: window.to });
  const line = { ...current, ...series, rolled_back: null, label: "relaunch", color: "muted" };
  return series.points.length ? line : null;
}

export function total(roleName, metric) {
  async function figure(found) {
    const source = found.sourceOf(metric, roleName);
    const [own, relaunch] = await Promise.all([
      lineOf(source, found, { color: lineColor(0) }),
      relaunchLine(source, found),
    ]);
    const lines = relaunch ? [{ ...own, label: "this launch" }, relaunch] : [own];
    return lineFigure(lines, found.window, launchBadge(source));
  }
  const title = MAIN_ROLES.includes(roleName) ? titleOf(metric) : `${roleName}: ${titleOf(metric)}`;
  return stepChart(heading(metric, title), withSubject(figure));
}

export function byRank(metric) {
  async function figure(found) {
    const alert = found.isAlertsMetric ? found.alert : null;
    const suspects = found.suspects("rank");
    const drawn = await heatmapFigure(found, found.window, {
      suspects,
      quoted: found.quoted,
      worse: alert?.window.worse ?? describe(metric)?.worse,
      before: alert?.window.before,
      isAboutNonfinite: alert?.rule === "nonfinite",
    });
    const saysNothing = !!found.alert && drawn.rankCount === 1 && !suspects.length;
    chart.element.classList.toggle("optional", saysNothing);
    chart.element.classList.toggle("tall", drawn.rankCount > FEW_RANKS);
    if (saysNothing) return "Only one rank reports it.";
    if (typeof drawn === "string") return drawn;
    return { ...drawn, notes: [launchBadge(found), drawn.notes] };
  }
  const meaning = `${titleOf(metric)} on each rank. A suspect is marked.`;
  const chart = stepChart(titled("By rank", meaning), withSubject(figure));
  return chart;
}

export function bySlice(metric, label) {
  async function figure(found) {
    const all = await seriesOf(found, found, label);
    const valueOf = ({ labels }) => (Object.hasOwn(labels, label) ? labels[label] : null);
    if (all.every((each) => valueOf(each) == null)) return "This metric has no such slices here.";
    const isSuspect = (each) => found.suspects(label).includes(valueOf(each));
    const isFall = (found.isAlertsMetric && found.alert.window.worse) === "lower";
    const height = ({ lowest_mean: low, highest_mean: high }) => (isFall && low != null ? -low : high);
    const peak = ({ points }) => Math.max(...points.map((point) => height(point) ?? -Infinity));
    const top = all
      .toSorted((a, b) => isSuspect(b) - isSuspect(a) || peak(b) - peak(a))
      .slice(0, LINE_COLORS);
    const lines = all
      .filter((each) => top.includes(each))
      .map((each, index) => {
        const style = { label: valueOf(each) ?? "(no label)", color: lineColor(index) };
        return { ...found, ...each, ...style, isSuspect: isSuspect(each) };
      });
    const chosen = `Suspects, then the ${isFall ? "lowest" : "highest"}.`;
    const truncatedBadge = all.length > top.length && badge(`${top.length} of ${all.length}`, chosen);
    return lineFigure(lines, found.window, [launchBadge(found), truncatedBadge]);
  }
  return stepChart(titled(`By ${label}`, `${titleOf(metric)} in each slice.`), withSubject(figure));
}

export function byCriterion() {
  async function figure(found) {
    const requests = criteriaOf(found).map((name, index) => {
      const isSuspect = name === found.alert?.window.criterion;
      const style = { label: name, color: lineColor(index), isSuspect };
      return lineOf(found.sourceOf(CRITERION_PREFIX + name), found, style);
    });
    // The run's other launches may have used other criteria.
    const lines = (await Promise.all(requests)).filter(({ points }) => points.length);
    return lineFigure(lines, found.window, lines.length > 0 && launchBadge(lines[0]));
  }
  const meaning = "The share of tokens that each criterion alone would reject.";
  return stepChart(titled("By criterion", meaning), withSubject(figure));
}
