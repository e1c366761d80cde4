// Every metric of the runs in view: the vitals, then the rest by group.

import { linkWithin, view } from "../address.js";
import { fetchLines, lineFigure } from "../charts/lines.js";
import { stepChart } from "../charts/steps.js";
import { data, describe, HEADLINE, MAIN_ROLES } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { titleOf } from "../format.js";
import { lineColor } from "../theme.js";
import { searchBox } from "./controls.js";

const HEADLINE_GROUP = "Vitals";
const VITALS = ["reward", ...HEADLINE, "entropy"];
const GROUPS = [
  HEADLINE_GROUP,
  "Rejection",
  "Engine mismatch",
  "Policy drift",
  "Rollouts",
  "Critic",
];

/** The trainer and the driver share charts, under the family null. Any other role has its own. */
const familyOf = ({ role }) => (MAIN_ROLES.includes(role) ? null : role);

function groupOf(family, metric) {
  if (family != null) return `Role ${family}`;
  if (VITALS.includes(metric)) return HEADLINE_GROUP;
  return describe(metric)?.group ?? (metric.match(/^[^/]+\//)?.[0] || "Other");
}

export function heading(metric, title = titleOf(metric)) {
  const { meaning, over } = describe(metric) ?? {};
  const name = titleOf(metric);
  return {
    name,
    title,
    tag: name !== metric && metric,
    meaning: meaning ? `${meaning} Over ${over}.` : " ",
  };
}

function sourcesOf(family, metric) {
  const runs = data.runs ?? [];
  return runs.flatMap(({ run, roles }, index) => {
    const holders = roles.filter(
      (role) => familyOf(role) === family && role.metrics.includes(metric),
    );
    return holders.map((role, place) => {
      const names = [runs.length > 1 && run, holders.length > 1 && role.role].filter(Boolean);
      const color = lineColor(index + place * runs.length);
      return { run, role, metric, color, label: names.join(" ") || null };
    });
  });
}

function chart(family, metric) {
  const title = h("a", { title: "Break it down by rank and slice" }, titleOf(metric));
  function relink() {
    const holders = sourcesOf(family, metric).map(({ run }) => run);
    const run = holders.find((name) => name === view().of) ?? holders[0];
    title.href = linkWithin(run, { metric, role: family });
  }
  relink();
  return stepChart(heading(metric, title), async () => {
    const window = view();
    relink();
    return lineFigure(await fetchLines(sourcesOf(family, metric), window), window);
  });
}

function listed() {
  const found = new Map();
  for (const role of data.runs.flatMap((run) => run.roles)) {
    for (const metric of role.metrics) {
      const family = familyOf(role);
      const key = JSON.stringify([family, metric]);
      found.set(key, { key, family, metric, group: groupOf(family, metric) });
    }
  }
  const place = (list, item) => (list.includes(item) ? list.indexOf(item) : list.length);
  return [...found.values()].sort(
    (a, b) =>
      place(GROUPS, a.group) - place(GROUPS, b.group) ||
      a.group.localeCompare(b.group) ||
      place(VITALS, a.metric) - place(VITALS, b.metric) ||
      a.metric.localeCompare(b.metric),
  );
}

function matches({ metric, group }, search) {
  const text = [metric, titleOf(metric), group, describe(metric)?.meaning].join(" ").toLowerCase();
  return search
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}

function section(group) {
  const grid = h(group === HEADLINE_GROUP ? "div.grid.lead" : "div.grid");
  return { grid, element: h("details.group", { open: true }, h("summary", h("h2", group)), grid) };
}

export function metricsView() {
  const [charts, sections] = [new Map(), new Map()];
  const [element, search] = [h("div"), searchBox("Search metrics")];
  const nothing = h("p.nothing");
  let lastSearch;

  function render() {
    const [groups, words] = [new Map(), view().search];
    for (const { key, family, metric, group } of listed().filter((each) => matches(each, words))) {
      getOrCreate(groups, group, () => []).push(
        getOrCreate(charts, key, () => chart(family, metric)).element,
      );
    }
    for (const [group, cards] of groups)
      arrange(getOrCreate(sections, group, () => section(group)).grid, cards);
    arrange(
      element,
      groups.size ? [...groups.keys()].map((group) => sections.get(group).element) : [nothing],
    );
    const isSearching = words.trim() !== "";
    fill(nothing, isSearching ? `No metric matches “${words.trim()}”.` : "No metrics yet.");
    // A folded group would hide what a new search has found.
    if (isSearching && words !== lastSearch) {
      for (const group of groups.keys()) sections.get(group).element.open = true;
    }
    lastSearch = words;
    search.render();
  }

  return {
    element,
    control: search.element,
    render,
    refresh: () => charts.forEach((each) => each.refresh()),
  };
}
