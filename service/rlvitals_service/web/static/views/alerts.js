// The alerts of the runs in view.

import { linkWithin, view } from "../address.js";
import { data } from "../data.js";
import { fill, h } from "../dom.js";
import { ago, integer, plural, spaced, suspectName } from "../format.js";
import { pill, standing, worstFirst } from "../health.js";
import { alertActions, isMuted } from "./actions.js";

const MAX_OPEN = 3;
const MAX_SUSPECTS = 8;
// The sidecar writes these into the page, so that they read as in its notifications.
const ENDINGS = JSON.parse(document.querySelector("meta[name=alert-endings]").content);

/** Links to the alert's views, but for the one that is open. Its incident is the one to read first. */
function viewLinks(alert) {
  const now = view();
  const isChosen = alert.id === now.alert;
  const open = now.rollouts ? "Rollouts" : now.incident ? "Incident" : "Evidence";
  const views = { Incident: { incident: true }, Evidence: {}, Rollouts: { rollouts: true } };
  return Object.entries(views).map(([label, parameters]) => {
    if (isChosen && label === open) return null;
    const href = linkWithin(alert.run, { alert: alert.id, ...parameters, from: null, to: null });
    const tag = label === "Incident" && !isChosen ? "a.button.primary" : "a.button";
    return h(tag, { href, "data-key": label }, label);
  });
}

function ending({ state, resolution, resolved_step: step, imported }) {
  if (imported && (state === "firing" || resolution === "finished")) return ENDINGS.imported;
  if (state === "firing") return null;
  if (ENDINGS[resolution]) return ENDINGS[resolution];
  return step == null ? "recovered" : `recovered at step ${integer(step)}`;
}

const beforeCause = (message, cause) => message.split(` Cause: ${cause}. `)[0];

/** What the alert first said, if it has changed, and where the run can be resumed from. */
function notes({ initial, message, cause, leads, last_good_step: step, checkpoint }) {
  // A cause that is found later goes between the sentences, and changes none of them.
  const first = initial && beforeCause(initial.message, cause);
  const hasChanged = first?.split(/(?<=\.) /).some((each) => !message.includes(each));
  const saved = checkpoint ? ` Checkpoint from before the trouble: ${checkpoint}` : "";
  return [
    hasChanged && h("p.history", `When it fired: ${first}`),
    leads && step != null && h("p.history", `Last good step: ${integer(step)}.${saved}`),
  ];
}

/** Above its own rollouts or incident, an alert leaves the cause and the fix to them. */
function wording({ id, message, cause }) {
  const isDiagnosedBelow = cause && (view().rollouts || view().incident) && id === view().alert;
  return isDiagnosedBelow ? beforeCause(message, cause) : message;
}

const stands = (alert) => alert.state === "firing" || alert.resolution === "finished";

function item(alert, actions) {
  const isOpen = alert.id === view().alert;
  const hasSymptoms = data.alerts.some((a) => a.incident === alert.incident && a.id !== alert.id);
  const facts = [
    alert.leads && hasSymptoms && "likeliest cause",
    view().runs.length > 1 && alert.run,
    alert.role !== "trainer" && alert.role,
    alert.rule,
    `step ${integer(alert.step)}`,
    !alert.imported && ago(alert.fired_at),
    alert.recurrences > 0 && `fired ${integer(alert.recurrences + 1)} times`,
    ending(alert),
    alert.acknowledged && "acknowledged",
    isMuted(alert) && `muted until ${new Date(alert.muted_until * 1000).toLocaleString()}`,
  ];
  const suspects = alert.suspects
    .slice(0, MAX_SUSPECTS)
    .map((each) => h("span.badge.suspect", `Suspect: ${suspectName(each)}`));
  const unlisted = alert.suspects.length - suspects.length;
  if (unlisted) suspects.push(h("span.badge.suspect", `and ${integer(unlisted)} more`));
  const cause = alert.cause && h("span.badge.cause", `Cause: ${spaced(alert.cause)}`);
  return h(
    "li.alert",
    { "data-key": alert.id, "aria-current": isOpen && "true" },
    stands(alert) ? pill(alert.severity, alert.severity) : pill("idle", "resolved"),
    h(
      "div",
      h("p", wording(alert)),
      !(isOpen && view().incident) && notes(alert),
      h("small", alert.imported && h("span.badge.imported", "Imported"), cause, suspects, facts.filter(Boolean).join(" · ")),
    ),
    h(
      "div.actions",
      viewLinks(alert),
      actions.buttons(alert),
    ),
    actions.failure(alert),
  );
}

const needsAttention = (alert) => alert.state === "firing" && !alert.acknowledged && !isMuted(alert);

/** The alerts to leave unfolded. Among several runs, each run gets its first that still stands. */
function foremost(alerts) {
  const current = alerts.filter(stands);
  const isFirstOfRun = (alert) => current.find(({ run }) => run === alert.run) === alert;
  return (data.runs.length > 1 ? alerts.filter(isFirstOfRun) : alerts).slice(0, MAX_OPEN);
}

export function alertList() {
  const actions = alertActions(() => data.runs && render());
  const items = (alerts) => alerts.map((alert) => item(alert, actions));
  let shown = [];
  const [open, folded, summary] = [h("ul"), h("ul"), h("summary")];
  const rest = h("details", summary, folded);
  const element = h("section.card.alerts", { "aria-label": "Alerts" }, open, rest);

  function render() {
    const active = worstFirst(data.runs).flatMap(standing);
    const resolved = (data.alerts ?? []).filter((alert) => !active.includes(alert)).reverse();
    const all = [...active, ...resolved];
    const chosen = all.filter((alert) => alert.id === view().alert);
    // Alerts that have been dealt with never hide others. One that was just acted on stays, to undo.
    const unfolded = new Set([
      ...foremost(active),
      ...foremost(active.filter(needsAttention)),
      ...active.filter((each) => actions.wasUsedOn(each) && shown.some(({ id }) => id === each.id)),
    ]);
    shown = chosen.length ? chosen : active.filter((alert) => unfolded.has(alert));
    const others = all.filter((alert) => !shown.includes(alert));
    const stillFiring = others.filter((each) => each.state === "firing" && !each.imported).length;
    fill(open, items(shown));
    fill(folded, rest.open && items(others));
    const noun = shown.length ? "more alert" : "resolved alert";
    fill(summary, plural(others.length, noun), stillFiring > 0 && `, ${stillFiring} firing`);
    rest.hidden = !others.length;
    element.hidden = !all.length;
  }

  rest.addEventListener("toggle", () => data.runs && render());
  return { element, render };
}
