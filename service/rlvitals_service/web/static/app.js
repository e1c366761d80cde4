// The entry point: it mounts the view that the address names, and keeps it current.

import * as address from "./address.js";
import { closeCharts, fetchPlotly } from "./charts/plot.js";
import { keepClicks } from "./clicks.js";
import { data, loadAlerts, loadCatalog, loadRuns, onChange } from "./data.js";
import { fill } from "./dom.js";
import { listen } from "./live.js";
import { coalesced } from "./tasks.js";
import * as theme from "./theme.js";
import { runView } from "./views/run.js";
import { runsView } from "./views/runs.js";

const REFRESH_GAP_MILLISECONDS = 400;
const POLL_MILLISECONDS = 10_000;

const byId = (id) => document.getElementById(id);

/** A view has an `element`, `render()` from what is known, and `refresh(run)` to fetch again. */
let page;
let [mountedRuns, mountedPage] = [];

function load() {
  loadCatalog();
  loadRuns();
  loadAlerts();
}

function render() {
  const problems = [...new Set(data.problems.values())].join(" ");
  fill(byId("problem"), problems);
  byId("problem").hidden = !problems;
  if (data.runs && data.catalog) page.render();
}

/** Follow a change of the address. The page is built anew only if its subject has changed. */
function route() {
  const { runs, of, alert, metric, role, rollouts } = address.view();
  const runsKey = JSON.stringify(runs);
  const pageKey = JSON.stringify([runs, of, alert, metric, role, rollouts]);
  if (runsKey !== mountedRuns) {
    data.runs = data.alerts = null;
    data.problems.clear();
    document.title = "rlvitals";
    load();
  }
  if (pageKey !== mountedPage) {
    closeCharts();
    if (runs.length) fetchPlotly();
    page = runs.length ? runView() : runsView();
    document.querySelector("main").replaceChildren(page.element);
    fill(byId("place"), runs.join(", "));
    scrollTo(0, 0);
  }
  [mountedRuns, mountedPage] = [runsKey, pageKey];
  render();
  page.refresh();
}

const changedRuns = new Set();
const fetchSteps = coalesced(() => {
  loadRuns();
  changedRuns.forEach((run) => page.refresh(run));
  changedRuns.clear();
}, REFRESH_GAP_MILLISECONDS);

function onSteps({ run }) {
  const { runs } = address.view();
  if (runs.length && !runs.includes(run)) return;
  changedRuns.add(run);
  fetchSteps();
}

function onConnection(isConnected) {
  byId("connection").className = `pill ${isConnected ? "good" : "warning"}`;
  fill(byId("connection"), isConnected ? "Live" : "Reconnecting");
  load();
  if (isConnected) page.refresh();
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});

keepClicks();
address.onChange(route);
onChange(render);
theme.install(byId("theme"), route);
listen({ onSteps, onAlerts: loadAlerts, onConnection });
setInterval(load, POLL_MILLISECONDS); // A run falls silent or finishes without an event.
