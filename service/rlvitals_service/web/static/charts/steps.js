// A chart by step. All of them share one zoom, which is in the address, and one cursor.

import { change, view } from "../address.js";
import { h } from "../dom.js";
import { card } from "./card.js";
import { marks } from "./marks.js";
import { axis, draw, MARGIN } from "./plot.js";

const KEYBOARD_HELP =
  "Left and right arrows move the cursor, and pan with Shift. Plus, minus and 0 zoom.";
const cursorPainters = new WeakMap();
let cursor = null;
let dragEnded = Promise.resolve();

// A readout that wraps keeps its height, so that charts don't jump under the pointer.
const keepTallestHeight = new ResizeObserver((entries) => {
  for (const { target } of entries) target.style.minHeight = `${target.offsetHeight}px`;
});

function moveCursor(step) {
  if (step === cursor) return;
  cursor = step;
  for (const frame of document.querySelectorAll(".frame")) cursorPainters.get(frame)();
}

function zoom(range) {
  const [from, to] = range?.map((step) => Math.max(0, Math.round(step))) ?? [null, null];
  change({ from, to: range && Math.max(to, from + 1) }, true);
}

/** A redraw would cancel the drag that is choosing a zoom. */
function holdDrawing() {
  dragEnded = new Promise((resolve) => {
    for (const name of ["pointerup", "pointercancel", "blur"]) {
      addEventListener(name, () => setTimeout(resolve), { once: true });
    }
  });
}

function onKey(event, [from, to]) {
  const [span, direction] = [to - from, { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  const centre = cursor ?? (from + to) / 2;
  const scale = (factor) => zoom([from, to].map((end) => centre + (end - centre) * factor));
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (direction && event.shiftKey) {
    const shift = Math.max(direction * Math.ceil(span / 4), -from);
    zoom([from + shift, to + shift]);
  } else if (direction) {
    const next = cursor == null ? to : cursor + direction * Math.ceil(span / 200);
    moveCursor(Math.min(Math.max(next, from), to));
  } else if (event.key === "+" || event.key === "=") scale(0.5);
  else if (event.key === "-") scale(2);
  else if (event.key === "0") zoom(null);
  else return;
  event.preventDefault();
}

/**
 * `figure()` gives a message, or `{traces, layout, range, sources, notes, read}`.
 * `read(element, step)` writes the values at a step, or the latest ones for null.
 */
export function stepChart(heading, figure) {
  const [plot, line, readout] = [
    h("div.plot"),
    h("div.cursor", { hidden: true }),
    h("div.readout"),
  ];
  const label = {
    tabindex: 0,
    role: "group",
    "aria-label": `${heading.name} by step. ${KEYBOARD_HELP}`,
  };
  const frame = h("div.frame", label, plot, line);
  let shown;

  const padded = ([from, to]) => [from - 0.5, to + 0.5];
  function paintCursor() {
    if (!shown) return;
    const [from, to] = padded(shown.range);
    const inside = cursor != null && cursor >= from && cursor <= to;
    const share = (cursor - from) / (to - from);
    line.hidden = !inside;
    line.style.left = `calc(${MARGIN.l}px + (100% - ${MARGIN.l + MARGIN.r}px) * ${share})`;
    shown.read(readout, inside ? cursor : null);
  }
  cursorPainters.set(frame, paintCursor);

  frame.addEventListener("pointermove", (event) => {
    if (!shown) return;
    const [box, [from, to]] = [frame.getBoundingClientRect(), padded(shown.range)];
    const share = (event.clientX - box.left - MARGIN.l) / (box.width - MARGIN.l - MARGIN.r);
    moveCursor(share < 0 || share > 1 ? null : Math.round(from + share * (to - from)));
  });
  frame.addEventListener("pointerleave", () => moveCursor(null));
  frame.addEventListener("pointerdown", (event) => event.button === 0 && holdDrawing(), true);
  frame.addEventListener("keydown", (event) => shown && onKey(event, shown.range));
  frame.addEventListener("focus", () => readout.setAttribute("aria-live", "polite"));
  frame.addEventListener("blur", () => {
    readout.removeAttribute("aria-live");
    moveCursor(null);
  });

  return card(heading, [readout, frame], async ({ note }) => {
    const requested = view();
    const next = await figure();
    await dragEnded;
    // The zoom changed during the load. That change has started another, so drop this one.
    if (requested.from !== view().from || requested.to !== view().to) return null;
    if (typeof next === "string") return next;
    const { traces, layout, range, sources, notes } = next;
    const few = range[1] - range[0] < 6 && { dtick: 1 };
    const ticks = { tickformat: ",d", nticks: 7, ...few };
    const xaxis = axis({ range: padded(range), fixedrange: false, showgrid: false, ...ticks });
    const shapes = [...marks(sources, padded(range)), ...(layout.shapes ?? [])];
    shown = next;
    note(notes);
    paintCursor();
    keepTallestHeight.observe(readout);
    await draw(plot, traces, { ...layout, xaxis, shapes }, zoom);
    frame.classList.add("drawn");
  });
}
