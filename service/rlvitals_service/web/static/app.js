// The entry point: it mounts the view that the address names, and keeps it current.

import * as address from "./address.js";
import { closeCharts, fetchPlotly } from "./charts/plot.js";
import { keepClicks } from "./clicks.js";
import { data, loadAccess, loadAlerts, loadCatalog, loadRuns, onChange } from "./data.js";
import { renderHeader } from "./header.js";
import { connection, listen } from "./live.js";
import { coalesced } from "./tasks.js";
import * as theme from "./theme.js";
import { runView } from "./views/run.js";
import { runsView } from "./views/runs.js";

const REFRESH_GAP_MILLISECONDS = 400;
const POLL_MILLISECONDS = 10_000;
const WITHOUT_EVENTS_MILLISECONDS = 3000;

const byId = (id) => document.getElementById(id);

/** A view has an `element`, `render()` from what is known, and `refresh(run)` to fetch again. */
let page;
let [mountedRuns, mountedPage] = [];

function load() {
  loadCatalog();
  loadAccess();
  loadRuns();
  loadAlerts();
}

function render() {
  renderHeader();
  if (data.runs && data.catalog) page.render();
}

/** Follow a change of the address. The page is built anew only if its subject has changed. */
function route() {
  const { runs, of, config, alert, incident, metric, role, rollouts, time } = address.view();
  const runsKey = JSON.stringify(runs);
  const pageKey = JSON.stringify([runs, of, config, alert, incident, metric, role, rollouts, time]);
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
    renderHeader(); // A change of its height would move the page after scrolling.
    if (page.restoreScroll) page.restoreScroll();
    else scrollTo(0, 0);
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

/** A run's health changes with its alerts, and also without any event, as when it falls silent. */
function loadHealth() {
  loadRuns();
  loadAlerts();
  if (!address.view().runs.length) page.refresh();
}

function catchUp() {
  load();
  page.refresh();
}

function onConnection() {
  render();
  if (connection.state === "live" || connection.state === "polling") catchUp();
}

function poll() {
  if (connection.state === "offline") return;
  if (!data.catalog || !data.access || data.problems.has("access")) load();
  loadHealth();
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
listen({ onSteps, onAlerts: coalesced(loadHealth, REFRESH_GAP_MILLISECONDS), onConnection });
setInterval(poll, POLL_MILLISECONDS);
setInterval(() => connection.state === "polling" && catchUp(), WITHOUT_EVENTS_MILLISECONDS);
