// What another threshold would have rejected. Every answer comes from the sidecar, with its bounds.

import { change, view } from "../address.js";
import { get, series } from "../api.js";
import { card } from "../charts/card.js";
import { drawThresholds, placeOf, UNITS, withoutFlatStart } from "../charts/thresholds.js";
import { CRITERION_PREFIX } from "../data.js";
import { fill, h } from "../dom.js";
import { number, percent, steps } from "../format.js";
import { lineColor } from "../theme.js";
import { menu } from "./controls.js";
import { launchBadge, query, withSubject } from "./subject.js";

const DIGITS = 6; // A ratio's thresholds differ from 1 only in their later digits.
const NO_QUESTION = { threshold: null, rate: null, unit: null };

const precise = (value) => number(value, DIGITS);

/** The share of tokens that a criterion really rejected, if that was reported. */
async function measuredRate({ sourceOf, focus }, criterion) {
  const source = sourceOf(CRITERION_PREFIX + criterion);
  if (!source) return null;
  const [found] = await series({ ...query(source, focus), metric: source.metric, points: 1 });
  return found?.points[0].mean ?? null;
}

/** The address's criterion, or the one that the alert blames, or the one that rejected most. */
async function chooseCriterion(found, names) {
  const named = [view().criterion, found.alert?.window.criterion].find((n) => names.includes(n));
  if (named || names.length === 1) return named ?? names[0];
  const rates = await Promise.all(names.map(async (n) => (await measuredRate(found, n)) ?? 0));
  return names[rates.indexOf(Math.max(...rates))];
}

/** The thresholds that stand for the bounds in force. A lopsided band has one for each end. */
function thresholdsInForce({ bound, current, lower, upper }) {
  if (current != null) return [current];
  return bound === "band" ? [upper, lower && 1 / lower].filter((each) => each >= 1) : [];
}

function inForceInWords({ bound, current, lower, upper }, rate) {
  const rejected = rate == null ? "" : `, which rejected ${percent(rate)} of tokens`;
  if (!lower && upper == null) return `No one threshold was in force in these steps.`;
  if (bound !== "band") return `In force: ${precise(current)}${rejected}.`;
  const band = `In force: ${precise(lower ?? 0)} to ${upper == null ? "∞" : precise(upper)}`;
  return `${band}${rejected}.${current == null ? " Only a band of 1/t to t can be tried." : ""}`;
}

/** A value and, unless they read the same, the bounds that the true one lies between. */
function bounded({ estimate, low, high }, format, noun) {
  const isExact = format(low) === format(high);
  const bounds = !isExact && h("small", `(${format(low)} to ${format(high)})`);
  return [h("b", !isExact && "≈", format(estimate)), noun, bounds];
}

function answerOf({ bound, threshold, ...shares }) {
  if (!threshold) return "No threshold rejects so little: non-finite tokens alone are more.";
  const t = threshold.estimate;
  const band = bound === "band" && `keeps ${number(1 / t, 4)} to ${number(t, 4)}, and `;
  return [
    h("span.entry", bounded(threshold, precise), band, "rejects"),
    UNITS.map((unit, index) => {
      const key = h("i", { style: `background: var(--${lineColor(index)})` });
      return h("span.entry", key, bounded(shares[unit], percent, `of ${unit}`));
    }),
  ];
}

/** A box for a number. `accept` gets it, or null if the box is emptied. */
function numberBox(label, accept, refuse) {
  function onchange() {
    const text = input.value.trim().replace(/\s*%$/, label.endsWith("%") ? "" : "$&");
    if (text === "" || Number.isFinite(Number(text))) accept(text === "" ? null : Number(text));
    else refuse(`“${input.value}” is not a number.`);
  }
  const input = h("input", { type: "text", inputmode: "decimal", "aria-label": label, onchange });
  function show(value) {
    const text = value == null ? "" : `${Number(value.toPrecision(12))}`;
    // Only a change of the address may overwrite what the user is typing.
    if (input.dataset.shown !== text) input.value = text;
    input.dataset.shown = text;
  }
  return { element: input, show };
}

