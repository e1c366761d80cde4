// What to do when there is less to show than there could be.

import { link, view } from "../address.js";
import { h } from "../dom.js";
import { integer } from "../format.js";
import { ANY_REASON, EVERY_SLICE } from "./selection.js";

const code = (text) => h("code", text);

const EXAMPLE = `batch = rv.Rollouts(old_logp, rollout_logp, mask, entropy=entropy,
                    tokens=response_ids, rewards=rewards, groups=prompt_ids)
reporter.log(step, batch)`;

export const howToSend = () => [
  h("h2", "This run has sent no rollouts"),
  h("p", "They name the cause of a mismatch, and show each token. Log them beside the statistics:"),
  h("pre", EXAMPLE),
  h(
    "p",
    "Only a small sample is kept, and no text unless you turn it on. ",
    "The integrations for TRL, verl, slime and AReaL send them with no further code.",
  ),
];

/** Why the filters match nothing, with a link for each way out. */
export function howToWiden({ stored, scope }) {
  if (!stored.steps.length) return h("p", "This role has no rollouts. Choose another above.");
  const way = (changes, text) => [" ", h("a", { href: link({ ...changes, group: null }) }, text)];
  if (stored.total) {
    const slice = view().alert != null && EVERY_SLICE;
    return h(
      "p",
      "No rollouts of these steps match.",
      way({ slice, reason: ANY_REASON }, "Show them all."),
    );
  }
  const distance = (step) => Math.abs(step - (scope.to ?? scope.from));
  const step = stored.steps.reduce((best, each) => (distance(each) < distance(best) ? each : best));
  return h(
    "p",
    "No rollouts were kept of these steps.",
    way({ from: step, to: step }, `Show the nearest, step ${integer(step)}.`),
  );
}

/** What these responses lack, and how to send it. */
export function howToEnrich(responses) {
  const textless = responses.filter(({ pieces }) => !pieces);
  const hasIds = textless.every(({ token_ids: ids }) => ids);
  const decode = [code("decode=tokenizer"), " to the ", code("Reporter")];
  const optIn = [
    ["Text is off, so each cell is a token. To see the words, set ", code("RLVITALS_TEXT=1")],
    [
      " for the trainer, or pass ",
      code("text=True"),
      " to ",
      code("attach"),
      ". Your own loop also ",
    ],
    ["needs ", code("tokens="), " in ", code("Rollouts"), ", and ", decode, "."],
  ];
  return [
    textless.length > 0 &&
      h(
        "p",
        hasIds ? ["These came with token ids only. To see the words, pass ", decode, "."] : optIn,
      ),
    lacksSampler(responses) &&
      h("p", "These came without ", code("rollout_logp"), ", so there is no mismatch to colour or diagnose."),
  ];
}

export const lacksSampler = (responses) => responses.every((each) => !each.rollout_logp);
