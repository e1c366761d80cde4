// A reply that a view keeps current, and that outlives the view so that a change of tab shows it.

import { get } from "./api.js";
import { announce } from "./data.js";
import { coalesced } from "./tasks.js";

const GAP_MILLISECONDS = 2000;

/**
 * Returns `read(query, version)`, which gives `{reply, error}` as far as they are known.
 * It fetches again once `version` has changed, and has the page drawn with the answer.
 */
export function fetched(route) {
  let entry = {};
  return (query, version) => {
    const key = JSON.stringify(query);
    if (key !== entry.key) entry = entryFor(route, query, key);
    if (JSON.stringify(version) !== entry.version) {
      entry.version = JSON.stringify(version);
      entry.load();
    }
    return entry;
  };
}

function entryFor(route, query, key) {
  const entry = { key, reply: null, error: null };
  entry.load = coalesced(async () => {
    try {
      Object.assign(entry, { reply: await get(route, query), error: null });
    } catch (error) {
      entry.error = error.message;
    }
    announce();
    if (entry.error) entry.version = null; // The next read tries again.
  }, GAP_MILLISECONDS);
  return entry;
}
