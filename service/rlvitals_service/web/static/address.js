// The page's state: which runs, alert, steps and options are shown. It is kept only in the URL's
// query, so that any view can be shared as a link.

const listeners = [];
export const onChange = (listener) => listeners.push(listener);
const notifyListeners = () => listeners.forEach((listener) => listener());

export function view() {
  const query = new URLSearchParams(location.search);
  const wholeNumber = (name) =>
    /^\d{1,15}$/.test(query.get(name)) ? Number(query.get(name)) : null;
  return {
    runs: [...new Set(query.getAll("run").filter(Boolean))],
    of: query.get("of"),
    config: query.has("config"),
    setting: query.get("setting") ?? "",
    alert: wholeNumber("alert"),
    metric: query.get("metric"),
    role: query.get("role"),
    from: wholeNumber("from"),
    to: wholeNumber("to"),
    smooth: Math.min(wholeNumber("smooth") ?? 0, 1000),
    log: query.has("log"),
    spread: query.has("spread"),
    naive: query.has("naive"),
    search: query.get("search") ?? "",
    criterion: query.get("criterion"),
    threshold: Number(query.get("threshold")) || null,
    incident: query.has("incident"),
    rate: Number.isFinite(Number(query.get("rate") || NaN)) ? Number(query.get("rate")) : null,
    unit: query.get("unit") === "sequences" ? "sequences" : "tokens",
    rollouts: query.has("rollouts"),
    time: query.has("time"),
    slices: query.getAll("slice"),
    reason: query.get("reason"),
    order: query.get("order"),
    group: query.get("group"),
  };
}

/** An address with some parameters changed. Null, false and "" remove one. */
export function link(changes, base = location.search) {
  const query = new URLSearchParams(base);
  for (const [name, values] of Object.entries(changes)) {
    query.delete(name);
    for (const value of [values].flat()) {
      if (value || value === 0) query.append(name, value === true ? 1 : value);
    }
  }
  return `?${query}`;
}

/** An address with only these parameters. */
export const freshLink = (parameters) => link(parameters, "");

const KEPT = ["run", "from", "to", "smooth", "log", "spread", "naive", "search"];

/**
 * An address for another view of `run`, which keeps the runs in view, the zoom and the toolbar.
 * Among several runs, `of` says which one a tab about a single run shows.
 */
export function linkWithin(run, parameters) {
  const { runs } = view();
  const kept = [...new URLSearchParams(location.search)].filter(([name]) => KEPT.includes(name));
  return link({ of: run !== runs[0] && run, ...parameters }, kept);
}

/** Change the view. With `addToHistory`, Back undoes the change. */
export function change(changes, addToHistory = false) {
  history[addToHistory ? "pushState" : "replaceState"](null, "", link(changes));
  notifyListeners();
}

addEventListener("popstate", notifyListeners);
// A link within the page changes the view without loading the page again.
addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href]");
  const hasModifierKey = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (anchor?.pathname !== location.pathname || hasModifierKey) return;
  event.preventDefault();
  history.pushState(null, "", anchor.href);
  notifyListeners();
});
