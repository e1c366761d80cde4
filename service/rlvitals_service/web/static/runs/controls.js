// The list's filters, headings and pager. Each is built afresh from the sidecar's reply.

import { change } from "../address.js";
import { h } from "../dom.js";
import { integer } from "../format.js";
import { configKey, headingOf, HEALTHS, listState, PAGE_SIZE, refilter, toggled } from "./state.js";

const TONES = { critical: "critical", warning: "warning", healthy: "good" };

export function filters({ counts }) {
  const { healths, tags } = listState();
  const chip = (key, isOn, onclick, tone, ...text) =>
    h(`button.filter.${tone}`, { "data-key": key, "aria-pressed": `${isOn}`, onclick }, text);
  const byHealth = HEALTHS.filter((each) => counts[each] || healths.includes(each)).map((each) => {
    const onclick = () => refilter({ health: toggled(listState().healths, each) });
    const count = h("b", integer(counts[each] ?? 0));
    return chip(each, healths.includes(each), onclick, TONES[each] ?? "idle", count, ` ${each}`);
  });
  const byTag = tags.map((tag) => {
    const onclick = () => refilter({ tag: toggled(listState().tags, tag) });
    return chip(`tag ${tag}`, true, onclick, "info", `tag: ${tag} ×`);
  });
  return [byHealth, byTag];
}

/** The first click gives the highest number first, or the text from A, and the next reverses. */
function heading(column, text, highestFirst, title) {
  const [first, second] = highestFirst ? [`-${column}`, column] : [column, `-${column}`];
  const onclick = () => refilter({ sort: listState().sort === first ? second : first });
  const { sort } = listState();
  const order = sort === column ? "ascending" : sort === `-${column}` ? "descending" : null;
  const attributes = { "data-key": column, "data-order": order, title, onclick };
  const parts = text.split(/(?<=[._/:])/).map((part) => [part, h("wbr")]);
  const naming = { "aria-label": text, "aria-pressed": `${order != null}` };
  return h("button.sort", { ...attributes, ...naming }, h("span", parts));
}

export const headings = ({ columns }) => [
  h("span.tick", "Sort by"),
  heading("health", "Health", false, "Trouble first"),
  heading("run", "Run", false),
  heading("step", "Step", true),
  columns.map((column) => heading(column, headingOf(column), configKey(column) == null, column)),
];

export function pager({ total }) {
  const { page } = listState();
  const turn = (text, by, disabled) => {
    const onclick = () => {
      change({ page: listState().page + by }, true);
      scrollTo(0, 0);
    };
    return h("button", { "data-key": text, disabled, onclick }, text);
  };
  const [first, last] = [(page - 1) * PAGE_SIZE + 1, Math.min(page * PAGE_SIZE, total)];
  const place = h("span.muted", `${integer(first)}–${integer(last)} of ${integer(total)}`);
  return total > PAGE_SIZE && [turn("Previous", -1, page === 1), place, turn("Next", 1, last === total)];
}