export function whatIfCard() {
  const [plot, answer] = [h("div.plot"), h("output.readout")];
  const [inForce, problem] = [h("p.in-force"), h("p.refusal", { role: "alert" })];
  let [reply, stops] = [null, []];

  const ask = (question) => {
    refuse(null);
    change({ ...NO_QUESTION, criterion: reply.criterion, ...question });
  };
  const refuse = (text) => fill(problem, text);
  const askThreshold = (threshold) =>
    threshold == null || threshold > 0 ? ask({ threshold }) : refuse("A threshold is above 0.");
  const askRate = (rate) =>
    rate == null || (rate >= 0 && rate <= 1)
      ? ask({ rate, unit: unitMenu.element.value })
      : refuse("A rate is from 0% to 100%.");

  const picker = menu("Criterion", (criterion) => ask({ criterion }));
  const thresholdBox = numberBox("Threshold to try", askThreshold, refuse);
  const rateBox = numberBox("Rate to reject, in %", (share) => askRate(share && share / 100), refuse);
  const unitMenu = menu("What the rate is of", (unit) => change({ unit }));
  const slider = h("input", { type: "range", min: 0, "aria-label": "Threshold slider" });

  function show(shown) {
    fill(answer, h("span.entries", answerOf(shown)));
    const chosen = shown.threshold?.estimate;
    slider.setAttribute("aria-valuetext", precise(chosen));
    return drawThresholds(plot, reply, chosen, thresholdsInForce(reply));
  }

  // The curve's points are at the edges of bins, where no count has to be split.
  slider.addEventListener("input", () => {
    const exactly = ([name, value]) => [name, { estimate: value, low: value, high: value }];
    const point = stops[slider.value];
    if (point) show({ ...reply, ...Object.fromEntries(Object.entries(point).map(exactly)) });
  });
  slider.addEventListener("change", () => ask({ threshold: stops[slider.value]?.threshold }));

  /** The answer to the address's question, or else for the threshold in force. */
  async function answerTo(scope, { threshold, rate, unit }) {
    let refusal = null;
    if (threshold != null || rate != null) {
      try {
        const question = threshold == null ? { rate, of: unit } : { threshold };
        return [await get("whatif", { ...scope, ...question }), null];
      } catch (error) {
        if (error.status !== 422) throw error;
        refusal = error.message;
      }
    }
    const usual = await get("whatif", scope);
    const start = thresholdsInForce(usual)[0] ?? usual.curve.at(-1)?.threshold;
    if (usual.threshold || start == null) return [usual, refusal];
    return [await get("whatif", { ...scope, threshold: start }), refusal];
  }

  async function load(found, { note }) {
    const [source, asked, address] = [found.sourceOf("rejection_fraction"), view(), location.search];
    const range = query(source, found.focus);
    const names = (await get("detail", range)).histograms.map((each) => each.criterion);
    note(launchBadge(source), steps(found.focus.from, found.focus.to));
    if (!names.length) return "These steps have no histograms. Log the .stats of rlvitals.correct.";
    const criterion = await chooseCriterion(found, names);
    const [[latest, refusal], rate] = await Promise.all([
      answerTo({ ...range, criterion }, asked),
      measuredRate(found, criterion),
    ]);
    // A change of the address has started another load, and so will the end of a drag.
    if (address !== location.search || slider.matches(":active")) return null;

    const options = (values) => values.map((value) => [value, value]);
    picker.show(options(names), criterion);
    unitMenu.show(options(UNITS), asked.unit);
    thresholdBox.show(asked.threshold);
    rateBox.show(asked.threshold == null && asked.rate != null ? 100 * asked.rate : null);
    fill(inForce, inForceInWords(latest, rate));
    if (refusal) refuse(refusal);
    reply = latest;
    plot.hidden = slider.hidden = !reply.curve.length;
    if (plot.hidden) return fill(answer, "Every threshold would have rejected all of it.");

    stops = withoutFlatStart(reply.curve);
    const place = (threshold) => placeOf(threshold, reply.bound);
    const chosen = place(reply.threshold?.estimate ?? stops.at(-1).threshold);
    const distances = stops.map(({ threshold }) => Math.abs(place(threshold) - chosen));
    slider.max = stops.length - 1;
    slider.value = distances.indexOf(Math.min(...distances));
    await show(reply);
  }

  const question = h(
    "div.question",
    picker.element,
    h("label", "Threshold", thresholdBox.element),
    h("span", h("label", "or reject", rateBox.element, "% of"), unitMenu.element),
  );
  const body = h("div.pane.whatif", answer, plot, h("div.slider", slider), question, problem, inForce);
  const meaning = "What one criterion alone would have rejected at another threshold.";
  return card({ title: "What if", meaning }, body, withSubject(load));
}
