// Copying text exactly, on any origin.

import { h } from "./dom.js";

const OUTCOME_MILLISECONDS = 2000;

/** The older way to copy, which is the only one on plain http from another machine. */
function copyBySelection(text) {
  const focused = document.activeElement;
  const box = h("textarea", { readonly: true, style: "position: fixed; top: 0; opacity: 0" }, text);
  // The box alone would change the text's line endings.
  box.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  });
  document.body.append(box);
  box.focus({ preventScroll: true });
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

/** Resolves to whether it worked. A browser allows it only during a click or a key press. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text);
  }
}

/** What each button that was just used says, by its id or else its text. It outlasts a redraw. */
const outcomes = new Map();

/**
 * A button that copies `text`, and says for a moment whether that worked. The text is kept in an
 * attribute, so a button that `fill` has updated copies the new text.
 */
export function copyButton(label, text, attributes = {}) {
  async function onclick({ currentTarget: button }) {
    const key = button.id || button.value;
    const outcome = { word: (await copy(button.value)) ? "Copied" : "Copy failed" };
    outcomes.set(key, outcome);
    button.textContent = outcome.word;
    setTimeout(() => {
      if (outcomes.get(key) !== outcome) return;
      outcomes.delete(key);
      button.textContent = label;
    }, OUTCOME_MILLISECONDS);
  }
  const own = { type: "button", value: text, onclick, "data-key": label, "aria-live": "polite" };
  return h("button", { ...own, ...attributes }, outcomes.get(attributes.id ?? text)?.word ?? label);
}
