// The Rollouts view: the diagnosis, and then the responses behind it.

import { change, link, view } from "../address.js";
import { get } from "../api.js";
import { arrange, fill, getOrCreate, h } from "../dom.js";
import { integer, plural } from "../format.js";
import { coalesced } from "../tasks.js";
import { diagnosisCards } from "./diagnosis.js";
import { chosenOrder, filters } from "./filters.js";
import { howToEnrich, howToSend, howToWiden, lacksSampler } from "./help.js";
import { responseCard } from "./response.js";
import { groupQuery, reasonQuery, selection } from "./selection.js";
import { legend } from "./shades.js";

const PAGE = 16;

function responseList(onMore) {
  const [title, help, grid] = [h("div"), h("div.card.help"), h("div.responses")];
  const shades = legend();
  const head = h("div.listing", { hidden: true }, title, shades);
  const more = h("button.more", { hidden: true, onclick: onMore }, "Show more");
  // A sender need not number its responses, so only the whole content identifies one.
  const keys = new WeakMap();
  let cards = new Map();

  /** A response that is shown already keeps its card, with its scrolling and selection. */
  function show(responses, total, isGroup) {
    const previous = cards;
    cards = new Map();
    for (const response of responses) {
      let key = getOrCreate(keys, response, () => JSON.stringify(response));
      while (cards.has(key)) key += "+"; // Two can be equal in every field.
      cards.set(
        key,
        getOrCreate(previous, key, () => responseCard(response)),
      );
      cards.get(key).render(isGroup);
    }
    const count = `${responses.length < total ? `${integer(responses.length)} of ` : ""}${plural(total, "response")}`;
    const leave = isGroup && h("a", { href: link({ group: null }) }, "Back to all");
    const isPartial = isGroup && !responses.some(({ reasons }) => reasons.includes("group"));
    const href = link({ group: null, reason: "group" });
    const whole = isPartial && [" · ", h("a", { href }, "Show the groups that were kept whole")];
    fill(title, h("h2", count, isGroup && " kept of one prompt's group"), leave, whole);
    head.hidden = !responses.length;
    shades.hidden = lacksSampler(responses);
    more.hidden = responses.length >= total;
    const hasSwitched = previous.size > 0 && isGroup !== grid.classList.contains("side-by-side");
    grid.classList.toggle("side-by-side", isGroup);
    arrange(
      grid,
      [...cards.values()].map((card) => card.element),
    );
    if (hasSwitched) head.scrollIntoView();
  }

  return { element: h("div", head, help, grid, more), show, explain: (text) => fill(help, text) };
}

export function rolloutsView() {
  const [toolbar, diagnosis, problem] = [filters(), diagnosisCards(), h("p.nothing")];
  const list = responseList(() => {
    listed.pagesWanted += 1;
    refresh();
  });
  const content = h("div", diagnosis.element, list.element);
  const element = h("div", problem, content);
  // Replies can be large, so they are kept until the query or the number of stored rollouts changes.
  let [diagnosed, listed] = [{}, {}];

  function say(message) {
    fill(problem, message);
    problem.hidden = !message;
  }

  /** If it fails, the responses are still worth showing. */
  async function loadDiagnosis({ scope, stored }) {
    const key = JSON.stringify([scope, stored.total]);
    try {
      if (key !== diagnosed.key) diagnosed = { key, reply: await get("diagnosis", scope) };
      return diagnosed.reply;
    } catch (error) {
      return { findings: [], failure: `The diagnosis did not load. ${error.message}` };
    }
  }

  async function loadList({ scope, stored, reason }, group) {
    const query = { ...scope, ...(group ?? { ...reasonQuery(reason), order: chosenOrder() }) };
    const key = JSON.stringify(query);
    if (key !== listed.key) listed = { key, pagesWanted: 1 };
    if (stored.total !== listed.stored) listed = { ...listed, stored: stored.total, pages: [] };
    const { pages } = listed;
    while (pages.length < listed.pagesWanted && pages.at(-1)?.next !== null) {
      pages.push(await get("rollouts", { ...query, limit: PAGE, offset: pages.at(-1)?.next }));
    }
    return { responses: pages.flatMap((page) => page.rollouts), total: pages.at(-1).total };
  }

  async function load() {
    const [address, group] = [location.search, groupQuery(view().group)];
    // A change of the address asks for another load, so this one can be dropped.
    const isOutdated = () => address !== location.search || !element.isConnected;
    const found = await selection();
    if (isOutdated()) return;
    if (typeof found === "string") throw new Error(found);
    const { scope, stored } = found;
    if (scope.from == null && scope.to == null && stored.steps.length) {
      // Stay on this step, so that new ones don't replace what is being read.
      change({ from: stored.steps.at(-1), to: stored.steps.at(-1) });
      return;
    }
    toolbar.show(found);
    const [reply, { responses, total }] = await Promise.all([
      loadDiagnosis(found),
      loadList(found, group),
    ]);
    if (isOutdated()) return;
    say(reply.failure);
    content.hidden = false;
    diagnosis.show(reply, scope.slice).catch((error) => say(error.message));
    // With no gap to read, "Cause unknown" would seem to be said of the run's trouble.
    const isUnknown = reply.findings.every(({ cause }) => cause === "unknown");
    diagnosis.element.hidden = isUnknown && responses.length > 0 && lacksSampler(responses);
    list.show(responses, total, !!group);
    if (responses.length) list.explain(howToEnrich(responses));
    else list.explain(stored.roles.length ? howToWiden(found) : howToSend());
    shownAddress = address;
  }

  let shownAddress;
  const refresh = coalesced(() =>
    load().catch((error) => {
      say(error.message);
      content.hidden = shownAddress !== location.search; // It would belong to other filters.
    }),
  );

  say("Loading…");
  return { element, toolbar, render() {}, refresh };
}
