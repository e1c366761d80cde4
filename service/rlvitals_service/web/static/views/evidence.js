// Where a change comes from: one metric by rank, slice and criterion, and the samples behind it.

import { change } from "../address.js";
import { badge } from "../charts/card.js";
import { heatmapFigure } from "../charts/heatmap.js";
import { fetchSeries, lineFigure } from "../charts/lines.js";
import { stepChart } from "../charts/steps.js";
import { CRITERION_PREFIX, MAIN_ROLES, runShown } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { titleOf } from "../format.js";
import { LINE_COLORS, lineColor } from "../theme.js";
import { menu } from "./controls.js";
import { LENGTH_LABEL, lengthsCard } from "./lengths.js";
import { heading } from "./metrics.js";
import { subject, withSubject } from "./subject.js";
import { whatIfCard } from "./whatif.js";
import { worstCard } from "./worst.js";

const titled = (title, meaning) => ({ name: title, title, meaning });

async function lineOf(source, window, style) {
  const [found] = await fetchSeries(source, window);
  return { ...source, ...style, ...found };
}

function total(metric) {
  const figure = async (found) => {
    const line = await lineOf(found.sourceOf(metric), found.window, { color: lineColor(0) });
    const earlier =
      line.attempt != null && badge("earlier launch", "The launch on which the alert fired.");
    return lineFigure([line], found.window, earlier);
  };
  return stepChart(heading(metric), withSubject(figure));
}

function byRank(metric) {
  const meaning = `${titleOf(metric)} on each rank. A suspect is outlined.`;
  const figure = (found) => heatmapFigure(found, found.window, found.suspects("rank"));
  return stepChart(titled("By rank", meaning), withSubject(figure));
}

function bySlice(metric, label) {
  async function figure(found) {
    const all = await fetchSeries(found, found.window, label);
    const valueOf = ({ labels }) => (Object.hasOwn(labels, label) ? labels[label] : null);
    if (all.every((each) => valueOf(each) == null)) return "This metric has no such slices here.";
    const isSuspect = (each) => found.suspects(label).includes(valueOf(each));
    const peak = ({ points }) =>
      Math.max(...points.map((point) => point.highest_mean ?? -Infinity));
    const top = all
      .toSorted((a, b) => isSuspect(b) - isSuspect(a) || peak(b) - peak(a))
      .slice(0, LINE_COLORS);
    const lines = all
      .filter((each) => top.includes(each))
      .map((each, index) => {
        const style = { label: valueOf(each) ?? "(no label)", color: lineColor(index) };
        return { ...found, ...style, ...each, isSuspect: isSuspect(each) };
      });
    const truncatedBadge =
      all.length > top.length &&
      badge(`${top.length} of ${all.length}`, "Suspects, then the highest.");
    return lineFigure(lines, found.window, truncatedBadge);
  }
  return stepChart(titled(`By ${label}`, `${titleOf(metric)} in each slice.`), withSubject(figure));
}

function criteriaOf(found) {
  const names = found.sourceOf("rejection_fraction")?.role.metrics ?? [];
  return names.filter((name) => name.startsWith(CRITERION_PREFIX));
}

function byCriterion() {
  async function figure(found) {
    const lines = criteriaOf(found).map((name, index) => {
      const style = { label: name.slice(CRITERION_PREFIX.length), color: lineColor(index) };
      return lineOf(found.sourceOf(name), found.window, style);
    });
    return lineFigure(await Promise.all(lines), found.window);
  }
  const meaning = "The share of tokens that each criterion alone would reject.";
  return stepChart(titled("By criterion", meaning), withSubject(figure));
}

/** The cards that this subject has something for, each as its name and how to make it. */
function cardsFor(found) {
  const { metric, role } = found;
  const rejection = found.sourceOf("rejection_fraction");
  const labels = role.labels.filter((label) => label !== LENGTH_LABEL);
  return [
    [`total ${metric}`, () => total(metric)],
    [`ranks ${metric}`, () => byRank(metric)],
    rejection && ["what if", whatIfCard],
    (rejection || found.sourceOf("k3")) && ["worst", worstCard],
    ...labels.map((label) => [`slice ${metric} ${label}`, () => bySlice(metric, label)]),
    criteriaOf(found).length > 0 && ["criteria", byCriterion],
    rejection?.role.labels.includes(LENGTH_LABEL) && ["lengths", lengthsCard],
  ].filter(Boolean);
}

export function evidenceView() {
  const [cards, element, nothing] = [new Map(), h("div.grid.evidence"), h("p.nothing")];
  const picker = menu("Metric", (value) => {
    const [role, metric] = JSON.parse(value);
    change({ role, metric }, true);
  });
  const refresh = () => cards.forEach((card) => card.refresh());
  let lastWindow;

  function render() {
    const found = subject();
    const isReady = typeof found !== "string";
    const key = (role, metric) => JSON.stringify([role, metric]);
    const options = runShown().roles.flatMap(({ role, metrics }) =>
      metrics.map((name) => [key(role, name), role === MAIN_ROLES[0] ? name : `${role}: ${name}`]),
    );
    picker.show(options, isReady ? key(found.role.role, found.metric) : "");
    fill(nothing, !isReady && found);
    arrange(
      element,
      isReady
        ? cardsFor(found).map(([name, make]) => getOrCreate(cards, name, make).element)
        : [nothing],
    );
    // The window follows the run's last step, which is learnt after the event that announces it.
    const previousWindow = lastWindow;
    lastWindow = JSON.stringify(found.window);
    if (previousWindow !== lastWindow) refresh();
  }

  return { element, control: picker.element, render, refresh };
}
