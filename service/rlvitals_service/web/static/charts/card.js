// A titled box that loads its content when it is near the screen.

import { fill, h } from "../dom.js";
import { whenVisible } from "../tasks.js";

/** `load(card)` fills it. It returns a message in place of content if there is nothing to show. */
export function card({ title, meaning, tag }, body, load) {
  const note = h("span.note");
  const message = h("p.message", { hidden: true });
  const stale = h("span.pill.warning", { hidden: true }, "Stale");
  const heading = h("header", h("h3", title), tag && h("code", tag), note, stale);
  const about = meaning && h("p.meaning", { title: meaning }, meaning);
  const element = h("article.card", heading, about, h("div.body", body, message));

  let hasContent = false;

  async function show() {
    let text, outage;
    try {
      text = await load({ note: (...notes) => fill(note, notes) });
      element.classList.toggle("empty", !!text);
      hasContent = !text;
    } catch (error) {
      // An outage leaves the last good content in view. A refusal is about what was asked for.
      const isOutage = error.status == null || error.status >= 500;
      if (hasContent && isOutage) outage = error.message;
      else [text, hasContent] = [error.message, false];
    }
    element.classList.toggle("stale", !!outage);
    Object.assign(stale, { hidden: !outage, title: `This was not updated. ${outage}` });
    fill(message, text);
    message.hidden = !text;
  }

  return { element, refresh: whenVisible(element, show) };
}

export const badge = (text, explanation) => h("span.badge", { title: explanation }, text);
export const warningBadge = (text, explanation) =>
  h("span.badge.warning", { title: explanation }, text);
