// Where a change comes from: which cards bear on a metric or an alert, and in what order.

import { change } from "../address.js";
import { describe, MAIN_ROLES, roleWith, runShown } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { integer } from "../format.js";
import { byCriterion, byRank, bySlice, total } from "./breakdowns.js";
import { menu } from "./controls.js";
import { LENGTH_LABEL, lengthsCard } from "./lengths.js";
import { criteriaOf, query, subject } from "./subject.js";
import { whatIfCard } from "./whatif.js";
import { worstCard } from "./worst.js";

/** The catalog's groups of the metrics on which rejection and the worst sequences bear. */
const SAMPLER_GROUPS = ["Engine mismatch", "Rejection"];

// A card is planned as its `key`, how to `make` it, and the suspects' `label` that it shows.
const plan = (make, args, label) => ({
  key: JSON.stringify([make.name, ...args]),
  make: () => make(...args),
  label,
});

/** The metric by rank and by each label, and what rejection did. */
function breakdownsOf(found) {
  const { metric, role, alert } = found;
  const hasRanks = role.world_size > 1 || found.attempt != null || found.suspects("rank").length;
  const isFromLog = runShown().imported && role.unpooled.includes(metric); // Averages have no ranks.
  const isAboutSampler = SAMPLER_GROUPS.includes(describe(metric)?.group) && !found.isStandIn;
  const rejection = isAboutSampler && found.sourceOf("rejection_fraction");
  const lengthsShowIt = metric === "rejection_fraction";
  const labels = role.labels.filter(
    (label) => label !== LENGTH_LABEL || (found.suspects(label).length && !lengthsShowIt),
  );
  return [
    !isFromLog && (hasRanks || !alert) && plan(byRank, [metric], "rank"),
    rejection && plan(whatIfCard, []),
    isAboutSampler && (rejection || found.sourceOf("k3")) && plan(worstCard, []),
    ...labels.map((label) => !found.isStandIn && plan(bySlice, [metric, label], label)),
    rejection && criteriaOf(found).length > 0 && plan(byCriterion, [], "criterion"),
    rejection?.role?.labels.includes(LENGTH_LABEL) &&
      plan(lengthsCard, [], lengthsShowIt && LENGTH_LABEL),
  ].filter(Boolean);
}

/** The charts that show the suspects, the metric itself, those related to it, and then the rest. */
function cardsFor(found) {
  const breakdowns = breakdownsOf(found);
  const suspectLabels = new Set(found.alert?.suspects.flatMap(Object.keys));
  const [first, ...others] = [...suspectLabels].flatMap((label) =>
    breakdowns.filter((each) => each.label === label),
  );
  const own = plan(total, [found.role.role, found.metric]);
  const related = (found.alert?.window.related ?? [])
    .filter(({ role, metric }) => roleWith(runShown(), metric, role))
    .map(({ role, metric }) => plan(total, [role, metric]))
    .filter(({ key }) => key !== own.key);
  const ordered = new Set([first, own, ...related, ...others, ...breakdowns]);
  // These stay even when they are empty, because the reader needs the reason.
  const isNeeded = (each) => each === first || each === own || each.label === "rank";
  return [...ordered].filter(Boolean).map((each) => ({ ...each, isNeeded: isNeeded(each) }));
}

function launchNotice({ attempt, redoneFrom }) {
  if (attempt == null) return null;
  const since = redoneFrom == null ? "" : ` The run has since gone back to step ${integer(redoneFrom)}.`;
  return `The cards and the CSV show the earlier launch on which this alert fired.${since}`;
}

/** For the CSV: an alert's own steps, of its own launch. Attempts belong to one role. */
function exported() {
  const found = subject();
  if (!found.alert) return {};
  return found.attempt == null ? found.window : query(found, found.window);
}

export function evidenceView() {
  const [cards, grid, nothing] = [new Map(), h("div.grid.evidence"), h("p.nothing")];
  const notice = h("p.earlier-launch", { hidden: true });
  const picker = menu("Metric", (value) => {
    const [role, metric] = JSON.parse(value);
    change({ role, metric }, true);
  });
  const refresh = () => cards.forEach((card) => card.refresh());
  let lastWindow;

  function elementOf({ key, make, label, isNeeded }) {
    const { element } = getOrCreate(cards, key, make);
    if (label !== "rank") element.classList.toggle("optional", !isNeeded);
    return element;
  }

  function render() {
    const found = subject();
    const isReady = typeof found !== "string";
    const key = (role, metric) => JSON.stringify([role, metric]);
    const options = runShown().roles.flatMap(({ role, metrics }) =>
      metrics.map((name) => [key(role, name), role === MAIN_ROLES[0] ? name : `${role}: ${name}`]),
    );
    picker.show(options, isReady ? key(found.role.role, found.metric) : "");
    fill(nothing, !isReady && found);
    fill(notice, launchNotice(found));
    notice.hidden = found.attempt == null;
    arrange(grid, isReady ? cardsFor(found).map(elementOf) : [nothing]);
    // The window follows the run's last step, which is learnt after the event that announces it.
    const previousWindow = lastWindow;
    lastWindow = JSON.stringify(found.window);
    if (previousWindow !== lastWindow) refresh();
  }

  return { element: h("div", notice, grid), control: picker.element, exported, render, refresh };
}
