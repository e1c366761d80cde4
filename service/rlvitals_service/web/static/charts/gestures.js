// Moving the cursor and the zoom of a chart by step, with a mouse, a finger or the keys.
//
// A `chart` has `shown()`, which gives its figure once it has one, `stepAt(clientX)`, `cursor()`,
// `moveCursor(step)`, and `select(steps)`, which shades the steps that a drag has chosen so far.

import { change, view } from "../address.js";

const MIN_DRAG_PIXELS = { mouse: 6, touch: 24 };

export const KEYBOARD_HELP =
  "Left and right arrows move the cursor, and pan with Shift. Plus, minus and 0 zoom.";

const clamp = (value, [low, high]) => Math.min(Math.max(value, low), high);

export function resetZoom() {
  if (view().from != null || view().to != null) change({ from: null, to: null }, true);
}

function zoom(range) {
  const [from, to] = range.map(Math.round);
  change({ from, to: Math.max(to, from + 1) }, true);
}

/** Show `span` steps from `start`, or the nearest such steps that lie within the data. */
function zoomWithinData({ range, limits }, start, span) {
  const [first, last] = limits;
  const from = clamp(start, [first, Math.max(first, last - span)]);
  const next = [from, Math.min(from + span, last)].map(Math.round);
  if (next[0] !== range[0] || next[1] !== range[1]) zoom(next);
}

/** The step of the next point in that direction. A chart without `stops` has one at each step. */
function nextStop({ stops, range }, cursor, direction) {
  if (cursor == null) return stops?.at(-1) ?? range[1];
  if (!stops) return clamp(cursor + direction, range);
  const next = direction > 0 ? stops.find((s) => s > cursor) : stops.findLast((s) => s < cursor);
  return next ?? cursor;
}

function onKey(event, chart) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const [shown, cursor] = [chart.shown(), chart.cursor()];
  const [from, to] = shown.range;
  const [span, direction] = [to - from, { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  const centre = cursor ?? (from + to) / 2;
  const scale = (factor) => zoomWithinData(shown, centre - (centre - from) * factor, span * factor);
  if (direction && event.shiftKey) {
    zoomWithinData(shown, from + direction * Math.ceil(span / 4), span);
  } else if (direction) chart.moveCursor(nextStop(shown, cursor, direction));
  else if (event.key === "+" || event.key === "=") scale(0.5);
  else if (event.key === "-") scale(2);
  else if (event.key === "0") resetZoom();
  else return;
  event.preventDefault();
}

export function listenForGestures(frame, chart) {
  const on = (name, handle) => frame.addEventListener(name, (e) => chart.shown() && handle(e));
  const isInside = (step, [from, to]) => step >= from && step <= to;
  let pressed = null; // The event that began a drag, and the step under it.
  let isTouch = false;

  function point({ clientX }) {
    const [step, { range }] = [chart.stepAt(clientX), chart.shown()];
    // A finger is too broad to land exactly on the first or the last step.
    chart.moveCursor(isTouch ? clamp(step, range) : isInside(step, range) ? step : null);
  }

  function dragged({ clientX }) {
    const least = MIN_DRAG_PIXELS[isTouch ? "touch" : "mouse"];
    if (!pressed || Math.abs(clientX - pressed.clientX) < least) return null;
    const ends = [pressed.step, chart.stepAt(clientX)].sort((a, b) => a - b);
    return ends.map((step) => clamp(step, chart.shown().range));
  }

  function release() {
    pressed = null;
    chart.select(null);
  }

  // Plotly has gestures of its own, and takes a tap for the double click that resets the zoom.
  for (const name of ["mousedown", "touchstart"]) {
    const options = { capture: true, passive: true };
    frame.addEventListener(name, (event) => event.stopPropagation(), options);
  }
  on("pointerdown", (event) => {
    isTouch = event.pointerType !== "mouse";
    if (event.button !== 0) return;
    pressed = { clientX: event.clientX, step: chart.stepAt(event.clientX) };
    frame.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => {
    isTouch = event.pointerType !== "mouse";
    if (!isTouch) point(event);
    chart.select(dragged(event));
  });
  on("pointerup", (event) => {
    const range = dragged(event);
    release();
    if (range) zoom(range);
    // A browser may take a tap just after a quick drag as stopping a fling, and send no click.
    else if (isTouch) point(event);
  });
  on("pointercancel", release); // The finger is scrolling the page.
  // A tap's cursor stays after the finger has left. The click comes after another chart's blur.
  on("click", point);
  on("pointerleave", () => isTouch || chart.moveCursor(null));
  on("dblclick", () => isTouch || resetZoom());
  on("keydown", (event) => onKey(event, chart));
  on("blur", () => chart.moveCursor(null));
}
