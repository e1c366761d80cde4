// The front page: a page of runs, which the sidecar filters and sorts, or how to start one.

import { change, onChange, view } from "../address.js";
import { get } from "../api.js";
import { STATUS_MILLISECONDS, trackErrors } from "../data.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { integer, plural } from "../format.js";
import { columnPicker } from "../runs/columns.js";
import { filters, headings, pager } from "../runs/controls.js";
import { runRow } from "../runs/row.js";
import { listQuery, listState, PAGE_SIZE, refilter } from "../runs/state.js";
import { welcome } from "../runs/welcome.js";
import { coalesced } from "../tasks.js";

const STEPS_GAP_MILLISECONDS = 1000;

function searchBox() {
  return h("input", {
    type: "search",
    placeholder: "Search: qwen seed=2 reward>0.5  /",
    "aria-label": "Search runs",
    title: "Words from a name, tag or setting, and conditions on a metric or setting",
    maxlength: 500,
    oninput: (event) => refilter({ search: event.target.value }, false),
  });
}

/** What is ticked, on any page, and the way to compare it. */
function comparison() {
  const { picked } = listState();
  const compare = () => change({ ...allParametersRemoved(), run: listState().picked }, true);
  const attributes = { "data-key": "compare", disabled: picked.length < 2, onclick: compare };
  const clear = { "data-key": "clear", onclick: () => change({ pick: null }) };
  const text = picked.length === 1 ? "Tick another run" : `${plural(picked.length, "run")} ticked`;
  return (
    picked.length > 0 && [
      h("span", { title: picked.join("\n") }, text),
      h("button", clear, "Untick all"),
      h("button.primary", attributes, "Compare"),
    ]
  );
}

const allParametersRemoved = () =>
  Object.fromEntries([...new URLSearchParams(location.search).keys()].map((name) => [name, null]));

function createList() {
  let reply, isFiltered;
  const rows = new Map();
  const [summary, chips, notes] = [h("span.muted"), h("div.run-filters"), h("p.run-notes")];
  const [head, list, pages, ticked] = [h("div.run.head"), h("ul"), h("div.pager"), h("div.ticked")];
  const [search, picker] = [searchBox(), columnPicker(() => reply.columns)];
  const showAll = () => refilter({ search: null, health: null, tag: null });
  const none = h("p.nothing", "No run matches. ", h("button", { onclick: showAll }, "Show all"));
  const table = h("div.card.runs", h("div.run-table", head, list), none);
  const bar = h("div.title", h("h1", "Runs"), summary, search, picker.button);
  const listing = h("section.run-list", bar, picker.element, chips, notes, table, pages, ticked);
  const [element, empty] = [h("div"), welcome()];

  async function fetchPage() {
    const query = listQuery();
    const found = await get("runs", query, STATUS_MILLISECONDS);
    if (!element.isConnected || JSON.stringify(query) !== JSON.stringify(listQuery())) return;
    const lastPage = Math.max(1, Math.ceil(found.total / PAGE_SIZE));
    if (listState().page > lastPage) return change({ page: lastPage });
    reply = found;
    isFiltered = Boolean(query.search.trim() || query.health.length || query.tag.length);
  }

  const load = coalesced(() => element.isConnected && trackErrors("runs", fetchPage));
  const loadSteps = coalesced(load, STEPS_GAP_MILLISECONDS);

  function render() {
    if (!reply) return;
    const { runs, total, attention, columns } = reply;
    document.title = attention ? `(${attention}) rlvitals` : "rlvitals";
    const needs = `${integer(attention)} ${attention === 1 ? "needs" : "need"} attention`;
    const count = isFiltered ? `${plural(total, "run")} found` : plural(total, "run");
    fill(summary, count, attention > 0 && `, ${needs}${isFiltered ? " in all" : ""}`);
    if (search.value !== listState().search) search.value = listState().search;
    fill(chips, filters(reply));
    fill(notes, reply.notes.join(" "));
    fill(head, headings(reply));
    table.style.setProperty("--columns", columns.length);
    table.style.setProperty("--tracks", "100px ".repeat(columns.length));
    const names = new Set(runs.map((run) => run.run));
    for (const name of rows.keys()) if (!names.has(name)) rows.delete(name);
    for (const run of runs) getOrCreate(rows, run.run, () => runRow(run.run)).render(run, columns);
    arrange(
      list,
      runs.map((run) => rows.get(run.run).element),
    );
    none.hidden = total > 0;
    fill(pages, pager(reply));
    fill(ticked, comparison());
    picker.render();
    arrange(element, [total || isFiltered ? listing : empty]);
  }

  // Where the user left the list, for Back and for the link in the page's header.
  const left = { address: location.search, scroll: 0 };
  addEventListener("scroll", () => {
    if (element.isConnected) left.scroll = scrollY;
  });
  onChange(() => {
    const isListed = !view().runs.length;
    if (isListed) left.address = location.search;
    document.querySelector(".brand").href = isListed ? "./" : `./${left.address}`;
  });
  const restoreScroll = () => scrollTo(0, location.search === left.address ? left.scroll : 0);

  return { element, render, restoreScroll, refresh: (run) => (run == null ? load : loadSteps)() };
}

let list;

/** There is only one, so that coming back to it shows it at once, as it was left. */
export const runsView = () => (list ??= createList());
