// Building elements. Strings only ever become text nodes, so users' text stays text.

const withoutEmpty = (children) => children.flat(Infinity).filter((child) => child || child === 0);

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
  element.append(...withoutEmpty(children));
  return element;
}

/**
 * Update `parent` to show `children`. Nodes are changed in place, because a new one would lose the
 * user's click, focus, selection and scrolling. A reused node keeps its old listeners, so a node
 * that has any, or that stands for an item of a list, needs a `data-key` to say which it is.
 */
export const fill = (parent, ...children) => patch(parent, h("div", children));

const matchKey = (node) => `${node.nodeName} ${node.dataset?.key}`;

function patch(node, template) {
  const reusable = new Map();
  for (const child of node.childNodes) getOrCreate(reusable, matchKey(child), () => []).push(child);
  const children = [...template.childNodes].map((wanted) => {
    const old = reusable.get(matchKey(wanted))?.shift();
    if (old && !old.isEqualNode(wanted)) update(old, wanted);
    return old ?? wanted;
  });
  const focused = document.activeElement;
  const place = [...node.children].indexOf(focused);
  arrange(node, children);
  if (!focused?.isConnected) node.children[place]?.focus({ preventScroll: true });
}

function update(node, template) {
  if (node instanceof Text) {
    node.data = template.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!template.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of template.attributes) node.setAttribute(name, value);
  patch(node, template);
}

const isInUse = (node) =>
  node.matches?.(":active, :focus-within") || node.contains(getSelection().anchorNode);

/**
 * Make `nodes` the children of `parent`, in that order. Moving a node loses its focus and selection
 * just as replacing it does, so the others move around a node that is in use.
 */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    const isAhead = () => next?.compareDocumentPosition(node) === Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || (isAhead() && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** The value under `key`, made on first use. */
export function getOrCreate(map, key, make) {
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

/** A table too wide for a phone. There each row is a block, whose cells repeat their headings. */
export function stackingTable(headings, rows) {
  const element = table(headings, rows);
  const textOf = (cell) => [...cell.childNodes].map((node) => node.textContent).join(", ");
  const labels = [...element.querySelectorAll("th")].map(textOf);
  for (const cell of element.querySelectorAll("td")) cell.dataset.label = labels[cell.cellIndex];
  element.classList.add("stacking");
  return element;
}
