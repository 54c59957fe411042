// One run's page. It listens to the run's events, and reads the run again when they tell of a change.

import { events, get, OPEN, runPath, sleep } from "./api.js";
import { composer } from "./composer.js";
import { conversation, conversationField } from "./conversation.js";
import { h, panel, region } from "./dom.js";
import { keepFresh } from "./fresh.js";
import { drawGraph } from "./graph.js";
import { isQuestion, RequestCard } from "./request.js";
import { holdClicks } from "./steady.js";
import { steering } from "./steering.js";
import * as summary from "./summary.js";
import { timeline } from "./timeline.js";

// That no worker comes is no event, and nor is a rollback of a run that has closed.
const [EVERY_MS, RECONNECT_MS, FIRST_MS, EFFECTS] = [5_000, 2_000, 700, 100];

const drawing = (graph, status) =>
  graph.nodes.length
    ? drawGraph(graph, status)
    : h("p.muted", "It is drawn once a worker has taken the run.");

export async function runPage(id, signal) {
  const reread = async () => ((await fresh.again()) ? seen : null);
  const [steer, talk, compose] = [
    steering(id, reread, signal),
    conversation(),
    composer(id, reread),
  ];
  const log = timeline(id, steer.rollBack, signal);
  const parts = {
    title: region("", summary.title),
    buttons: region(".actions", (run) => {
      // Resume may take the place of Pause, under a pointer that was on its way to that.
      if (parts.buttons.element.firstChild) holdClicks(parts.buttons.element);
      return steer.buttons(run);
    }),
    reasons: region(".reasons", summary.reasons),
    graph: region(".drawing", drawing),
    children: region("", summary.children),
    ledger: region("", summary.ledger),
    state: region("", summary.state),
    usage: region("dl.usage", summary.usage),
  };
  const [requests, questions, cards] = [h(".stack"), h(".stack.questions"), new Map()];
  const waiting = h("p.muted", { role: "status" }, "Reading its history…");
  const side = h(
    ".stack.side",
    { hidden: true },
    Object.entries({
      Graph: "graph",
      Children: "children",
      Ledger: "ledger",
      State: "state",
      Usage: "usage",
    }).map(([name, part]) => panel(name, parts[part].element)),
  );
  const chat = panel("Conversation", talk.element, questions, compose.element);
  let [seen, stream] = [null, null];

  function showStatus(status, started = null) {
    parts.title.update(status, started);
    parts.reasons.update(status.status, status.reason, status.traceback, status.warnings);
  }

  async function showRequests(approvals, readAt) {
    for (const request of approvals.filter((each) => !cards.has(each.id))) {
      cards.set(request.id, new RequestCard(request, { linked: false }));
      (isQuestion(request) ? questions : requests).append(cards.get(request.id).element);
    }
    for (const [name, card] of cards) {
      await card.update(approvals.find((each) => each.id === name) ?? null, readAt);
      // An answer is in the conversation from then on.
      if (card.answered && isQuestion(card.request)) card.element.remove();
    }
  }

  async function read() {
    const readAt = performance.now();
    seen = await get(runPath(id, "overview"), { effects: EFFECTS }, signal);
    const { status, graph, state, budget } = seen;
    const { [conversationField(state)]: _, ...rest } = state ?? {};
    showStatus(status, seen.started_at);
    parts.buttons.update({
      status: { status: status.status, unresolved: status.unresolved },
      budget,
      seen: seen.seen,
    });
    parts.graph.update(graph, status);
    parts.children.update(status.children);
    parts.ledger.update(seen.effects, seen.effects_left_out);
    parts.state.update(rest, Boolean(state));
    parts.usage.update(status.usage, budget);
    talk.update(state, status);
    compose.update(seen);
    [side.hidden, waiting.hidden] = [false, true];
    await showRequests(status.approvals, readAt);
    await log.refresh(); // After the overview, so that the log of a run seen to be closed is whole.
    listen();
  }

  // A tab out of view lets go of its stream, as a browser allows a host only six connections.
  async function listen() {
    if (stream || document.hidden || signal.aborted || !OPEN.includes(seen.status.status)) return;
    stream = new AbortController();
    const after = seen.live_after;
    talk.restart(after);
    try {
      const stop = AbortSignal.any([signal, stream.signal]);
      for await (const event of events(runPath(id, "events"), { after }, stop)) {
        talk.take(event);
        const isNews =
          event.type === "log" ? event.entry.step >= seen.status.step : event.type === "status";
        if (isNews) fresh.again();
      }
    } catch {
      // Only live words are missed. The page still reads the run, and says so if it cannot.
    }
    await sleep(RECONNECT_MS);
    stream = null;
    fresh.again();
  }

  // The status and the latest lines need little of a long history, so they come first.
  showStatus(await get(runPath(id), {}, signal));
  await log.refresh();
  talk.element.hidden = compose.element.hidden = true;
  document.addEventListener("visibilitychange", () => document.hidden && stream?.abort(), {
    signal,
  });
  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal });
  await Promise.race([fresh.first, sleep(FIRST_MS)]);
  return [
    h(".heading", parts.title.element, parts.buttons.element),
    fresh.element,
    parts.reasons.element,
    steer.element,
    h(".run", h(".stack.story", requests, chat, panel("Timeline", log.element)), waiting, side),
  ];
}
