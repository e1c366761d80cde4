// What the evidence is about: a metric of one role, and the steps to look at.

import { view } from "../address.js";
import { alertsOf, data, HEADLINE, roleWith, runShown } from "../data.js";

const STEPS_REVIEWED = 5;
const [STEPS_BEFORE_ALERT, STEPS_AFTER_ALERT, RECENT_STEPS] = [40, 60, 200];

/** The steps behind an alert's suspects: those up to its firing, unless it has named others since. */
export function stepsShown({ initial, suspects, first_step: first, step, latest_step: latest }) {
  const hasMoved = initial && JSON.stringify(initial.suspects) !== JSON.stringify(suspects);
  return hasMoved && latest != null
    ? { from: Math.max(first, latest - STEPS_REVIEWED + 1), to: latest }
    : { from: first, to: step };
}

/**
 * A message if there is nothing to show. Otherwise a source `{run, role, metric, attempt}`, with
 * the `window` of steps to draw, the steps in `focus` to pool, and those `before` an alert.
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
  const role = roleWith(run, metric, preferred);

  const last = role.step ?? 0;
  // An alert of an earlier launch is shown on that launch's steps. Null means the current ones.
  const attempt =
    alert?.role === role.role && alert.attempt !== role.attempt ? alert.attempt : null;
  const shown = alert && stepsShown(alert);
  const reached = attempt == null ? Math.max(last, alert?.step ?? 0) : Infinity;
  const defaultTo =
    alert && now.from == null ? Math.min(shown.to + STEPS_AFTER_ALERT, reached) : last;
  const to = now.to ?? defaultTo;
  const defaultFrom = alert
    ? Math.min(alert.first_step, to) - STEPS_BEFORE_ALERT
    : to - RECENT_STEPS + 1;
  const from = now.from ?? Math.max(0, defaultFrom);
  const window = { from, to };
  const onAlert = alert && now.from == null && now.to == null;
  return {
    run: run.run,
    role,
    metric,
    attempt,
    window,
    focus: onAlert ? shown : window,
    before: onAlert && alert.first_step > from ? { from, to: alert.first_step - 1 } : null,
    suspects: (label) =>
      alert?.suspects.filter((each) => Object.hasOwn(each, label)).map((each) => each[label]) ?? [],
    /** The same steps of another metric, which the trainer or the driver may hold. */
    sourceOf(name) {
      const holder = roleWith(run, name, role.role);
      return (
        holder && {
          run: run.run,
          role: holder,
          metric: name,
          attempt: holder === role ? attempt : null,
        }
      );
    },
  };
}

/** A card's loader that is given the subject, or passes on why there is none. */
export const withSubject = (load) => async (card) => {
  const found = subject();
  return typeof found === "string" ? found : load(found, card);
};

/** The query for a source's steps. */
export const query = ({ run, role, attempt }, steps) => ({
  run,
  role: role.role,
  attempt,
  ...steps,
});
