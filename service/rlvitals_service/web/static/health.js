// Showing a run's health. The sidecar judges it, and the page adds only whether that is current.

import { alertsOf, data } from "./data.js";
import { h } from "./dom.js";
import { connection } from "./live.js";

/** Each `health`, the worst first, with its class in the style sheet. */
const TONES = {
  critical: "critical",
  warning: "warning",
  unknown: "idle",
  healthy: "good",
  finished: "idle",
};

const firing = (run) => alertsOf(run.run).filter(({ state }) => state === "firing");

/** The alerts behind the run's health, and then any that have fired since that was judged. */
export function standing(run) {
  const byId = new Map(alertsOf(run.run).map((alert) => [alert.id, alert]));
  return [...new Set([...run.standing.flatMap((id) => byId.get(id) ?? []), ...firing(run)])];
}

/** The state of a run or a role, and whether it has raised an exception. */
export const stateOf = ({ state, error }) =>
  error == null ? state : `${state} after an exception`;

export const isOutOfDate = () =>
  connection.state === "offline" || data.problems.has("runs") || data.problems.has("alerts");

/** `{tone, word, reason}`: a class in the style sheet, the verdict, and a sentence on why. */
export function verdict({ health, health_reason: reason }) {
  const word = health[0].toUpperCase() + health.slice(1);
  if (!isOutOfDate()) return { tone: TONES[health], word, reason };
  return { tone: "idle", word: "Unknown", reason: `It was last known as ${health}. ${reason}` };
}

export function worstFirst(runs) {
  const place = (run) => Object.keys(TONES).indexOf(run.health);
  return runs.toSorted((a, b) => place(a) - place(b));
}

export const ranks = (role) =>
  role.state === "finished" ? `${role.world_size}` : `${role.ranks} of ${role.world_size}`;

export const pill = (tone, text) => h(`span.pill.${tone}`, text);
