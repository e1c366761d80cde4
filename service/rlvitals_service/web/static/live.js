// The connection to the sidecar: its events, which say what to fetch again, and whether it answers.

import { lastAnswer, refuseReads, request } from "./api.js";

const RETRY_MILLISECONDS = 1000;
const QUIET_MILLISECONDS = 7000; // The sidecar pings every 3 s, so two pings are missing.
const PROBE_MILLISECONDS = 4000;

/**
 * `state` is one of these:
 * - `connecting`: nothing is known yet.
 * - `live`: events arrive.
 * - `polling`: the sidecar answers requests, but its events are lost, as behind some proxies.
 * - `offline`: it does not answer. `problem` says how that showed.
 */
export const connection = { state: "connecting", problem: null };

/** The reason that the sidecar can't be reached, or null if it can. */
async function probe() {
  const began = Date.now();
  try {
    await request("GET", "access", {}, PROBE_MILLISECONDS);
    return null;
  } catch (error) {
    // A busy sidecar may have answered another request while this one waited for a connection.
    return error.isTimeout && lastAnswer.at > began ? null : error.message;
  }
}

/** `onConnection()` follows each change of state. Events may have been missed before it. */
export function listen({ onSteps, onAlerts, onConnection }) {
  let source, timer;

  function enter(state, problem = null) {
    if (state === connection.state && problem === connection.problem) return;
    Object.assign(connection, { state, problem });
    refuseReads(state === "offline");
    onConnection();
  }

  function schedule(task, milliseconds) {
    clearTimeout(timer);
    timer = setTimeout(task, milliseconds);
  }

  function onEvent({ type, data }) {
    lastAnswer.at = Date.now();
    schedule(onLost, QUIET_MILLISECONDS);
    enter("live");
    if (type === "alerts") onAlerts();
    else if (type !== "ping") onSteps(JSON.parse(data));
  }

  async function onLost() {
    const lost = source;
    clearTimeout(timer);
    lost.close(); // Left to itself, the browser would give up for good after a proxy's 502.
    const problem = await probe();
    if (source !== lost) return;
    enter(problem ? "offline" : "polling", problem);
    schedule(open, RETRY_MILLISECONDS);
  }

  function open() {
    clearTimeout(timer);
    source?.close();
    // A browser has six connections to a host for all its tabs, so a hidden tab gives up its own.
    source = document.hidden ? null : new EventSource("v1/events");
    if (!source) return enter("connecting");
    for (const type of ["ping", "steps", "rollouts", "alerts"]) {
      source.addEventListener(type, onEvent);
    }
    source.onerror = onLost;
    schedule(onLost, QUIET_MILLISECONDS);
  }

  document.addEventListener("visibilitychange", open);
  open();
}
