// Adds a run to those in view.

import { change, view } from "../address.js";
import { get } from "../api.js";
import { trackErrors } from "../data.js";
import { menu } from "./controls.js";

export function runPicker() {
  const picker = menu("Compare with", (run) => change({ run: [...view().runs, run] }, true));
  const offer = (names) => picker.show([["", "Compare with…"], ...names.map((n) => [n, n])], "");
  async function load() {
    const names = (await get("runs")).runs.map(({ run }) => run);
    offer(names.filter((name) => !view().runs.includes(name)).sort());
  }
  offer([]);
  for (const name of ["focus", "pointerenter"]) {
    picker.element.addEventListener(name, () => trackErrors("picker", load));
  }
  return picker.element;
}
