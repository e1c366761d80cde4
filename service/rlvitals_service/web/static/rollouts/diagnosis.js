// The diagnosis: each finding in words, beside the plot that proves it.

import { axis, draw, MARGIN } from "../charts/plot.js";
import { arrange, fill, h } from "../dom.js";
import { plural, spaced, steps } from "../format.js";
import { color, lineColor } from "../theme.js";
import { sliceName } from "./selection.js";
import { visible } from "./text.js";

const VERDICTS = {
  none: ["good", "No mismatch beyond rounding"],
  unknown: ["idle", "Cause unknown"],
};

/** Settings come between backticks. */
const withCode = (text) =>
  visible(text)
    .split("`")
    .map((part, index) => (index % 2 ? h("code", part) : part));

// Plotly reads HTML in a bar's name, which may be a slice's label.
const escaped = (x) =>
  typeof x === "string" ? visible(x).replaceAll("&", "&amp;").replaceAll("<", "&lt;") : x;

function trace({ x, y, kind }, index) {
  const [name, points] = [lineColor(index), { x: x.map(escaped), y, cliponaxis: false }];
  if (kind === "bar") return { ...points, type: "bar", marker: { color: color(name) } };
  if (kind === "line")
    return { ...points, mode: "lines", line: { color: color(name), width: 1.8 } };
  const marker =
    x.length > 60 ? { size: 4, color: color(name, 0.5) } : { size: 7, color: color(name) };
  return { ...points, mode: "markers", marker };
}

function figure() {
  const [caption, area, xTitle] = [h("figcaption"), h("div.plot"), h("small")];
  async function show(plot) {
    const series = plot.series.map((each) => ({ ...each, kind: each.kind ?? plot.kind }));
    const keys = series.map(({ name }, index) =>
      h("span.entry", h("i", { style: `background: var(--${lineColor(index)})` }), visible(name)),
    );
    fill(caption, h("small", plot.y_title), series.length > 1 && h("span.entries", keys));
    fill(xTitle, plot.x_title);
    const zero = { zeroline: true, zerolinecolor: color("muted", 0.5) };
    await draw(area, series.map(trace), {
      margin: { ...MARGIN, l: 44 },
      xaxis: axis({ showgrid: false, automargin: true }),
      yaxis: axis({ nticks: 6, automargin: true, ...zero }),
    });
  }
  return { element: h("figure", caption, area, xTitle), show };
}

function findingCard() {
  const [words, proof] = [h("div"), figure()];
  const element = h("section", words, proof.element);
  function show({ cause, evidence, fix, plot }, heading) {
    const [tone, title] = VERDICTS[cause] ?? ["warning", spaced(cause)];
    element.className = `card finding ${tone}`;
    fill(
      words,
      h("header", h("h3", heading), h("h2", title)),
      h("p", withCode(evidence)),
      fix && h("p", h("b", "What to do. "), withCode(fix)),
    );
    proof.element.hidden = !plot;
    return plot && proof.show(plot);
  }
  return { element, show };
}

export function diagnosisCards() {
  const [element, cards] = [h("div.findings"), []];

  /** Show a reply of /v1/diagnosis. The words appear at once, and it resolves with the plots. */
  function show({ findings, responses, first_step: first, last_step: last }, slices) {
    while (cards.length < findings.length) cards.push(findingCard());
    arrange(
      element,
      findings.map((_, index) => cards[index].element),
    );
    const sample = plural(responses, "random response");
    const source = [sample, steps(first, last), ...slices.map(sliceName)];
    const heading = (index) =>
      index ? "Also found" : visible(["Diagnosis", ...source].join(" · "));
    return Promise.all(
      findings.map((finding, index) => cards[index].show(finding, heading(index))),
    );
  }

  return { element, show };
}
