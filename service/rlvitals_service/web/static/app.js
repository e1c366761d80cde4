const METRICS = ["rejection_fraction", "k3", "approxkl", "clipfrac"];
const byId = (id) => document.getElementById(id);
const charts = METRICS.map(() => byId("charts").appendChild(document.createElement("div")));

async function get(path, query) {
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`);
  if (!reply.ok) throw new Error((await reply.json()).error);
  return reply.json();
}

async function draw(run, metric, chart) {
  const { series } = await get("v1/series", { run, metric, points: 1000 });
  const points = series[0]?.points ?? [];
  const line = { x: points.map((p) => p.step), y: points.map((p) => p.mean) };
  const layout = { title: { text: metric }, height: 300, margin: { t: 40 }, uirevision: run };
  await Plotly.react(chart, [line], layout, { responsive: true, displaylogo: false });
}

async function refresh() {
  const picker = byId("run");
  const known = new Set([...picker.options].map((option) => option.value));
  for (const { run } of (await get("v1/runs")).runs) {
    if (!known.has(run)) picker.add(new Option(run, run));
  }
  const run = picker.value;
  if (!run) return "No runs yet.";
  await Promise.all(METRICS.map((metric, index) => draw(run, metric, charts[index])));
  const { alerts } = await get("v1/alerts", { run });
  const item = ({ state, message }) =>
    Object.assign(document.createElement("li"), { className: state, textContent: message });
  byId("alerts").replaceChildren(...alerts.map(item));
  return "";
}

for (;;) {
  byId("status").textContent = await refresh().catch((error) => error.message);
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
