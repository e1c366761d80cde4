// What the evidence is about: a metric of one role, and the steps to look at.

import { view } from "../address.js";
import { warningBadge } from "../charts/card.js";
import { alertsOf, CRITERION_PREFIX, data, HEADLINE, roleWith, runShown } from "../data.js";

const RECENT_STEPS = 200;

const earlierLaunch = (alert, role) =>
  alert && Object.hasOwn(alert.window.earlier, role) ? alert.window.earlier[role] : null;

/** The `attempt` and `launch` that hold an alert's steps in a role, if they were rolled back. */
export function launchOf(alert, role) {
  const { attempt = null, launch = null } = earlierLaunch(alert, role) ?? {};
  return { attempt, launch };
}

export const launchBadge = ({ attempt }) =>
  attempt != null && warningBadge("earlier launch", "The launch on which the alert fired.");

/** The steps to draw: the zoom, or else the alert's own as far as they exist, or else the latest. */
function windowOf(zoom, alert, last) {
  if (!alert) {
    const to = zoom.to ?? last;
    return { from: zoom.from ?? Math.max(0, to - RECENT_STEPS + 1), to };
  }
  const { drawn, focus, earlier } = alert.window;
  const reached = Math.max(last, focus.to, ...Object.values(earlier).map((e) => e.last_step));
  const to = zoom.to ?? (zoom.from == null ? Math.min(drawn.to, reached) : reached);
  return { from: zoom.from ?? (drawn.from <= to ? drawn.from : Math.max(0, to - RECENT_STEPS)), to };
}

/**
 * A message if there is nothing to show. Otherwise a source `{run, role, metric, attempt, launch}`,
 * with the `window` of steps to draw, the steps in `focus` to pool, and those `before` its `alert`.
 * `quoted` is the step whose figures to show. A metric `isStandIn` for an alert that has none.
 */
export function subject() {
  const now = view();
  const run = runShown();
  if (!run || (now.alert != null && !data.alerts)) return "Loading…";
  const alert = alertsOf(run.run).find(({ id }) => id === now.alert);
  if (now.alert != null && !alert) return `This run has no alert ${now.alert}.`;

  // An alert about silence has no metric of its own.
  const preferred = now.role ?? alert?.role;
  const own = run.roles.find(({ role }) => role === preferred)?.metrics ?? [];
  const candidates = now.metric == null ? [alert.metric, ...HEADLINE, ...own] : [now.metric];
  const metric = candidates.find((name) => roleWith(run, name, preferred));
  if (metric == null) return "This run has not reported that metric.";

  /** The same launch's steps of any metric, which the trainer or the driver may hold. */
  function sourceOf(name, roleName) {
    const role = roleWith(run, name, roleName);
    if (!role) return null;
    const redoneFrom = earlierLaunch(alert, role.role)?.redone_from;
    return { run: run.run, role, metric: name, ...launchOf(alert, role.role), redoneFrom };
  }

  const source = sourceOf(metric, preferred);
  const window = windowOf(now, alert, source.role.step ?? 0);
  const onAlert = alert && now.from == null && now.to == null;
  const ownStep = alert?.window.focus.to;
  return {
    ...source,
    alert,
    isAlertsMetric: metric === alert?.metric && source.role.role === alert.role,
    isStandIn: now.metric == null && metric !== alert.metric && !alert.cause,
    quoted: window.from <= ownStep && ownStep <= window.to ? ownStep : null,
    window,
    focus: onAlert ? alert.window.focus : window,
    before: onAlert ? alert.window.before : null,
    suspects: (label) =>
      alert?.suspects.filter((each) => Object.hasOwn(each, label)).map((each) => each[label]) ?? [],
    sourceOf: (name, roleName = source.role.role) => sourceOf(name, roleName),
  };
}

/** The names of the criteria whose own rates the run reports. */
export function criteriaOf({ sourceOf }) {
  const names = sourceOf("rejection_fraction")?.role.metrics ?? [];
  const rates = names.filter((name) => name.startsWith(CRITERION_PREFIX));
  return rates.map((name) => name.slice(CRITERION_PREFIX.length));
}

/** A card's loader that is given the subject, or passes on why there is none. */
export const withSubject = (load) => async (card) => {
  const found = subject();
  return typeof found === "string" ? found : load(found, card);
};

/** The query for a source's steps. */
export const query = ({ run, role, attempt, launch }, steps) => ({
  run,
  role: role.role,
  attempt,
  launch,
  ...steps,
});
