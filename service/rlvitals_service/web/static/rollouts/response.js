// One response: what is known of it, its prompt and its tokens.

import { link } from "../address.js";
import { h } from "../dom.js";
import { integer, number, plural, spaced } from "../format.js";
import { groupKey } from "./selection.js";
import { isRejected } from "./shades.js";
import { visible } from "./text.js";
import { tokenBox } from "./tokens.js";

const PROMPT_PREVIEW = 200;

function promptOf({ prompt }) {
  if (!prompt) return null;
  const preview = h("span", `: ${visible(prompt.slice(0, PROMPT_PREVIEW))}`);
  return h("details.prompt", h("summary", "Prompt", preview), h("p", visible(prompt)));
}

export function responseCard(response) {
  const { step, rank, id, labels, reasons, reward, rewards, k3 } = response;
  const { tokens, mask, omitted_tokens: omitted } = response;
  const figure = (name, value) => h("span", h("small", visible(name), " "), h("b", value));
  const rejected = mask.filter((_, index) => isRejected(response, index)).length;
  const parts = Object.entries(rewards).filter(([name]) => name !== "reward");
  const figures = [
    k3 != null && figure("k3", number(k3)),
    reward != null && figure("reward", number(reward)),
    parts.map(([name, value]) => figure(name, number(value))),
  ];
  const origin = [
    plural(tokens, "token"),
    mask.length > tokens && `${integer(mask.length - tokens)} more from the environment`,
    rejected > 0 && `${integer(rejected)} rejected`,
    `step ${integer(step)}`,
    `rank ${rank}`,
    ...Object.entries(labels)
      .filter(([label]) => label !== "rank")
      .map((pair) => pair.join(" ")),
    id != null && `id ${id}`,
  ];
  const badges = reasons.map((reason) =>
    h("span.badge", { title: "Why it was kept" }, spaced(reason)),
  );
  const group = response.group != null && h("a", "Compare its group");
  const element = h(
    "section.card.response",
    h("div.facts", figures, response.loops && h("span.badge.suspect", "loops"), group),
    h("div.facts", h("small", badges, visible(origin.filter(Boolean).join(" · ")))),
    promptOf(response),
    tokenBox(response),
    omitted > 0 &&
      h("small", `It was too long to send whole: ${plural(omitted, "more token")} followed.`),
  );

  /** The link keeps the other parameters of the address, so it is written again when they change. */
  function render(isInGroup) {
    if (!group) return;
    group.href = link({ group: groupKey(response) });
    group.hidden = isInGroup;
  }

  return { element, render };
}
