// A titled box that loads its content when it is near the screen.

import { fill, h } from "../dom.js";
import { whenVisible } from "../tasks.js";

/** `load(card)` fills it. It returns a message in place of content if there is nothing to show. */
export function card({ title, meaning, tag }, body, load) {
  const note = h("span.note");
  const message = h("p.message", { hidden: true });
  const heading = h("header", h("h3", title), tag && h("code", tag), note);
  const about = meaning && h("p.meaning", { title: meaning }, meaning);
  const element = h("article.card", heading, about, h("div.body", body, message));

  async function show() {
    let text;
    try {
      text = await load({ note: (...notes) => fill(note, notes) });
      element.classList.toggle("empty", !!text);
    } catch (error) {
      text = error.message;
    }
    fill(message, text);
    message.hidden = !text;
  }

  return { element, refresh: whenVisible(element, show) };
}

export const badge = (text, explanation) => h("span.badge", { title: explanation }, text);
