// The sequences on which the sampler and the trainer disagree most.

import { get } from "../api.js";
import { card } from "../charts/card.js";
import { fill, h, table } from "../dom.js";
import { integer, number, steps } from "../format.js";
import { query, withSubject } from "./subject.js";

const SHOWN = 10;
const STEPS_KEPT = 100; // /v1/detail lists the worst of only this many steps.

export function worstCard() {
  const body = h("div.pane");
  async function load({ sourceOf, focus, suspects }, { note }) {
    const source = sourceOf("k3") ?? sourceOf("rejection_fraction");
    const { worst } = await get("detail", query(source, focus));
    note(steps(worst.length < STEPS_KEPT ? focus.from : worst[0].step, focus.to));
    if (!worst.length) return "No sequences were reported in these steps.";
    const rows = worst
      .flatMap(({ step, sequences }) => sequences.map((each) => ({ step, ...each })))
      .sort((a, b) => !!b.nonfinite - !!a.nonfinite || b.k3 - a.k3)
      .slice(0, SHOWN)
      .map(({ id, step, rank, k3, tokens, rejected, nonfinite }) => {
        const cells = [
          id,
          integer(step),
          `${rank}`,
          number(k3),
          ...[tokens, rejected, nonfinite].map(integer),
        ];
        return h(
          suspects("rank").includes(`${rank}`) ? "tr.suspect" : "tr",
          { "data-key": `${step} ${rank} ${id}` },
          cells.map((text) => h("td", text)),
        );
      });
    fill(body, table(["Sample", "Step", "Rank", "k3", "Tokens", "Rejected", "Non-finite"], rows));
  }
  const meaning = "Where the sampler and the trainer disagree most. A suspect rank's are marked.";
  return card({ title: "Worst sequences", meaning }, body, withSubject(load));
}
