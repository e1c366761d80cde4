// The Config tab: what differs between the runs, what each relaunch changed, and one run's settings.

import { view } from "../address.js";
import { data, runShown } from "../data.js";
import { fill, h, stackingTable, table } from "../dom.js";
import { fetched } from "../fetched.js";
import { integer, plural } from "../format.js";
import { shortened } from "../names.js";
import { differenceSummary, readComparison, runKey, settingValue } from "./compare.js";
import { searchBox } from "./controls.js";

const CUT_KEY = "(cut)";

const fetchConfig = fetched("config");

function matches(...texts) {
  const text = texts.flat().join(" ").toLowerCase();
  const words = view().setting.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

const section = (key, title, ...content) =>
  h("section.card.config", { "data-key": key }, h("h2", title), content);

const row = (key, values) =>
  h(
    "tr",
    { "data-key": key },
    h("td", h("code", key)),
    values.map((text) => h("td", settingValue(text))),
  );

/** A table of differences, with the incidental ones folded away beneath it. */
function differenceTables(headings, differences, fold) {
  const found = differences.filter(({ key, values }) => matches(key, values));
  const [main, incidental] = [false, true].map((wanted) =>
    found.filter((each) => each.incidental === wanted).map(({ key, values }) => row(key, values)),
  );
  const tableOf = (rows) => stackingTable(["Setting", ...headings()], rows);
  const summary = h("summary", `Output folders and names: ${integer(incidental.length)}`);
  return [
    main.length > 0 && tableOf(main),
    incidental.length > 0 && h("details", fold, summary, tableOf(incidental)),
  ];
}

function relaunchTitle({ role, first_step: step }) {
  return [
    step == null ? "Relaunch " : `Relaunch from step ${integer(step)} `,
    role !== "trainer" && h("small", role),
  ];
}

function settingsSection(run, { settings, tags }) {
  const shown = settings.filter(([key, text]) => key !== CUT_KEY && matches(key, text));
  const isCut = settings.some(([key]) => key === CUT_KEY);
  const rows = shown.map(([key, text]) => row(key, [text]));
  const absent = settings.length
    ? "No setting matches the search."
    : ["It has sent no config. Give one as ", h("code", "Reporter(config=...)"), "."];
  return section(
    "settings",
    [`Config of ${run} `, shown.length > 0 && h("small", plural(shown.length, "setting"))],
    tags.length > 0 && h("p", "Tags: ", tags.map((tag) => [h("span.badge.tag", tag), " "])),
    isCut && h("p", "This config was too large, so some of its settings were left out."),
    shown.length ? table(["Setting", "Value"], rows) : h("p", absent),
  );
}

export function configView() {
  const [element, search] = [h("div"), searchBox("Search settings", "setting")];
  const opened = new Set();

  /** The attributes of a fold, which stays as the user left it. A search opens it. */
  const fold = (key) => ({
    "data-key": key,
    open: opened.has(key) || view().setting.trim() !== "",
    ontoggle: ({ target }) => view().setting || opened[target.open ? "add" : "delete"](key),
  });

  function differencesSection(found) {
    const short = shortened(found.configured);
    const heading = (name, index) => h("span", { title: name }, runKey(name), short[index]);
    const headings = () => found.configured.map(heading);
    const tables = differenceTables(headings, found.differences, fold("runs"));
    return section("differences", "What differs", h("p", differenceSummary(found)), tables);
  }

  function relaunchSection(relaunch, index) {
    const { changes } = relaunch;
    return section(
      `relaunch ${index}`,
      relaunchTitle(relaunch),
      changes.every((each) => each.incidental) && h("p", "It changed no setting."),
      differenceTables(() => ["Before", "After"], changes, fold(`relaunch ${index}`)),
    );
  }

  function render() {
    const { run, heard_at: heard } = runShown();
    const { reply, error } = fetchConfig({ run }, heard);
    const compared = data.runs.length > 1 && readComparison().reply;
    fill(
      element,
      compared && differencesSection(compared),
      error && h("p.nothing", error),
      reply && [reply.relaunches.map(relaunchSection).reverse(), settingsSection(run, reply)],
    );
  }

  const toolbar = { element: h("div.toolbar", search.element), render: search.render };
  return { element, toolbar, render, refresh() {} };
}
