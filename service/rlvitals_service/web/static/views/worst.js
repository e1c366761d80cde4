// The sequences on which the sampler and the trainer disagree most.

import { get } from "../api.js";
import { card } from "../charts/card.js";
import { copyButton } from "../clipboard.js";
import { fill, h, table } from "../dom.js";
import { integer, number, steps } from "../format.js";
import { launchBadge, query, withSubject } from "./subject.js";

const SHOWN = 10;
const STEPS_KEPT = 100; // /v1/detail lists the worst of only this many steps.
const END_KEPT = 10;

const COLUMNS = [
  { title: "Step", text: ({ step }) => integer(step) },
  { title: "Rank", text: ({ rank }) => `${rank}` },
  { title: "k3", text: ({ k3 }) => number(k3) },
  { title: "Tokens", text: ({ tokens }) => integer(tokens) },
  { title: "Rejected", text: (row) => integer(row.rejected), has: (row) => row.rejected != null },
  { title: "Non-finite", text: (row) => integer(row.nonfinite), has: (row) => row.nonfinite },
];

/** Ids often differ only at their end, so a long one is cut in the middle. */
function sampleId(id) {
  const characters = [...id];
  const parts = [characters.slice(0, -END_KEPT), characters.slice(-END_KEPT)];
  return h(
    "div.sample",
    { title: id },
    parts.map((part) => h("span", part.join(""))),
  );
}

export function worstCard() {
  const body = h("div.pane.worst");
  async function load({ sourceOf, focus, suspects }, { note }) {
    const source = sourceOf("k3") ?? sourceOf("rejection_fraction");
    const { worst } = await get("detail", query(source, focus));
    const first = worst.length < STEPS_KEPT ? focus.from : worst[0].step;
    note(launchBadge(source), steps(first, focus.to));
    if (!worst.length) return "No sequences were reported in these steps.";
    const shown = worst
      .flatMap(({ step, sequences }) => sequences.map((each) => ({ step, ...each })))
      .sort((a, b) => !!b.nonfinite - !!a.nonfinite || b.k3 - a.k3)
      .slice(0, SHOWN);
    const columns = COLUMNS.filter(({ has }) => !has || shown.some(has));
    const rows = shown.map((each) =>
      h(
        suspects("rank").includes(`${each.rank}`) ? "tr.suspect" : "tr",
        { "data-key": `${each.step} ${each.rank} ${each.id}` },
        h("td", sampleId(each.id)),
        h("td", copyButton("Copy", each.id, { title: "Copy this sample's id" })),
        columns.map(({ text }) => h("td", text(each))),
      ),
    );
    body.style.setProperty("--figures", columns.length);
    fill(body, table(["Sample", "", ...columns.map(({ title }) => title)], rows));
  }
  const meaning = "Where the sampler and the trainer disagree most. A suspect rank's are marked.";
  return card({ title: "Worst sequences", meaning }, body, withSubject(load));
}
