// The sidecar's HTTP API. URLs are relative, so that the page works behind a proxy's path prefix.

export function url(route, query = {}) {
  const given = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null);
  return `v1/${route}?${new URLSearchParams(given)}`;
}

export async function request(method, route, query) {
  // `fetch` refuses an address that inherits a user and password from the page's.
  const address = new URL(url(route, query), location.origin + location.pathname);
  const reply = await fetch(address, { method }).catch(() => {
    throw new Error("The sidecar does not answer.");
  });
  const body = await reply.json().catch(() => null);
  if (reply.ok && body) return body;
  const message = body?.error ?? `The request failed with status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

const pending = new Set();

/** Resolves when every GET request made so far has succeeded or failed. */
export const pendingRequests = () => Promise.allSettled(pending);

export function get(route, query) {
  const reply = request("GET", route, query).finally(() => pending.delete(reply));
  pending.add(reply);
  return reply;
}

export const series = async (query) => (await get("series", query)).series;
