// A run's page: the verdict and the alerts, then its metrics, evidence or rollouts.

import { change, freshLink, link, view } from "../address.js";
import { get } from "../api.js";
import { act, data, HEADLINE, roleWith } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { ago, integer } from "../format.js";
import { ranks, stateOf, verdict } from "../health.js";
import { rolloutsView } from "../rollouts/view.js";
import { lineColor } from "../theme.js";
import { alertList } from "./alerts.js";
import { menu, toolbar } from "./controls.js";
import { evidenceView } from "./evidence.js";
import { metricsView } from "./metrics.js";

function banner() {
  const [words, facts] = [h("div.words"), h("dl")];
  const element = h("section", words, facts);

  function render(run, index) {
    const [{ tone, word, reason }, { runs }] = [verdict(run), view()];
    const fact = (name, value) => h("div", h("dt", name), h("dd", value));
    const key = runs.length > 1 && h("i", { style: `background: var(--${lineColor(index)})` });
    const without = link({ run: runs.filter((name) => name !== run.run) });
    const remove = key && h("a", { href: without, "aria-label": `Remove ${run.run}` }, "Remove");
    const [main, ...others] = run.roles;
    element.className = `verdict ${tone}`;
    fill(words, h("strong", word), h("div", h("h1", key, run.run), h("p", reason, " ", remove)));
    fill(
      facts,
      fact("State", stateOf(run)),
      fact("Step", integer(run.step)),
      fact("Ranks", ranks(main)),
      others.map((role) => fact(role.role, `step ${integer(role.step)}, ${stateOf(role)}`)),
      fact("Heard", ago(run.heard_at)),
    );
  }

  return { element, render };
}

function comparison() {
  const picker = menu("Compare with", (run) => change({ run: [...view().runs, run] }, true));
  const offer = (names) => picker.show([["", "Compare with…"], ...names.map((n) => [n, n])], "");
  async function load() {
    const names = (await get("runs")).runs.map(({ run }) => run);
    offer(names.filter((name) => !view().runs.includes(name)).sort());
  }
  offer([]);
  for (const name of ["focus", "pointerenter"]) {
    picker.element.addEventListener(name, () => act(load));
  }
  return picker.element;
}

const TABS = { Metrics: metricsView, Evidence: evidenceView, Rollouts: rolloutsView };

function openTab({ rollouts, alert, metric }) {
  if (rollouts) return "Rollouts";
  return alert != null || metric != null ? "Evidence" : "Metrics";
}

/** Where each tab leads. A zoom carries over, but the rollouts' steps are too few for a chart. */
function tabLinks(run) {
  const { runs, alert, role, from, to, rollouts } = view();
  const metric = HEADLINE.find((name) => roleWith(run, name)) ?? run.roles[0].metrics[0];
  const shared = { run: runs, ...(!rollouts && { from, to }) };
  const evidenceOnly = { alert: null, metric: null, role: null, criterion: null, threshold: null };
  return {
    Metrics: rollouts ? freshLink(shared) : link(evidenceOnly),
    Evidence: metric && freshLink({ ...shared, ...(alert == null ? { metric } : { alert }) }),
    Rollouts: freshLink({ ...shared, alert, role, rollouts: true }),
  };
}

export function runView() {
  const open = openTab(view());
  const content = TABS[open]();
  const [banners, head, tabs] = [new Map(), h("div.verdicts"), h("nav.tabs")];
  const [alerts, tools] = [alertList(), content.toolbar ?? toolbar(content.control)];
  const bar = h("div.bar", tabs, open === "Metrics" && comparison());
  const element = h(
    "div",
    { hidden: true },
    head,
    alerts.element,
    bar,
    tools.element,
    content.element,
  );
  let chartContext;

  function renderTabs([run]) {
    const links = Object.entries({ ...tabLinks(run), [open]: link({}) });
    const tab = ([name, href]) =>
      href && h("a", { href, "aria-current": name === open && "page" }, name);
    fill(tabs, links.map(tab));
  }

  function render() {
    const { runs } = data;
    element.hidden = false;
    document.title = `${verdict(runs[0]).word} · ${runs[0].run} · rlvitals`;
    runs.forEach((run, index) => getOrCreate(banners, run.run, banner).render(run, index));
    arrange(
      head,
      runs.map((run) => banners.get(run.run).element),
    );
    renderTabs(runs);
    for (const part of [alerts, tools, content]) part.render();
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
