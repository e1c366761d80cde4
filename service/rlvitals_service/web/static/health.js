// A run's health, judged from its alerts and its state.

import { alertsOf, data } from "./data.js";
import { h } from "./dom.js";
import { plural } from "./format.js";

const SEVERITIES = ["critical", "warning", "info"];
const severityOrder = (alert) => SEVERITIES.indexOf(alert.severity);

/** The most severe first. Among those, an incident's likeliest cause, and then the first to fire. */
const inOrder = (alerts) =>
  alerts.sort((a, b) => severityOrder(a) - severityOrder(b) || b.leads - a.leads || a.id - b.id);

export const firing = (run) => inOrder(alertsOf(run.run).filter(({ state }) => state === "firing"));

/** The alerts that were still firing when the run finished, unless it has gone on since. */
function atFinish(run) {
  if (run.state !== "finished") return [];
  const wentOn = (alert) => alert.resolved_at < run.heard_at;
  return inOrder(
    alertsOf(run.run).filter((each) => each.resolution === "finished" && !wentOn(each)),
  );
}

/** How the run stands: each incident's likeliest cause, even if resolved, and then its symptoms. */
export function standing(run) {
  const alerts = [...firing(run), ...atFinish(run)];
  const leaders = alertsOf(run.run).filter((alert) => alert.leads);
  const incidents = [...new Set(alerts.map((alert) => alert.incident))];
  const members = (id) => [...leaders, ...alerts].filter((alert) => alert.incident === id);
  return [...new Set(incidents.flatMap(members))];
}

/** A run with an error is still running if its other ranks or roles went on. */
const hasFailed = (run) => run.state === "silent" && run.error != null;

/** The state of a run or a role, and whether it has raised an exception. */
export const stateOf = ({ state, error }) =>
  error == null ? state : `${state} after an exception`;

/** `{tone, word, reason}`: a class in the style sheet, the verdict, and a sentence on why. */
export function verdict(run) {
  const say = (tone, word, reason) => ({ tone, word, reason });
  if (!data.alerts) return say("idle", "Checking", "Reading the alerts.");
  if (data.problems.has("alerts") || data.problems.has("runs")) {
    return say("idle", "Unknown", "What is shown may be out of date.");
  }
  if (hasFailed(run)) return say("critical", "Failed", `It raised ${run.error}`);
  const active = inOrder([...firing(run), ...atFinish(run)]);
  const serious = active.filter((alert) => alert.severity !== "info");
  if (serious.length) {
    const word = serious[0].severity === "critical" ? "Critical" : "Warning";
    const count = `${plural(serious.length, "alert")} firing.`;
    return say(serious[0].severity, word, firing(run).length ? count : `It finished with ${count}`);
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
