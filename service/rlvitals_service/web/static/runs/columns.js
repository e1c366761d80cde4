// The panel that adds and removes the list's columns.

import { change } from "../address.js";
import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { integer } from "../format.js";
import { headingOf, listState, toggled } from "./state.js";

const CHOICES_PER_GROUP = 40;

/** `shown()` gives the columns that the list has now. */
export function columnPicker(shown) {
  let known, problem;
  const label = "Find a metric or setting";
  const find = h("input", { type: "search", placeholder: label, "aria-label": label });
  const reset = h("button", { onclick: () => change({ column: null }) }, "Reset");
  const groups = h("div.choices");
  const element = h("div.card.column-picker", { hidden: true }, h("header", find, reset), groups);
  const button = h("button", { "aria-expanded": "false", onclick: toggle }, "Columns");
  find.addEventListener("input", render);

  /** A tick counts at once, before the sidecar has answered. */
  const chosen = () => listState().columns ?? shown();

  async function toggle() {
    element.hidden = !element.hidden;
    button.setAttribute("aria-expanded", !element.hidden);
    if (element.hidden) return;
    problem = null;
    render();
    try {
      known = await get("runs/columns");
    } catch (error) {
      problem = error.message;
    }
    render();
  }

  function choice(column) {
    const onchange = () => change({ column: toggled(chosen(), column) });
    const box = h("input", { type: "checkbox", value: column, onchange });
    return h("label", { "data-key": column }, box, headingOf(column));
  }

  function group(title, columns) {
    const words = find.value.toLowerCase().split(/\s+/);
    const matches = (name) => words.every((w) => `${name} ${headingOf(name)}`.toLowerCase().includes(w));
    const found = columns.filter(matches);
    const listed = found.filter((name, i) => i < CHOICES_PER_GROUP || chosen().includes(name));
    const hidden = found.length - listed.length;
    const more = hidden > 0 && h("small", `and ${integer(hidden)} more. Type to find them.`);
    const heading = h("h2", title);
    return found.length > 0 && h("section", { "data-key": title }, heading, listed.map(choice), more);
  }

  function lists() {
    const [varying, all] = [new Set(known.varying), new Set([...known.metrics, ...known.config])];
    const found = [
      group("Settings that differ", known.varying),
      group("Metrics", known.metrics),
      group("Other settings", known.config.filter((name) => !varying.has(name))),
      group("In no run", chosen().filter((name) => !all.has(name))),
    ];
    return found.some(Boolean) ? found : h("p.muted", "Nothing has that name.");
  }

  function render() {
    if (element.hidden) return;
    fill(groups, problem || !known ? h("p.muted", problem ?? "Loading…") : lists());
    for (const box of groups.querySelectorAll("input")) box.checked = chosen().includes(box.value);
    reset.disabled = listState().columns == null;
  }

  return { element, button, render };
}
