// A run's page: the verdict and the alerts, then its metrics, evidence or rollouts.

import { link, linkWithin, view } from "../address.js";
import { data, HEADLINE, roleWith, runShown } from "../data.js";
import { fill, h } from "../dom.js";
import { worstFirst } from "../health.js";
import { rolloutsView } from "../rollouts/view.js";
import { alertList } from "./alerts.js";
import { banner } from "./banner.js";
import { comparison } from "./compare.js";
import { configView } from "./config.js";
import { toolbar } from "./controls.js";
import { evidenceView } from "./evidence.js";
import { metricsView } from "./metrics.js";
import { runPicker } from "./picker.js";
import { latestIncident, storyView } from "./story.js";
import { timeView } from "./time.js";

const TABS = {
  Metrics: metricsView,
  Incident: storyView,
  Evidence: evidenceView,
  Rollouts: rolloutsView,
  Time: timeView,
  Config: configView,
};

function openTab({ config, incident, rollouts, time, alert, metric }) {
  if (config) return "Config";
  if (rollouts) return "Rollouts";
  if (incident) return "Incident";
  if (time) return "Time";
  return alert != null || metric != null ? "Evidence" : "Metrics";
}

/** Where each tab leads. A zoom carries over, but the rollouts' steps are too few for a chart. */
function tabLinks(run) {
  const { alert, role, rollouts } = view();
  const metric = HEADLINE.find((name) => roleWith(run, name)) ?? run.roles[0].metrics[0];
  const to = (parameters) =>
    linkWithin(run.run, { ...parameters, ...(rollouts && { from: null, to: null }) });
  // Among several runs, the one that was chosen comes first, and then the one in most trouble.
  const candidates = [...(view().of ? [run] : []), ...worstFirst(data.runs)];
  const told = alert ?? candidates.map(latestIncident).find((id) => id != null);
  return {
    Metrics: to({}),
    Incident: told != null && to({ alert: told, incident: true, from: null, to: null }),
    Evidence: metric && to(alert == null ? { metric } : { alert }),
    Rollouts: to({ alert, role, rollouts: true }),
    Time: to({ time: true }),
    Config: to({ config: true }),
  };
}

export function runView() {
  const open = openTab(view());
  const content = TABS[open]();
  const [head, tabs] = [view().runs.length > 1 ? comparison() : banner(), h("nav.tabs")];
  const alerts = alertList();
  const tools = content.toolbar ?? toolbar(content.control, content.exported);
  const picker = runPicker(!["Metrics", "Time"].includes(open));
  const bar = h("div.bar", tabs, picker.element);
  const element = h(
    "div",
    { hidden: true },
    head.element,
    alerts.element,
    bar,
    tools.element,
    content.element,
  );
  let chartContext;

  function renderTabs(run) {
    const links = Object.entries({ ...tabLinks(run), [open]: link({}) });
    const tab = ([name, href]) =>
      href && h("a", { href, "aria-current": name === open && "page" }, name);
    fill(tabs, links.map(tab));
  }

  function render() {
    const { runs } = data;
    element.hidden = false;
    renderTabs(runShown());
    for (const part of [head, alerts, picker, tools, content]) part.render();
    // Charts mark alerts and rollbacks, which don't come with a series. Redraw when those change.
    const previous = chartContext;
    const roles = runs
      .flatMap((run) => run.roles)
      .map((r) => [r.metrics, r.resumed_at, r.unpooled]);
    chartContext = JSON.stringify([data.alerts, roles]);
    if (previous !== chartContext) content.refresh();
  }

  return { element, render, refresh: content.refresh };
}
