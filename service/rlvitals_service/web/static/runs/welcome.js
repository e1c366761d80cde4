// What the front page shows before the first run.

import { h } from "../dom.js";

export function welcome() {
  const lines = `import rlvitals as rv

reporter = rv.Reporter("my-run", "${location.origin}${location.pathname.slice(0, -1)}")

# In the training loop, on every rank:
reporter.log(step, rv.policy_stats(logp, old_logp, mask, advantages=advantages))
reporter.log(step, rv.mismatch_stats(old_logp, rollout_logp, mask) + rv.rejection_stats(mask, kept))
reporter.end_step(step)`;
  return h(
    "section.card.welcome",
    h("h1", "No runs yet"),
    h("p", "Add these lines to your trainer. The run appears here with its first step."),
    h("pre", { tabindex: 0 }, lines),
    h("p", "To see one first, run ", h("code", "rlvitals demo"), "."),
  );
}
