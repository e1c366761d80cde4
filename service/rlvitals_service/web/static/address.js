// The view, which lives in the address and nowhere else.

const listeners = [];
export const onChange = (listener) => listeners.push(listener);
const announce = () => listeners.forEach((listener) => listener());

export function view() {
  const query = new URLSearchParams(location.search);
  const natural = (name) => (/^\d{1,15}$/.test(query.get(name)) ? Number(query.get(name)) : null);
  return {
    runs: [...new Set(query.getAll("run").filter(Boolean))],
    alert: natural("alert"),
    metric: query.get("metric"),
    role: query.get("role"),
    from: natural("from"),
    to: natural("to"),
    smooth: Math.min(natural("smooth") ?? 0, 1000),
    log: query.has("log"),
    spread: query.has("spread"),
    naive: query.has("naive"),
    search: query.get("search") ?? "",
    criterion: query.get("criterion"),
    threshold: Number(query.get("threshold")) || null,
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

export const freshLink = (parameters) => link(parameters, "");

/** Change the view. With `remember`, Back undoes the change. */
export function change(changes, remember = false) {
  history[remember ? "pushState" : "replaceState"](null, "", link(changes));
  announce();
}

addEventListener("popstate", announce);
addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href]");
  const elsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (anchor?.pathname !== location.pathname || elsewhere) return;
  event.preventDefault();
  history.pushState(null, "", anchor.href);
  announce();
});
