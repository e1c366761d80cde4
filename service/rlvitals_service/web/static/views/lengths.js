// The mask rate by response length.

import { series } from "../api.js";
import { card } from "../charts/card.js";
import { fill, h, table } from "../dom.js";
import { integer, percent, steps } from "../format.js";
import { launchBadge, query, withSubject } from "./subject.js";

export const LENGTH_LABEL = "response_length";
const UNKNOWN = "unknown";

async function byLength(source, range) {
  const found = await series({
    ...query(source, range),
    metric: source.metric,
    by: LENGTH_LABEL,
    points: 1,
  });
  return new Map(found.map(({ labels, points }) => [labels[LENGTH_LABEL] ?? UNKNOWN, points[0]]));
}

export function lengthsCard() {
  const body = h("div.pane");
  async function load({ sourceOf, focus, before, suspects }, { note }) {
    const source = sourceOf("rejection_fraction");
    const [now, baseline] = await Promise.all([
      byLength(source, focus),
      before && byLength(source, before),
    ]);
    note(launchBadge(source), steps(focus.from, focus.to));
    if ([...now.keys()].every((length) => length === UNKNOWN)) return "These steps have no lengths.";
    const rows = [...now].map(([length, { mean, count }]) =>
      h(
        suspects(LENGTH_LABEL).includes(length) ? "tr.suspect" : "tr",
        { "data-key": length },
        h("td", length),
        h("td", integer(count)),
        baseline && h("td", percent(baseline.get(length)?.mean)),
        h("td", percent(mean)),
        h("td.wide", h("div.meter", h("div", { style: `width: ${100 * (mean ?? 0)}%` }))),
      ),
    );
    fill(body, table(["Length", "Tokens", ...(baseline ? ["Before"] : []), "Rejected", ""], rows));
  }
  const meaning = "The mask rate among responses of each length, in tokens.";
  return card({ title: "By length", meaning }, body, withSubject(load));
}
