// The sidecar's HTTP API. URLs are relative, so that the page works behind a proxy's path prefix.

export function url(route, query = {}) {
  const given = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null);
  return `v1/${route}?${new URLSearchParams(given)}`;
}

const READ_MILLISECONDS = 120_000;

/** When the sidecar last answered a request or sent an event. */
export const lastAnswer = { at: null };

/** It gives up after `milliseconds`, or when `controller` aborts. An error has the `status`. */
export async function request(method, route, query, milliseconds, controller) {
  controller ??= new AbortController();
  const { signal } = controller;
  const timer = setTimeout(() => controller.abort(), milliseconds);
  // `fetch` refuses an address that inherits a user and password from the page's.
  const address = new URL(url(route, query), location.origin + location.pathname);
  const reply = await fetch(address, { method, signal }).catch(() => null);
  const body = await reply?.json().catch(() => null);
  clearTimeout(timer);
  if (reply?.ok && body) {
    lastAnswer.at = Date.now();
    return body;
  }
  if (!reply || signal.aborted) {
    throw Object.assign(new Error("The sidecar does not answer."), { isTimeout: signal.aborted });
  }
  const message = body?.error ?? `The request failed with status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

const pending = new Map();

/** Resolves when every GET request made so far has succeeded or failed. */
export const pendingRequests = () => Promise.allSettled(pending.keys());

let areReadsRefused = false;

/** In an outage, reads fail at once. Else they would hold the browser's six connections. */
export function refuseReads(isOutage) {
  areReadsRefused = isOutage;
  if (isOutage) pending.forEach((controller) => controller.abort());
}

export function get(route, query, milliseconds = READ_MILLISECONDS) {
  const controller = new AbortController();
  if (areReadsRefused) controller.abort();
  const asked = request("GET", route, query, milliseconds, controller);
  const reply = asked.finally(() => pending.delete(reply));
  pending.set(reply, controller);
  return reply;
}

export const series = async (query) => (await get("series", query)).series;
