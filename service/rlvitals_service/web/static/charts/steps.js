// A chart by step. All of them share one zoom, which is in the address, and one cursor.

import { view } from "../address.js";
import { h } from "../dom.js";
import { integer } from "../format.js";
import { card } from "./card.js";
import { KEYBOARD_HELP, listenForGestures, resetZoom } from "./gestures.js";
import { marks } from "./marks.js";
import { axis, draw, MARGIN } from "./plot.js";

const cursorPainters = new WeakMap();
let cursor = null;

// A readout that wraps keeps its height, so that charts don't jump under the pointer. At another
// width it wraps differently, and so starts afresh.
const readoutWidths = new WeakMap();
const keepTallestHeight = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (readoutWidths.get(target) !== target.offsetWidth) target.style.minHeight = "";
    readoutWidths.set(target, target.offsetWidth);
    target.style.minHeight = `${target.offsetHeight}px`;
  }
});

function moveCursor(step) {
  if (step === cursor) return;
  cursor = step;
  for (const frame of document.querySelectorAll(".frame")) cursorPainters.get(frame)();
}

const padded = ([from, to]) => [from - 0.5, to + 0.5];

/** The first and last step that the sources have, in view or not. */
function limitsOf(sources) {
  const spans = sources.map(({ reported, role }) => reported ?? { first: 0, last: role.step });
  return [Math.min(...spans.map((s) => s.first)), Math.max(...spans.map((s) => s.last))];
}

/**
 * `figure()` gives a message, or `{traces, layout, range, sources, notes, read}` and perhaps
 * `stops`, the steps that the arrow keys visit.
 * `read(element, step)` writes the values at a step, or the latest ones for null.
 */
export function stepChart(heading, figure) {
  const [plot, readout] = [h("div.plot"), h("div.readout")];
  const [line, selection] = ["div.cursor", "div.selection"].map((tag) => h(tag, { hidden: true }));
  const label = {
    tabindex: 0,
    role: "group",
    "aria-label": `${heading.name} by step. ${KEYBOARD_HELP}`,
  };
  const frame = h("div.frame", label, plot, selection, line);
  // A touch screen has no double click, and the toolbar may have scrolled out of view.
  const unzoom = h("button.unzoom", { onclick: resetZoom, hidden: true }, "All steps");
  let shown;

  /** A step's distance from the left of the frame, in CSS. */
  function offset(step) {
    const [[from, to], { l, r }] = [padded(shown.range), shown.margin];
    return `calc(${l}px + (100% - ${l + r}px) * ${(step - from) / (to - from)})`;
  }

  function stepAt(clientX) {
    const [[from, to], { l, r }] = [padded(shown.range), shown.margin];
    const box = frame.getBoundingClientRect();
    return Math.round(from + ((clientX - box.left - l) / (box.width - l - r)) * (to - from));
  }

  function select(steps) {
    selection.hidden = !steps;
    if (!steps) return;
    const [left, right] = padded(steps).map(offset);
    Object.assign(selection.style, { left, width: `calc(${right} - ${left})` });
  }

  function paintCursor() {
    if (!shown) return;
    const inside = cursor != null && cursor >= shown.range[0] && cursor <= shown.range[1];
    line.hidden = !inside;
    line.style.left = offset(cursor);
    shown.read(readout, inside ? cursor : null);
  }

  cursorPainters.set(frame, paintCursor);
  listenForGestures(frame, { shown: () => shown, cursor: () => cursor, stepAt, select, moveCursor });
  frame.addEventListener("focus", () => readout.setAttribute("aria-live", "polite"));
  frame.addEventListener("blur", () => readout.removeAttribute("aria-live"));

  return card(heading, [readout, frame, unzoom], async ({ note }) => {
    const { from, to } = view();
    unzoom.hidden = from == null && to == null;
    const isBackwards = to != null && from > to;
    const next = isBackwards
      ? `The zoom starts at step ${integer(from)}, after its end at step ${integer(to)}.`
      : await figure();
    // The zoom changed during the load. That change has started another, so drop this one.
    if (from !== view().from || to !== view().to) return null;
    if (typeof next === "string") {
      note();
      return next;
    }
    const { traces, layout, range, sources, notes } = next;
    const few = range[1] - range[0] < 6 && { dtick: 1 };
    const ticks = { tickformat: ",d", nticks: range[1] < 1e5 ? 7 : 4, ...few };
    const xaxis = axis({ range: padded(range), showgrid: false, ...ticks });
    const shapes = [...marks(sources, padded(range)), ...(layout.shapes ?? [])];
    shown = { ...next, margin: layout.margin ?? MARGIN, limits: limitsOf(sources) };
    note(notes);
    paintCursor();
    keepTallestHeight.observe(readout);
    await draw(plot, traces, { ...layout, xaxis, shapes });
    frame.classList.add("drawn");
  });
}
