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

export function searchBox(label, name = "search") {
  const oninput = (event) => change({ [name]: event.target.value });
  const input = h("input", {
    type: "search",
    placeholder: `${label}  /`,
    "aria-label": label,
    oninput,
  });
  return boundToView(input, "value", (now) => now[name]);
}

function toggle(name, label, title) {
  const input = h("input", { type: "checkbox", onchange: () => change({ [name]: input.checked }) });
  return {
    ...boundToView(input, "checked", (now) => now[name]),
    element: h("label", { title }, input, label),
  };
}

/** The step that was typed: null for none, and NaN for anything but a whole number. */
function typedStep({ value }) {
  const text = value.trim();
  if (!text) return null;
  return /^(\d{1,15}|\d{1,3}(,\d{3}){1,4})$/.test(text) ? Number(text.replaceAll(",", "")) : NaN;
}

/**
 * Boxes for the parameters `from` and `to`, which `read` gives. A range that is wrong changes
 * nothing, and stays in the boxes with the reason. `others` is changed along with a right one.
 */
export function stepRange(read = (now) => now, others = {}) {
  const problem = h("span", { role: "alert" });
  const boxes = ["from", "to"].map((name) => {
    const attributes = { inputmode: "numeric", placeholder: name, "aria-label": `${name} step` };
    return h("input", { ...attributes, autocomplete: "off", onchange: apply });
  });
  let shown;

  function complain(message, wrong = []) {
    fill(problem, message);
    for (const box of boxes) box.setAttribute("aria-invalid", wrong.includes(box));
  }

  function apply() {
    const [from, to] = boxes.map(typedStep);
    const unreadable = boxes.filter((box) => Number.isNaN(typedStep(box)));
    if (unreadable.length) complain("A step is a whole number from 0, such as 100.", unreadable);
    else if (to != null && from > to) complain("“From” must not be after “to”.", boxes);
    else {
      complain("");
      change({ ...others, from, to }, true);
    }
  }

  /** Only a change of the address may overwrite what the user is typing. */
  function render() {
    const { from, to } = read(view());
    const texts = [from, to].map((step) => `${step ?? ""}`);
    if (`${texts}` === shown) return;
    shown = `${texts}`;
    boxes.forEach((box, index) => box.value !== texts[index] && (box.value = texts[index]));
    complain("");
  }

  return { element: h("span.steps", boxes[0], "–", boxes[1], problem), render };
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

/** `exported()` may say which steps the CSV has, in place of the zoom. */
export function toolbar(firstControl, exported) {
  const toggles = [
    toggle("log", "Log scale", "Draw values on a log scale."),
    toggle("spread", "Spread", "Shade a standard deviation either side of the mean."),
    toggle("naive", "Mean of means", "Overlay what averaging micro-batch means would have shown."),
  ];
  const smoothing = menu("Smoothing", (steps) => change({ smooth: Number(steps) || null }));
  const range = stepRange();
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
    h("span.range", range.element, reset, download),
  );

  function render() {
    const now = view();
    [...toggles, range].forEach((each) => each.render());
    const name = (steps) => (steps ? `Smooth over ${steps} steps` : "No smoothing");
    smoothing.show(
      [...new Set([...SMOOTHING_WINDOWS, now.smooth])].map((n) => [n, name(n)]),
      now.smooth,
    );
    reset.disabled = now.from == null && now.to == null;
    const { run } = runShown();
    download.title = `Download these steps of ${run}`;
    download.href = url("export", { run: run, from: now.from, to: now.to, ...exported?.() });
  }

  return { element, render };
}
