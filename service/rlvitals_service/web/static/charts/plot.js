// Loading Plotly and drawing with it.
//
// Plotly reads a subset of HTML in any text, so it is given only numbers and our own words:
// titles, legends and readouts are elements beside it.

import { pendingRequests } from "../api.js";
import { h } from "../dom.js";
import { painted } from "../tasks.js";
import { color } from "../theme.js";

export const MARGIN = { l: 62, r: 14, t: 8, b: 24 };

const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };
const drawn = new Map();
const SCRIPT = "static/plotly.min.js";
const preload = h("link", { rel: "preload", as: "script", href: SCRIPT });
let starting;

export function fetchPlotly() {
  if (!preload.isConnected) document.head.append(preload);
}

/** Starting Plotly can stop the page for a second, so the verdict and the values go first. */
async function startPlotly() {
  await pendingRequests();
  await painted();
  await new Promise((resolve) => {
    const onerror = () => resolve((starting = null));
    document.head.append(h("script", { src: SCRIPT, onload: resolve, onerror }));
  });
}

export function axis(options) {
  const lines = { gridcolor: color("grid"), zeroline: false, showline: false, ticks: "" };
  return { ...lines, fixedrange: true, exponentformat: "e", ticklabelstandoff: 4, ...options };
}

export function verticalLine(x, name, dash = "solid", opacity = 1) {
  const line = { color: color(name, opacity), width: 1.25, dash };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
}

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const { clientWidth: width, layout } = target;
    if (width && layout && width !== layout.width) Plotly.relayout(target, { width });
  }
});

/** Draw a figure, unless it is drawn already. */
export async function draw(element, traces, options) {
  await (starting ??= startPlotly());
  if (!window.Plotly) throw new Error("The chart library did not load.");
  if (!element.isConnected) return;
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: MARGIN,
    paper_bgcolor: color("card"),
    plot_bgcolor: color("card"),
    font: { family: "system-ui, sans-serif", size: 11, color: color("muted") },
    showlegend: false,
    hovermode: false,
    dragmode: false,
    ...options,
  };
  const [isNew, figure] = [!drawn.has(element), JSON.stringify([traces, layout])];
  if (drawn.get(element) === figure) return;
  drawn.set(element, figure);
  await Plotly.react(element, traces, layout, CONFIG);
  if (isNew && drawn.has(element)) resizing.observe(element);
}

export function closeCharts() {
  resizing.disconnect();
  for (const element of drawn.keys()) Plotly.purge(element);
  drawn.clear();
}
