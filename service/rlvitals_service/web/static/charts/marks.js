// Alerts and rollbacks, drawn across a chart of steps.

import { alertsOf } from "../data.js";
import { color } from "../theme.js";
import { verticalLine } from "./plot.js";

const MAX_MARKS = 40;
const SEVERITIES = ["info", "warning", "critical"];

/** An alert is a line on every chart of its run, and shades its own metric's while it fires. */
export function marks(sources, [from, to]) {
  const shapes = new Map();
  const isComparison = new Set(sources.map(({ run }) => run)).size > 1;
  for (const { run, role, metric, attempt, color: own } of sources) {
    // Among several runs, a mark has its run's colour, which is all that says whose it is.
    const tone = (usual) => (isComparison ? own : usual);
    const add = (name, shape) => shapes.set(isComparison ? `${name} ${own}` : name, shape);
    const belongsToAttempt = (alert) =>
      attempt == null ? alert.resolution !== "rollback" : alert.attempt === attempt;
    const lastsToEnd = (alert) => alert.state === "firing" || alert.resolution === "finished";
    const end = (alert) =>
      alert.resolved_step ?? (lastsToEnd(alert) ? to : (alert.latest_step ?? alert.step));
    const alerts = alertsOf(run).filter(
      (a) => belongsToAttempt(a) && a.first_step <= to && end(a) >= from,
    );
    // Of the alerts at one step, the last one added is drawn, so the worst goes last.
    const worstLast = (a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity);
    for (const alert of alerts.slice(-MAX_MARKS).sort(worstLast)) {
      add(`alert ${alert.step}`, verticalLine(alert.step, tone(alert.severity), "solid", 0.6));
      if (alert.metric !== metric || alert.role !== role.role) continue;
      const span = { x0: alert.first_step, x1: end(alert), yref: "paper", y0: 0, y1: 1 };
      const style = { fillcolor: color(tone(alert.severity), 0.1), line: { width: 0 } };
      add(`span ${alert.id}`, { type: "rect", layer: "below", ...span, ...style });
    }
    for (const step of role.resumed_at.slice(-MAX_MARKS)) {
      add(`resumed ${step}`, verticalLine(step, tone("muted"), "dash"));
    }
  }
  return [...shapes].map(([name, shape]) => ({ name, ...shape }));
}
