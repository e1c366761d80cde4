// The toolbar that chooses rollouts by role, step, slice and reason, and orders them.

import { change, view } from "../address.js";
import { h } from "../dom.js";
import { integer, spaced } from "../format.js";
import { menu, stepRange } from "../views/controls.js";
import { ANY_REASON, EVERY_SLICE, LOOPS, sliceName } from "./selection.js";
import { visible } from "./text.js";

const ORDERS = [
  ["k3", "Highest k3 first"],
  ["reward_high", "Highest reward first"],
  ["reward_low", "Lowest reward first"],
  ["step", "Latest step first"],
];

const REASON_NAMES = new Map([
  [ANY_REASON, "Any reason"],
  [LOOPS, "Only those that loop"],
]);

export const chosenOrder = () => (ORDERS.find(([name]) => name === view().order) ?? ORDERS[0])[0];

/** Any change of a filter leaves the group that is shown, and Back undoes it. */
const filter = (changes) => change({ ...changes, group: null }, true);

export function filters() {
  let [scope, neighbours] = [{}, {}];
  const role = menu("Role", (role) => filter({ role, slice: null, from: null, to: null }));
  const slice = menu("Slice", (value) => {
    const slices = JSON.parse(value);
    filter({ slice: slices.length || view().alert == null ? slices : EVERY_SLICE });
  });
  const reason = menu("Reason", (reason) => filter({ reason }));
  const order = menu("Order", (order) => filter({ order }));
  const range = stepRange(() => scope, { group: null });
  const jumps = Object.entries({ Previous: "‹", Next: "›", Latest: "Latest" }).map(
    ([name, text]) => {
      const onclick = () => filter({ from: neighbours[name], to: neighbours[name] });
      return [name, h("button", { onclick, "aria-label": `${name} step` }, text)];
    },
  );
  const [previous, ...later] = jumps.map(([, button]) => button);
  const element = h(
    "div.toolbar",
    { hidden: true },
    [role, slice, reason, order].map((each) => each.element),
    h("span.stepper", h("small", "Steps"), previous, range.element, later),
  );

  function show({ stored, reason: chosenReason, scope: shown }) {
    scope = shown;
    element.hidden = !stored.roles.length;
    const roles = [...new Set([scope.role, ...stored.roles])];
    role.element.hidden = roles.length < 2;
    role.show(
      roles.map((name) => [name, name]),
      scope.role,
    );

    const single = Object.entries(stored.slices).flatMap(([label, values]) =>
      values.map((value) => [`${label}=${value}`]),
    );
    const nameOf = (slices) => visible(slices.map(sliceName).join(", ")) || "All slices";
    const options = new Map(
      [[], ...single, scope.slice].map((s) => [JSON.stringify(s), nameOf(s)]),
    );
    slice.show([...options], JSON.stringify(scope.slice));

    const reasons = [...new Set([ANY_REASON, ...stored.reasons, LOOPS, chosenReason])];
    reason.show(
      reasons.map((name) => [name, REASON_NAMES.get(name) ?? `Reason: ${spaced(name)}`]),
      chosenReason,
    );
    order.show(ORDERS, chosenOrder());
    range.render();

    const latest = stored.steps.at(-1);
    neighbours = {
      Previous: stored.steps.findLast((step) => step < (scope.from ?? 0)),
      Next: stored.steps.find((step) => step > (scope.to ?? Infinity)),
      Latest: scope.from === latest && scope.to === latest ? null : latest,
    };
    for (const [name, button] of jumps) {
      button.disabled = neighbours[name] == null;
      button.title = button.disabled ? "" : `Step ${integer(neighbours[name])}`;
    }
  }

  return { element, show, render() {} };
}
