// A live update can move a control from under the pointer between press and release, and the
// browser then drops the click. If the pointer has stayed where it was, the control still gets it.

const CONTROLS = "a[href], button, label, summary, input[type=checkbox]";
const STILL_PIXELS = 4;

export function keepClicks() {
  let pressed;
  addEventListener("mousedown", (event) => (pressed = event));
  addEventListener("mouseup", (event) => {
    const control = event.button === 0 && pressed?.target.closest?.(CONTROLS);
    if (!control?.isConnected || control.contains(event.target)) return;
    const moved = Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY);
    if (moved <= STILL_PIXELS) control.dispatchEvent(new MouseEvent("click", event));
  });
}
