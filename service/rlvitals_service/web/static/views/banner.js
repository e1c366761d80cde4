// One run's verdict, name and state, at the top of its page.

import { data } from "../data.js";
import { fill, h } from "../dom.js";
import { ago, integer } from "../format.js";
import { ranks, stateOf, verdict } from "../health.js";

export function banner() {
  const [words, facts] = [h("div.words"), h("dl")];
  const element = h("section", words, facts);

  function render() {
    const [run] = data.runs;
    const { tone, word, reason } = verdict(run);
    const fact = (name, value) => h("div", h("dt", name), h("dd", value));
    const [main, ...others] = run.roles;
    document.title = `${word} · ${run.run} · rlvitals`;
    element.className = `verdict ${tone}`;
    fill(words, h("strong", word), h("div", h("h1", run.run), h("p", reason)));
    fill(
      facts,
      fact("State", run.imported ? "imported" : stateOf(run)),
      fact("Step", integer(run.step)),
      !run.imported && fact("Ranks", ranks(main)),
      others.map((role) => fact(role.role, `step ${integer(role.step)}, ${stateOf(role)}`)),
      fact(run.imported ? "Imported" : "Heard", ago(run.heard_at)),
    );
  }

  return { element, render };
}
