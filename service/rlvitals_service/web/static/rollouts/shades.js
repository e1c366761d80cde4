// A token's colour and marks, and the legend that explains them.

import { h } from "../dom.js";

// The log-ratios at which the colour deepens. They are fixed, so that any two responses compare.
const LEVELS = [0.03, 0.1, 0.3, 1];

const isScored = ({ logp, rollout_logp: sampled }, index) =>
  Number.isFinite(logp[index]) && (!sampled || Number.isFinite(sampled[index]));

/** The trainer's log-prob minus the sampler's. Null where there is none to take. */
export function logRatio(response, index) {
  const { logp, rollout_logp: sampled, mask } = response;
  return sampled && mask[index] && isScored(response, index) ? logp[index] - sampled[index] : null;
}

/** How far apart the two sides are at a token. A non-finite log-prob is the worst. */
export function gap(response, index) {
  if (response.mask[index] && !isScored(response, index)) return Infinity;
  return Math.abs(logRatio(response, index) ?? 0);
}

export const isRejected = ({ mask, kept }, index) => !!(mask[index] && kept && !kept[index]);

function shadeOf(ratio) {
  const level = LEVELS.findLastIndex((least) => Math.abs(ratio) >= least) + 1;
  return level ? `${ratio < 0 ? "lower" : "higher"} level-${level}` : "";
}

/** The classes that colour and mark a token. */
export function classesOf(response, index) {
  if (!response.mask[index]) return "environment";
  const shade = isScored(response, index) ? shadeOf(logRatio(response, index) ?? 0) : "nonfinite";
  return isRejected(response, index) ? `${shade} rejected` : shade;
}

export function legend() {
  const swatch = (classes, text) => h("span", { class: `swatch ${classes}` }, text);
  const step = (ratio) => swatch(shadeOf(ratio), `${ratio < 0 ? "−" : "+"}${Math.abs(ratio)}`);
  const steps = [
    LEVELS.toReversed().map((least) => step(-least)),
    swatch("", "0"),
    LEVELS.map(step),
  ];
  const meaning = "The trainer's log-prob minus the sampler's. Each shade starts at its number.";
  return h(
    "div.legend",
    h("span", { title: meaning }, "Log-ratio"),
    h("span.ramp", h("small", "trainer lower"), h("span", steps), h("small", "trainer higher")),
    h(
      "span.marks",
      swatch("rejected", "rejected"),
      swatch("environment", "environment"),
      swatch("nonfinite", "non-finite"),
    ),
  );
}
