// One run of the list.

import { change, freshLink } from "../address.js";
import { series } from "../api.js";
import { sparkline } from "../charts/sparkline.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { ago, formatOf, integer, plural } from "../format.js";
import { pill, ranks, stateOf, verdict } from "../health.js";
import { whenVisible } from "../tasks.js";
import { configKey, headingOf, listState, refilter, toggled } from "./state.js";

const SPARK_POINTS = 48;

/** The value comes with the list. Its sparkline is fetched once in view, and when it changes. */
function metricCell(column) {
  const [value, line] = [h("div"), h("div.line")];
  const element = h("div.trend", { "data-label": headingOf(column) }, value, line);
  let source, drawn;

  const redraw = whenVisible(element, async () => {
    try {
      const [found] = source ? await series({ ...source, points: SPARK_POINTS }) : [];
      fill(line, found && sparkline(found.points));
    } catch (error) {
      drawn = null; // The next render tries again.
      fill(line, h("small", { title: error.message }, "no chart"));
    }
  });

  function render(run) {
    const latest = run.latest[column];
    source = latest && { run: run.run, role: latest.role, metric: latest.metric };
    element.classList.toggle("old", Boolean(latest?.old));
    if (latest) {
      const step = `step ${integer(latest.step)}`;
      const isBehind = latest.step < run.step - 1; // The run's own step may still be open.
      const text = latest.mean == null ? "no value" : formatOf(latest.metric)(latest.mean);
      const note = latest.old ? `old: ${step}` : isBehind && step;
      fill(value, h("b", { title: `${latest.mean ?? text} at ${step}` }, text), " ", h("small", note));
    } else fill(value, h("span.muted", "–"));
    const wanted = JSON.stringify(latest);
    if (wanted !== drawn) {
      drawn = wanted;
      redraw();
    }
  }

  return { element, render };
}

/** With all of its digits, but a learning rate reads as 1e-6. */
function settingText(value) {
  const isSmall = typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3;
  return isSmall ? value.toExponential() : String(value);
}

function configCell(column) {
  const key = configKey(column);
  const element = h("div.setting", { "data-label": key });
  function render({ config }) {
    const text = Object.hasOwn(config, key) ? settingText(config[key]) : null;
    fill(element, text == null ? h("span.muted", "–") : h("span", { title: text }, text));
  }
  return { element, render };
}

function tagButton(tag) {
  const onclick = () => refilter({ tag: toggled(listState().tags, tag) });
  return h("button.badge.tag", { "data-key": tag, title: "Filter by this tag", onclick }, tag);
}

/** Why the run is not simply healthy or finished. */
function explanation({ run, error, alert, health, health_reason }) {
  const isQuoted = error == null || alert?.message.includes(error);
  const raised = !isQuoted && h("div", `It raised ${error}`);
  if (!alert) return raised || (!["healthy", "finished"].includes(health) && health_reason);
  const href = freshLink({ run, alert: alert.id, incident: true });
  const more = alert.others > 0 && h("small", ` and ${plural(alert.others, "more alert")}`);
  return [raised, h("a", { href, "data-key": alert.id }, alert.message), more];
}

export function runRow(name) {
  const onchange = () => change({ pick: toggled(listState().picked, name) });
  const box = h("input", { type: "checkbox", "aria-label": `Compare ${name}`, onchange });
  const [health, about, why] = [h("div.health"), h("div.about"), h("div.why")];
  const step = h("div.fact", { "data-label": "Step" });
  const [tick, element, cells] = [h("label.tick", box), h("li.run"), new Map()];

  function render(run, columns) {
    const { tone, word, reason } = verdict(run);
    box.checked = listState().picked.includes(name);
    health.title = reason;
    fill(health, pill(tone, word));
    const [role] = run.roles;
    const facts = run.imported
      ? [`imported ${ago(run.heard_at)}`]
      : [stateOf(run), role.world_size > 1 && `${ranks(role)} ranks`, `heard ${ago(run.heard_at)}`];
    if (run.acknowledged) facts.push("acknowledged");
    fill(
      about,
      h("a.name", { href: freshLink({ run: name }) }, name),
      h("div.facts", h("small", facts.filter(Boolean).join(" · ")), run.tags.map(tagButton)),
    );
    fill(step, integer(run.step));
    fill(why, explanation(run));
    const shown = columns.map((column) =>
      getOrCreate(cells, column, () => (configKey(column) == null ? metricCell : configCell)(column)),
    );
    shown.forEach((cell) => cell.render(run));
    arrange(element, [tick, health, about, step, ...shown.map((cell) => cell.element), why]);
  }

  return { element, render };
}
