// A run's health, judged from its alerts and its state.

import { alertsOf, data } from "./data.js";
import { h } from "./dom.js";
import { plural } from "./format.js";

const SEVERITIES = ["critical", "warning", "info"];
const severityOrder = (alert) => SEVERITIES.indexOf(alert.severity);

/** The most severe first, and among those the first to fire, which is the likeliest cause. */
export const firing = (run) =>
  alertsOf(run.run)
    .filter((alert) => alert.state === "firing")
    .sort((a, b) => severityOrder(a) - severityOrder(b) || a.id - b.id);

/** A run with an error is still running if its other ranks or roles went on. */
const hasFailed = (run) => run.state === "silent" && run.error != null;

/** The state of a run or a role, and whether it has raised an exception. */
export const stateOf = ({ state, error }) => (error == null ? state : `${state} after an exception`);

/** `{tone, word, reason}`: a class in the style sheet, the verdict, and a sentence on why. */
export function verdict(run) {
  const say = (tone, word, reason) => ({ tone, word, reason });
  if (!data.alerts) return say("idle", "Checking", "Reading the alerts.");
  if (data.problems.has("alerts") || data.problems.has("runs")) {
    return say("idle", "Unknown", "What is shown may be out of date.");
  }
  if (hasFailed(run)) return say("critical", "Failed", `It raised ${run.error}`);
  const serious = firing(run).filter((alert) => alert.severity !== "info");
  if (serious.length) {
    const word = serious[0].severity === "critical" ? "Critical" : "Warning";
    return say(serious[0].severity, word, `${plural(serious.length, "alert")} firing.`);
  }
  if (run.state === "silent") return say("idle", "Silent", "It stopped reporting without closing.");
  const resolved = alertsOf(run.run).filter((alert) => alert.state === "resolved").length;
  const history = resolved ? ` ${plural(resolved, "alert")} resolved.` : "";
  const reason = `No warning is firing.${history}`;
  if (run.state === "finished") return say("idle", "Finished", reason);
  if (run.step == null) return say("idle", "Starting", "No step has arrived yet.");
  return say("good", "Healthy", reason);
}

export const ranks = (role) =>
  role.state === "finished" ? `${role.world_size}` : `${role.ranks} of ${role.world_size}`;

export const pill = (tone, text) => h(`span.pill.${tone}`, text);
