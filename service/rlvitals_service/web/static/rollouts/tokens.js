// A response's tokens, coloured, with a tooltip for the one that is pointed at.
//
// A long response is cut into blocks. Each starts as one text node, which the browser can search,
// and gets an element for each token only when it is scrolled near.

import { fill, h } from "../dom.js";
import { integer, number, percent } from "../format.js";
import { classesOf, gap, isRejected, logRatio } from "./shades.js";
import { quoted, visible } from "./text.js";

const [SHORTEST_BLOCK, LONGEST_BLOCK] = [200, 600];
const OVERVIEW_CELLS = 150;
const DECIMALS = 5; // Log-probs arrive with six, so the sixth of a difference is noise.
const BLANK = "\u00a0\u00a0\u200b"; // A token without text: two spaces, where a line may end.

/** Each block's first token and its end. A block ends a line, so it prefers to end at a newline. */
function blockBounds(pieces) {
  const bounds = [];
  let start = 0;
  pieces.forEach((piece, index) => {
    const size = index + 1 - start;
    const endsLine = size >= SHORTEST_BLOCK && piece.endsWith("\n");
    const endsWord = size >= LONGEST_BLOCK && pieces[index + 1]?.startsWith(" ");
    if (endsLine || endsWord || size >= LONGEST_BLOCK + 50 || index === pieces.length - 1) {
      bounds.push([start, (start = index + 1)]);
    }
  });
  return bounds;
}

function widestGap(response, start, end) {
  let widest = start;
  for (let index = start; index < end; index++) {
    if (gap(response, index) > gap(response, widest)) widest = index;
  }
  return widest;
}

function describeToken(response, index) {
  const { logp, rollout_logp: sampled, entropy, mask, pieces, token_ids: ids, lag } = response;
  const row = (name, value, remark) =>
    h("tr", h("td", name), h("td", value), h("td.muted", remark));
  const side = (name, value) =>
    Number.isFinite(value)
      ? row(name, number(value, 4), value <= 0 && percent(Math.exp(value)))
      : row(name, "non-finite");
  const ratio = logRatio(response, index);
  const place = `token ${integer(index + 1)} of ${integer(mask.length)}${ids ? `, id ${ids[index]}` : ""}`;
  return [
    h("p", pieces && h("code", quoted(pieces[index])), " ", h("small", place)),
    mask[index]
      ? h(
          "table",
          side("Trainer log-prob", logp[index]),
          sampled && side("Sampler log-prob", sampled[index]),
          ratio != null &&
            row(
              "Log-ratio",
              number(Number(ratio.toFixed(DECIMALS))),
              `×${number(Math.exp(ratio))}`,
            ),
          entropy && row("Entropy", number(entropy[index])),
          lag && row("Version lag", number(lag[index])),
        )
      : h("p", "The environment's turn, outside the mask."),
    isRejected(response, index) && h("p", "Rejected, so left out of the loss."),
  ];
}

/** The whole response in one strip. Each cell shows its widest gap, and a click goes there. */
function overview(response, goTo) {
  const { length } = response.mask;
  const edge = (cell) => Math.floor((cell * length) / OVERVIEW_CELLS);
  const cells = Array.from({ length: OVERVIEW_CELLS }, (_, cell) => {
    const index = widestGap(response, edge(cell), edge(cell + 1));
    return h("span", { class: classesOf(response, index), onclick: () => goTo(index) });
  });
  const title = "The widest gap in each part of the response. Click to go there.";
  return h("div.overview", { title }, cells);
}

export function tokenBox(response) {
  const { length } = response.mask;
  const pieces = response.pieces?.map(visible) ?? Array(length).fill(BLANK);
  const bounds = blockBounds(pieces);
  const blocks = bounds.map(([start, end]) => h("div", pieces.slice(start, end).join("")));
  const label = "Tokens. Left and right arrows read each one, and W goes to the widest gap.";
  const box = h("div.tokens", { tabindex: 0, role: "group", "aria-label": label }, blocks);
  const tooltip = h("div.tooltip", { role: "status", hidden: true });
  const element = h("div.reader", length > LONGEST_BLOCK && overview(response, goTo), box, tooltip);
  box.classList.toggle("blank", !response.pieces);
  let chosen = null;

  function colour(block) {
    if (block.firstElementChild) return;
    const [start, end] = bounds[blocks.indexOf(block)];
    const spans = pieces.slice(start, end).map((piece, offset) => {
      const span = document.createElement("span");
      span.className = classesOf(response, start + offset);
      if (piece.startsWith("\n")) span.classList.add("newline");
      span.textContent = piece;
      return span;
    });
    block.replaceChildren(...spans);
  }

  function spanOf(index) {
    const place = bounds.findIndex(([, end]) => index < end);
    colour(blocks[place]);
    return blocks[place].children[index - bounds[place][0]];
  }

  function placeTooltip() {
    const token = chosen != null && spanOf(chosen).getClientRects()[0];
    const [frame, shown] = [element, box].map((each) => each.getBoundingClientRect());
    tooltip.hidden = !token || token.bottom < shown.top || token.top > shown.bottom;
    if (tooltip.hidden) return;
    const { offsetWidth: width, offsetHeight: height } = tooltip;
    const fitsBelow = token.bottom + height + 8 < innerHeight;
    const top = fitsBelow ? token.bottom + 6 : token.top - height - 6;
    const left = Math.max(0, Math.min(token.left - frame.left, frame.width - width));
    tooltip.style.translate = `${left}px ${top - frame.top}px`;
  }

  function choose(index) {
    if (chosen != null) spanOf(chosen).classList.remove("chosen");
    chosen = index;
    if (chosen != null) {
      spanOf(chosen).classList.add("chosen");
      fill(tooltip, describeToken(response, chosen));
    }
    placeTooltip();
  }

  function goTo(index, block = "center") {
    box.focus({ preventScroll: true });
    spanOf(index).scrollIntoView({ block });
    choose(index);
  }

  function chooseTarget({ target }) {
    const place = blocks.indexOf(target.parentNode);
    if (place >= 0) choose(bounds[place][0] + [...target.parentNode.children].indexOf(target));
  }

  box.addEventListener("mousemove", chooseTarget); // A tap sends one too.
  box.addEventListener("mouseleave", () => choose(null));
  box.addEventListener("blur", () => choose(null));
  box.addEventListener("scroll", () => chosen != null && placeTooltip());
  box.addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !length) return;
    if (direction) goTo(Math.min(Math.max((chosen ?? -1) + direction, 0), length - 1), "nearest");
    else if (event.key.toLowerCase() === "w") goTo(widestGap(response, 0, length));
    else if (event.key === "Escape") choose(null);
    else return;
    event.preventDefault();
  });

  const nearing = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && colour(entry.target)),
    { root: box, rootMargin: "100% 0px" },
  );
  blocks.forEach((block) => nearing.observe(block));
  return element;
}
