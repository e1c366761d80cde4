// Choosing runs: one more to compare, and which of those in view a tab about a single run shows.

import { change, link, view } from "../address.js";
import { get } from "../api.js";
import { data, runShown } from "../data.js";
import { fill, h } from "../dom.js";
import { pill, verdict } from "../health.js";
import { shortened } from "../names.js";
import { coalesced } from "../tasks.js";
import { menu } from "./controls.js";

const MAX_OFFERED = 30;

function choice(run) {
  const { tone, word } = verdict(run);
  const href = link({ run: [...view().runs, run.run] });
  return h("li", { "data-key": run.run }, h("a", { href }, h("span", run.run), pill(tone, word)));
}

async function offer(search) {
  const { runs: inView } = view();
  const limit = MAX_OFFERED + inView.length;
  const { runs, total } = await get("runs", { search, limit, brief: true });
  const others = runs.filter(({ run }) => !inView.includes(run));
  if (!others.length) return h("p", search ? "No other run matches." : "There is no other run.");
  return [h("ul", others.map(choice)), total > limit && h("p", "Search to find the rest.")];
}

/** A list to choose from. Nothing is added until a run is clicked, tapped or entered. */
function openPicker() {
  const results = h("div.run-choices", h("p", "Loading…"));
  const label = "Search runs";
  const input = h("input", { type: "search", placeholder: label, "aria-label": label });
  const cancel = h("button", { onclick: () => dialog.close() }, "Cancel");
  const head = h("div", input, cancel);
  const dialog = h("dialog.card.run-picker", { "aria-label": "Compare with" }, head, results);
  let shownFor;

  const load = coalesced(async () => {
    const search = input.value;
    fill(results, await offer(search.trim()).catch((error) => h("p", error.message)));
    shownFor = search;
  });

  function onKey(event) {
    const stops = [input, ...results.querySelectorAll("a")];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) stops[stops.indexOf(event.target) + move]?.focus();
    else if (event.key !== "Enter" || event.target !== input) return;
    else if (input.value && input.value === shownFor) stops[1]?.click();
    event.preventDefault();
  }

  input.addEventListener("input", load);
  dialog.addEventListener("keydown", onKey);
  dialog.addEventListener("close", () => dialog.remove());
  dialog.addEventListener("click", ({ target }) => {
    const isOnBackdrop = target === dialog;
    if (isOnBackdrop || target.closest("a")) dialog.close();
  });
  document.body.append(dialog);
  dialog.showModal();
  load();
}

/** `isOfOneRun` says whether the open tab shows a single run, which an alert may have chosen. */
export function runPicker(isOfOneRun) {
  const shown = menu("Run shown", (run) => change({ of: run, group: null }, true));
  const add = h("button", { onclick: openPicker, "aria-haspopup": "dialog" }, "Compare with…");

  function render() {
    shown.element.hidden = !isOfOneRun || data.runs.length < 2 || view().alert != null;
    const short = shortened(data.runs.map(({ run }) => run));
    shown.show(
      data.runs.map(({ run }, index) => [run, short[index]]),
      runShown().run,
    );
  }

  return { element: h("div.choose", shown.element, add), render };
}
