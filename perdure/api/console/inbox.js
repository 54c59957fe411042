// The requests that wait for a decision.

import { get, poll, runPath } from "./api.js";
import { button, count, empty, fill, h, notice, runLink } from "./dom.js";
import { RequestCard } from "./request.js";

const POLL_MS = 4_000;
const nameOf = (request) => `${request.run} ${request.id}`;

export async function inboxPage(parameters, signal) {
  const strategy = parameters.get("strategy");
  const load = (cursor) => get("approvals", { strategy, cursor }, signal);
  const cards = new Map();
  const [list, summary, news, more] = [
    h(".stack"),
    h("p.muted"),
    h(".news", { role: "status" }),
    h(".more"),
  ];
  const nothing = empty("Nothing waits for a decision", "New requests appear here by themselves.");
  const troubles = h("");
  let watched = [];

  function add(requests) {
    const added = requests
      .filter((request) => !cards.has(nameOf(request)))
      .map((request) => new RequestCard(request));
    for (const card of added) cards.set(nameOf(card.request), card);
    nothing.hidden = cards.size > 0 || Object.keys(first.unreadable).length > 0;
    return added.map((card) => card.element);
  }

  function append(page) {
    list.append(...add(page.items));
    for (const [id, reason] of Object.entries(page.unreadable)) {
      troubles.append(notice("failed", runLink(id), ` cannot be read. ${reason}`));
    }
    fill(
      more,
      page.next && button("", "Show older requests", async () => append(await load(page.next))),
    );
  }

  // A new card never slides in above the others, or a click could land on another request's button.
  async function refresh(page) {
    const unseen = page.items.filter((request) => !cards.has(nameOf(request)));
    const showNew = () => (list.prepend(...add(unseen)), fill(news));
    fill(
      summary,
      page.total > 0 &&
        `${count(page.total, "run")} ${page.total === 1 ? "waits" : "wait"} for a decision.`,
    );
    if (cards.size === 0) showNew();
    else
      fill(
        news,
        unseen.length > 0 &&
          button(".primary", `Show ${count(unseen.length, "new request")}`, showNew),
      );
    for (const request of page.items) cards.get(nameOf(request))?.update(request);
    const listed = page.items.map(nameOf);
    for (const card of watched
      .filter((name) => !listed.includes(name))
      .map((name) => cards.get(name))) {
      if (!card?.open) continue;
      const { approvals } = await get(runPath(card.request.run), {}, signal);
      if (!approvals.some(({ id }) => id === card.request.id)) await card.explain();
    }
    watched = listed;
  }

  const first = await load();
  append(first);
  await refresh(first);
  poll(POLL_MS, signal, async () => refresh(await load()));
  return h(
    ".narrow",
    h(".heading", h("", h("h1", "Inbox"), summary), news),
    troubles,
    nothing,
    list,
    more,
  );
}
