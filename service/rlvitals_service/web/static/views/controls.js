// Controls that read and write the address. Each has an `element` and `render()`.

import { change, view } from "../address.js";
import { url } from "../api.js";
import { runShown } from "../data.js";
import { fill, h } from "../dom.js";

const SMOOTHING_WINDOWS = [0, 5, 20, 100, 500];

/** Keep an input's `property` equal to what `read` takes from the view. */
function boundToView(input, property, read) {
  function render() {
    const value = read(view());
    // Only a change of the address may overwrite what the user is typing.
    if (input.dataset.shown !== `${value}`) input[property] = value;
    input.dataset.shown = value;
  }
  return { element: input, render };
}

export function searchBox(label) {
  const oninput = (event) => change({ search: event.target.value });
  const input = h("input", {
    type: "search",
    placeholder: `${label}  /`,
    "aria-label": label,
    oninput,
  });
  return boundToView(input, "value", ({ search }) => search);
}

function toggle(name, label, title) {
  const input = h("input", { type: "checkbox", onchange: () => change({ [name]: input.checked }) });
  return {
    ...boundToView(input, "checked", (now) => now[name]),
    element: h("label", { title }, input, label),
  };
}

/** A box for the parameter `from` or `to`. `others()` gives what else to change along with it. */
export function stepBox(name, read = (now) => now[name], others = () => ({})) {
  const onchange = (event) => change({ ...others(), [name]: event.target.value }, true);
  const attributes = { type: "number", min: 0, placeholder: name, "aria-label": `${name} step` };
  return boundToView(h("input", { ...attributes, onchange }), "value", (now) => read(now) ?? "");
}

/** A menu whose options may change. `show` takes pairs of a value and its text. */
export function menu(label, choose) {
  const element = h("select", { "aria-label": label, onchange: () => choose(element.value) });
  function show(options, chosen) {
    fill(
      element,
      options.map(([value, text]) => h("option", { value, "data-key": value }, text)),
    );
    if (element.value !== `${chosen}`) element.value = chosen;
  }
  return { element, show };
}

export function toolbar(firstControl) {
  const toggles = [
    toggle("log", "Log scale", "Draw values on a log scale."),
    toggle("spread", "Spread", "Shade a standard deviation either side of the mean."),
    toggle("naive", "Mean of means", "Overlay what averaging micro-batch means would have shown."),
  ];
  const smoothing = menu("Smoothing", (steps) => change({ smooth: Number(steps) || null }));
  const [from, to] = [stepBox("from"), stepBox("to")];
  const reset = h(
    "button",
    { onclick: () => change({ from: null, to: null }, true) },
    "Reset zoom",
  );
  const download = h("a.button", { download: "" }, "CSV");
  const element = h(
    "div.toolbar",
    firstControl,
    smoothing.element,
    toggles.map((each) => each.element),
    h("span.range", from.element, "–", to.element, reset, download),
  );

  function render() {
    const now = view();
    [...toggles, from, to].forEach((each) => each.render());
    const name = (steps) => (steps ? `Smooth over ${steps} steps` : "No smoothing");
    smoothing.show(
      [...new Set([...SMOOTHING_WINDOWS, now.smooth])].map((n) => [n, name(n)]),
      now.smooth,
    );
    reset.disabled = now.from == null && now.to == null;
    const { run } = runShown();
    download.title = `Download these steps of ${run}`;
    download.href = url("export", { run: run, from: now.from, to: now.to });
  }

  return { element, render };
}
