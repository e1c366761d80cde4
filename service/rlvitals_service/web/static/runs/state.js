// The list's part of the address, and the names of its columns.

import { change } from "../address.js";
import { titleOf } from "../format.js";

export const PAGE_SIZE = 50;
export const HEALTHS = ["critical", "warning", "unknown", "healthy", "finished"];
const CONFIG_PREFIX = "config.";

/** `columns` is null until the user has chosen some. `picked` has the runs that are ticked. */
export function listState() {
  const query = new URLSearchParams(location.search);
  return {
    search: query.get("search") ?? "",
    healths: query.getAll("health").filter((health) => HEALTHS.includes(health)),
    tags: query.getAll("tag").filter(Boolean),
    sort: query.get("sort") || "health",
    columns: query.has("column") ? query.getAll("column") : null,
    page: /^[1-9]\d{0,8}$/.test(query.get("page")) ? Number(query.get("page")) : 1,
    picked: [...new Set(query.getAll("pick").filter(Boolean))],
  };
}

/** The query for `/v1/runs` that gives what the address names. */
export function listQuery() {
  const { search, healths, tags, sort, columns, page } = listState();
  const paging = { limit: PAGE_SIZE, offset: (page - 1) * PAGE_SIZE };
  return { search, health: healths, tag: tags, sort, column: columns, brief: true, ...paging };
}

/** Change which runs are listed, or their order, and go back to the first page. */
export const refilter = (changes, addToHistory = true) =>
  change({ ...changes, page: null }, addToHistory);

export const toggled = (items, item) =>
  items.includes(item) ? items.filter((each) => each !== item) : [...items, item];

/** The config key that a column shows, or null if it shows a metric. */
export const configKey = (column) =>
  column.startsWith(CONFIG_PREFIX) ? column.slice(CONFIG_PREFIX.length) : null;

export const headingOf = (column) => configKey(column) ?? titleOf(column);
