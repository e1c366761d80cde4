// What the page knows of the runs in view, their alerts and the catalog.

import { view } from "./address.js";
import { get } from "./api.js";
import { coalesced } from "./tasks.js";

export const STATUS_MILLISECONDS = 20_000; // A verdict that takes longer to come is out of date.

export const HEADLINE = ["rejection_fraction", "k3", "approxkl", "clipfrac"];
export const MAIN_ROLES = ["trainer", "driver"];
export const CRITERION_PREFIX = "rejection_fraction/";

/** `runs` and `alerts` are null until they have loaded. `problems` has failed requests' errors. */
export const data = { runs: null, alerts: null, catalog: null, access: null, problems: new Map() };

const listeners = [];
export const onChange = (listener) => listeners.push(listener);
export const announce = () => listeners.forEach((listener) => listener());

/** Do a request, and show its error under `name` until one succeeds. */
export async function trackErrors(name, task) {
  try {
    await task();
    data.problems.delete(name);
  } catch (error) {
    data.problems.set(name, error.message);
  }
  announce();
}

const runsInView = () => JSON.stringify(view().runs);

function loader(route) {
  async function load() {
    const [requested, { runs }] = [runsInView(), view()];
    // A run that has been deleted is left out of the reply.
    const reply = runs.length ? await get(route, { run: runs }, STATUS_MILLISECONDS) : null;
    // Drop the reply if the user has moved to other runs meanwhile.
    if (requested === runsInView()) data[route] = reply?.[route] ?? [];
  }
  // The list of runs loads its own page, and tracks its own errors.
  return coalesced(() => (view().runs.length ? trackErrors(route, load) : load().then(announce)));
}

export const loadRuns = loader("runs");
export const loadAlerts = loader("alerts");

export const loadCatalog = coalesced(() =>
  trackErrors("catalog", async () => {
    data.catalog ??= new Map((await get("catalog")).metrics.map((each) => [each.name, each]));
  }),
);

export const loadAccess = coalesced(() =>
  trackErrors("access", async () => (data.access = await get("access"))),
);

/** Whether the token in use may acknowledge and mute. */
export const mayAct = () => data.access?.rights.includes("admin") ?? false;

export const describe = (metric) => data.catalog?.get(metric);
export const runNamed = (name) => data.runs?.find((run) => run.run === name);

/** The run that a tab about a single run shows: the open alert's, the chosen one, or the first. */
export function runShown() {
  const { alert, of } = view();
  const ofAlert = data.alerts?.find(({ id }) => id === alert)?.run;
  return runNamed(ofAlert ?? of) ?? data.runs?.[0];
}

export const alertsOf = (name) => data.alerts?.filter((alert) => alert.run === name) ?? [];
export const mainRoles = (run) => run.roles.filter(({ role }) => MAIN_ROLES.includes(role));

/** The role to read a metric from: `preferred` if it has it, or else the trainer or the driver. */
export function roleWith(run, metric, preferred) {
  const own = run.roles.filter(({ role }) => role === preferred);
  const together = !own.length || MAIN_ROLES.includes(preferred) ? mainRoles(run) : [];
  return [...own, ...together].find((role) => role.metrics.includes(metric));
}
