// Building elements. Strings only ever become text nodes, so users' text stays text.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("a.name", {href, onclick}, ...children)`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Replace the children if they differ, keeping the keyboard's focus in its place. */
export function fill(parent, ...children) {
  const next = h("div", children);
  if (next.innerHTML === parent.innerHTML) return;
  const controls = () => [...parent.querySelectorAll("a, button, input, select")];
  const focused = controls().indexOf(document.activeElement);
  parent.replaceChildren(...next.childNodes);
  controls()[focused]?.focus({ preventScroll: true });
}

/** Put lasting elements in order, moving only those that are out of place. */
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/** The value under `key`, made on first use. */
export function kept(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

export function table(headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((text) => h("th", text)),
    ),
  );
  return h("div.scroll", h("table", head, h("tbody", rows)));
}
