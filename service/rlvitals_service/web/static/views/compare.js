// Several runs at the top of their page: the worst verdict, and a row for each.

import { link, view } from "../address.js";
import { data } from "../data.js";
import { fill, h, table } from "../dom.js";
import { integer, plural } from "../format.js";
import { pill, verdict } from "../health.js";
import { lineColor } from "../theme.js";

const TONES = ["critical", "warning", "idle", "good"];

const without = (name) => link({ run: view().runs.filter((each) => each !== name) });

export function comparison() {
  const [words, rows] = [h("div.words"), h("div")];
  const element = h("section", words, rows);

  function row(run, index) {
    const { tone, word } = verdict(run);
    return h(
      "tr",
      { "data-key": run.run },
      h("td", h("i", { style: `background: var(--${lineColor(index)})` }), " ", run.run),
      h("td", pill(tone, word)),
      h("td", integer(run.step)),
      h("td", h("a", { href: without(run.run), "aria-label": `Remove ${run.run}` }, "Remove")),
    );
  }

  function render() {
    const place = (run) => TONES.indexOf(verdict(run).tone);
    const [worst] = data.runs.toSorted((a, b) => place(a) - place(b));
    const { tone, word, reason } = verdict(worst);
    const title = plural(data.runs.length, "run");
    document.title = `${word} · ${title} · rlvitals`;
    element.className = `verdict ${tone}`;
    fill(words, h("strong", word), h("div", h("h1", title), h("p", `${worst.run}: ${reason}`)));
    fill(rows, table(["Run", "Health", "Step", ""], data.runs.map(row)));
  }

  return { element, render };
}
