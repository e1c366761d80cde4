// Light and dark. The choice is the reader's, so it stays in the browser and out of the address.

const KEY = "rlvitals-theme";
const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");

/** Save `theme` if it is given, and return the saved choice. */
function stored(theme) {
  try {
    if (theme) localStorage.setItem(KEY, theme);
    return localStorage.getItem(KEY);
  } catch {
    return theme; // The browser blocks storage.
  }
}

export function install(button, onChange) {
  const other = () => (root.dataset.theme === "dark" ? "light" : "dark");
  function apply(chosen) {
    root.dataset.theme = stored(chosen) ?? (system.matches ? "dark" : "light");
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
    onChange();
  }
  button.addEventListener("click", () => apply(other()));
  system.addEventListener("change", () => apply());
  apply();
}

/** A colour of the style sheet, which are all `#rrggbb`, with an opacity. */
export function color(name, opacity = 1) {
  const alpha = Math.round(255 * opacity)
    .toString(16)
    .padStart(2, "0");
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim() + alpha;
}

export const LINE_COLORS = 12;
export const lineColor = (index) => `line-${index % LINE_COLORS}`;
