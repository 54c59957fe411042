// The requests that wait for a decision.

import { firstOf } from "./api.js";
import {
  button,
  count,
  empty,
  fill,
  h,
  heading,
  labelled,
  notice,
  region,
  runLink,
  select,
} from "./dom.js";
import { filters, textFilter } from "./filters.js";
import { keepFresh } from "./fresh.js";
import { RequestCard } from "./request.js";

const [EVERY_MS, PAGE] = [4_000, 20];
const ORDERS = { newest: "Newest first", deadline: "Soonest deadline first" };
const nameOf = (request) => JSON.stringify([request.run, request.id]);

function isNear(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > -innerHeight && top < 2 * innerHeight;
}

const troubles = (unreadable, complete) => [
  !complete && notice("waiting", "More runs wait than a search covers, so some are missing here."),
  Object.entries(unreadable).map(([id, reason]) =>
    notice("failed", runLink(id), ` cannot be read. ${reason}`),
  ),
];

const nothing = (filtered) =>
  filtered
    ? empty("No request matches", "Others may wait. Clear the filters to see them.")
    : empty("Nothing waits for a decision", "New requests appear here by themselves.");

export async function inboxPage(parameters, signal) {
  const chosen = parameters.get("strategy") ?? "";
  const strategy = select("strategy", { "": "Any", [chosen]: chosen || "Any" }, chosen);
  const mine = { type: "checkbox", name: "mine", value: "true", checked: parameters.has("mine") };
  const search = filters(
    "inbox",
    [
      labelled("Search", textFilter(parameters, "q", { type: "search", maxlength: 200 })),
      labelled("Strategy", strategy),
      labelled("Order", select("order", ORDERS, parameters.get("order"))),
      h("label.check", h("input", mine), "For me"),
    ],
    () => ((wanted = PAGE), fresh.again()),
  );
  const [list, cards] = [h(".stack.inbox"), new Map()];
  const summary = region("p.muted", (text) => text, { role: "status" });
  const news = region(
    ".news",
    (n) => n > 0 && button(".primary", `Show ${count(n, "new request")}`, showNew),
    { role: "status" },
  );
  const more = region(".more", (has) => has && button("", "Show more requests", showMore));
  const none = region("", (isEmpty, filtered) => isEmpty && nothing(filtered));
  const trouble = region("", troubles);
  let [wanted, shownFor, latest] = [PAGE, null, []];

  const showMore = () => ((wanted += PAGE), fresh.again());
  const cardOf = (request) => cards.get(nameOf(request));
  const made = (request) => cards.set(nameOf(request), new RequestCard(request)) && cardOf(request);

  /** Puts the cards in order, without those that the latest read did not find. */
  function showNew() {
    const shown = latest.map((request) => cardOf(request) ?? made(request));
    cards.clear();
    for (const card of shown) cards.set(nameOf(card.request), card);
    fill(
      list,
      shown.map(({ element }) => element),
    );
    news.update(0);
  }

  // A card never slides in above another, or a click could land on another request's button.
  function addBelow() {
    const lastShown = latest.findLastIndex(cardOf);
    const allAreNewer = lastShown < 0 && [...cards.values()].some((card) => card.open);
    const below = allAreNewer ? [] : latest.slice(lastShown + 1);
    list.append(...below.map((request) => made(request).element));
    news.update(latest.filter((request) => !cardOf(request)).length);
  }

  async function read() {
    const [asked, readAt] = [search.values(), performance.now()];
    const page = await firstOf(wanted, "approvals/search", asked, signal);
    const [name, filtered] = [
      JSON.stringify(asked),
      Boolean(asked.q || asked.strategy || asked.mine),
    ];
    if (name !== JSON.stringify(search.values())) return;
    latest = page.items;
    name === shownFor ? addBelow() : showNew();
    shownFor = name;
    for (const each of page.strategies)
      if (![...strategy.options].some(({ value }) => value === each))
        strategy.append(h("option", { value: each }, each));
    const whole = page.complete && !page.next && Object.keys(page.unreadable).length === 0;
    const verb = filtered ? ["matches", "match"] : ["waits", "wait"];
    summary.update(`${count(page.total, "request")} ${verb[Number(page.total !== 1)]}.`);
    none.update(whole && cards.size === 0, filtered);
    trouble.update(page.unreadable, page.complete);
    more.update(Boolean(page.next));
    const found = new Map(latest.map((request) => [nameOf(request), request]));
    // A card that the search did not bring costs a request, so it waits until it is in view.
    const due = [...cards].filter(([key, card]) => found.has(key) || isNear(card.element));
    await Promise.all(due.map(([key, card]) => card.update(found.get(key) ?? null, readAt)));
  }

  const onStale = (stale) => (none.element.hidden = summary.element.hidden = stale);
  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal, onStale });
  await fresh.first;
  return h(
    ".narrow",
    heading("Inbox", summary.element, news.element),
    search.element,
    fresh.element,
    trouble.element,
    none.element,
    list,
    more.element,
  );
}
