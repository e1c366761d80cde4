// The buttons that act on an alert. Each can be undone, and shows its error beside itself.

import { request } from "../api.js";
import { dropSecondClick } from "../clicks.js";
import { data, loadAlerts, loadRuns, mayAct } from "../data.js";
import { h } from "../dom.js";

const ACTION_MILLISECONDS = 10_000;

export const isMuted = (alert) => alert.muted_until > Date.now() / 1000;

/** `render()` is called whenever an action begins or ends. */
export function alertActions(render) {
  /** By alert id, the latest action: `{label, isPending, error}`. */
  const latest = new Map();

  async function act(id, label, method, route, query) {
    latest.set(id, { label, isPending: true });
    render();
    try {
      const changed = await request(method, `alerts/${id}/${route}`, query, ACTION_MILLISECONDS);
      const shown = data.alerts?.find((alert) => alert.id === id) ?? {};
      Object.assign(shown, { acknowledged: changed.acknowledged, muted_until: changed.muted_until });
      latest.set(id, { label });
    } catch ({ message, isTimeout }) {
      const outcome = isTimeout ? "is not confirmed, and may yet take effect" : "failed";
      latest.set(id, { label, error: `“${label}” ${outcome}. ${message}` });
    }
    render();
    loadAlerts();
    loadRuns();
  }

  function button({ id }, label, ...call) {
    function onclick(event) {
      dropSecondClick(event);
      if (!latest.get(id)?.isPending) act(id, label, ...call);
    }
    // A button that was `disabled` would lose the focus.
    const waiting = latest.get(id)?.isPending && "true";
    return h("button", { onclick, "data-key": label, "aria-disabled": waiting }, label);
  }

  function buttons(alert) {
    if (!mayAct() || alert.imported) return null;
    const [isFiring, isSeen] = [alert.state === "firing", alert.acknowledged];
    return [
      isFiring && !isSeen && button(alert, "Acknowledge", "POST", "acknowledge"),
      isMuted(alert)
        ? button(alert, "Unmute", "POST", "mute", { seconds: 0 })
        : button(alert, "Mute 24 h", "POST", "mute"),
      isFiring && isSeen && button(alert, "Undo ack", "DELETE", "acknowledge"),
    ];
  }

  function failure({ id }) {
    const error = latest.get(id)?.error;
    return error && h("p.failure", { role: "alert" }, error);
  }

  return { buttons, failure, wasUsedOn: ({ id }) => latest.has(id) };
}
