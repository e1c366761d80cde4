// What another threshold would have rejected.

import { change, view } from "../address.js";
import { get } from "../api.js";
import { card } from "../charts/card.js";
import { axis, draw, verticalLine } from "../charts/plot.js";
import { fill, h } from "../dom.js";
import { number, percent, steps } from "../format.js";
import { color, lineColor } from "../theme.js";
import { menu } from "./controls.js";
import { query, withSubject } from "./subject.js";

const UNITS = ["tokens", "sequences"];
const DIGITS = 6; // A ratio's thresholds differ from 1 only in their later digits.

function closest(curve, threshold) {
  const distances = curve.map((point) => Math.abs(Math.log(point.threshold / threshold)));
  return distances.indexOf(Math.min(...distances));
}

/**
 * The slider's stops: the curve's points, and the threshold in force. That one is rarely the edge
 * of a histogram's bin, so its shares may be estimates.
 */
function stops({ curve, current, tokens, sequences }) {
  if (current == null || !curve.length) return curve;
  const inForce = { threshold: current, tokens: tokens.estimate, sequences: sequences.estimate };
  const direction = Math.sign(curve.at(-1).threshold - curve[0].threshold);
  const others = curve.filter((point) => point.threshold !== current);
  const isEstimate = tokens.low !== tokens.high || sequences.low !== sequences.high;
  return [...others, { ...inForce, isEstimate }].sort(
    (a, b) => direction * (a.threshold - b.threshold),
  );
}

export function whatIfCard() {
  const picker = menu("Criterion", (criterion) => change({ criterion, threshold: null }));
  const slider = h("input", { type: "range", min: 0, "aria-label": "Threshold" });
  const [plot, answer] = [h("div.plot"), h("output.readout")];
  let [curve, current] = [[], null];

  function show() {
    const point = curve[slider.value];
    const threshold = number(point.threshold, DIGITS);
    const shares = UNITS.map((unit, index) => {
      const key = h("i", { style: `background: var(--${lineColor(index)})` });
      return h(
        "span.entry",
        key,
        h("b", point.isEstimate && "≈", percent(point[unit])),
        `of ${unit}`,
      );
    });
    const place = h(
      "span.entry",
      h("b", threshold),
      point.threshold === current && "(in force)",
      " rejects",
    );
    fill(answer, h("span.entries", place, shares));
    slider.setAttribute("aria-valuetext", threshold);
    const x = curve.map((each) => each.threshold);
    const traces = UNITS.map((unit, index) => {
      const line = { color: color(lineColor(index)), width: 1.6 };
      return { x, y: curve.map((each) => each[unit]), mode: "lines", line };
    });
    const shapes = [verticalLine(point.threshold, "text")];
    if (current != null && current !== point.threshold)
      shapes.push(verticalLine(current, "muted", "dash"));
    const xaxis = axis({ type: "log", showgrid: false, nticks: 6, tickformat: ".4~g" });
    const isCrowded = plot.clientWidth < 500 && Math.max(...x) / Math.min(...x) > 30;
    if (isCrowded) xaxis.dtick = 1; // Only the powers of ten.
    const yaxis = axis({ tickformat: ".0%", range: [-0.03, 1.05], dtick: 0.5 });
    return draw(plot, traces, { xaxis, yaxis, shapes });
  }

  slider.addEventListener("input", () => curve.length && show());
  slider.addEventListener("change", () => change({ threshold: curve[slider.value]?.threshold }));

  async function load({ sourceOf, focus }, { note }) {
    const range = query(sourceOf("rejection_fraction"), focus);
    const names = (await get("detail", range)).histograms.map((each) => each.criterion);
    note(steps(focus.from, focus.to));
    if (!names.length) return "These steps have no histograms. Log the .stats of rlvitals.correct.";
    const criterion = names.includes(view().criterion) ? view().criterion : names[0];
    picker.show(
      names.map((name) => [name, name]),
      criterion,
    );
    const reply = await get("whatif", { ...range, criterion });
    if (!reply.curve.length) return "Every threshold would have rejected all of it.";
    if (slider.matches(":active")) return null;
    [curve, current] = [stops(reply), reply.current];
    slider.max = curve.length - 1;
    slider.value = closest(curve, view().threshold ?? current ?? curve.at(-1).threshold);
    await show();
  }

  const meaning = "What one criterion alone would have rejected at another threshold.";
  const body = h("div.pane.whatif", answer, plot, h("div.slider", picker.element, slider));
  return card({ title: "What if", meaning }, body, withSubject(load));
}
