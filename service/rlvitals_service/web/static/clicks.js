// Clicks on a page that moves under the pointer.

const CONTROLS = "a[href], button, label, summary, input[type=checkbox]";
const STILL_PIXELS = 4;
const DOUBLE_TAP_PIXELS = 30;
const DOUBLE_TAP_MILLISECONDS = 400;

const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

/**
 * A live update can move a control between press and release, and the browser then drops the click.
 * If the pointer has stayed where it was, the control still gets it.
 */
export function keepClicks() {
  let pressed;
  addEventListener("mousedown", (event) => (pressed = event));
  addEventListener("mouseup", (event) => {
    const control = event.button === 0 && pressed?.target.closest?.(CONTROLS);
    if (!control?.isConnected || control.contains(event.target)) return;
    if (distance(event, pressed) > STILL_PIXELS) return;
    control.dispatchEvent(new MouseEvent("click", event));
  });
}

/** Drop the rest of a double click that began with `first`, whatever is under the pointer by then. */
export function dropSecondClick(first) {
  if (!first.detail) return; // It came from the keyboard.
  const listening = new AbortController();

  function drop(event) {
    // Not every browser counts taps in `detail`.
    const isSecondTap =
      first.pointerType === "touch" &&
      event.timeStamp - first.timeStamp < DOUBLE_TAP_MILLISECONDS &&
      distance(event, first) < DOUBLE_TAP_PIXELS;
    if (event.detail <= first.detail && !isSecondTap) return listening.abort();
    event.preventDefault();
    event.stopImmediatePropagation();
  }

  for (const type of ["mousedown", "click", "dblclick"]) {
    addEventListener(type, drop, { capture: true, signal: listening.signal });
  }
}
