// Which rollouts the address asks for. What it leaves open comes from the alert, if there is one.

import { view } from "../address.js";
import { get } from "../api.js";
import { alertsOf, data, MAIN_ROLES, runShown } from "../data.js";
import { launchOf } from "../views/subject.js";

/** The value of `slice` that sets an alert's suspect aside. Any other is LABEL=VALUE. */
export const EVERY_SLICE = "all";

/** Two values of `reason` that the sidecar does not have: every response, and those that loop. */
export const [ANY_REASON, LOOPS] = ["any", "loops"];

export const reasonQuery = (reason) =>
  reason === LOOPS ? { loops: true } : { reason: reason === ANY_REASON ? null : reason };

export const sliceName = (slice) => slice.replace("=", " ");

/** A group is numbered within its step and rank, so the address holds all three. */
export const groupKey = ({ step, rank, group }) => `${step}.${rank}.${group}`;

export function groupQuery(key) {
  const [, step, rank, group] = /^(\d+)\.(\d+)\.(\d+)$/.exec(key) ?? [];
  return step && { from: step, to: step, slice: `rank=${rank}`, group, order: "reward_high" };
}

function windowOf({ from, to }, alert) {
  return alert && from == null && to == null ? alert.window.focus : { from, to };
}

/** The alert's first suspect, in those of its labels that the rollouts have too. */
function suspectSlices(alert, stored) {
  const suspect = alert?.role === stored.role ? alert.suspects[0] : null;
  return Object.entries(suspect ?? {})
    .filter(([label]) => Object.hasOwn(stored.slices, label))
    .map(([label, value]) => `${label}=${value}`);
}

/**
 * A message if there is nothing to show. Otherwise `scope`, the query that the diagnosis and the
 * list share, the list's `reason`, and `stored`: the roles, steps, slices and reasons on offer.
 */
export async function selection() {
  const now = view();
  if (!data.runs || (now.alert != null && !data.alerts)) return "Loading…";
  const { run } = runShown();
  const alert = alertsOf(run).find(({ id }) => id === now.alert);
  if (now.alert != null && !alert) return `This run has no alert ${now.alert}.`;

  const queryFor = (role) => ({
    run,
    role,
    ...launchOf(alert, role),
    ...windowOf(now, alert),
  });
  const look = (role) => get("rollouts", { ...queryFor(role), limit: 0, tokens: false });
  const wanted = now.role ?? alert?.role;
  let stored = await look(wanted);
  // The trainer and the driver count the same steps, and either may be the one that sends rollouts.
  const partner = MAIN_ROLES.includes(wanted) && MAIN_ROLES.find((r) => stored.roles.includes(r));
  if (partner && !stored.roles.includes(wanted)) stored = await look(partner);

  const chosen = now.slices.length ? now.slices : suspectSlices(alert, stored);
  const slice = chosen.filter((each) => each !== EVERY_SLICE);
  const reason = now.reason ?? (alert?.metric === "repetition_fraction" ? LOOPS : ANY_REASON);
  return { stored, reason, scope: { ...queryFor(stored.role ?? wanted), slice } };
}
