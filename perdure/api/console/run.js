// One run's page. It listens to the run's events, and reads the run again when they tell of a change.

import { events, get, OPEN, runPath, session, sleep } from "./api.js";
import { conversation, conversationField } from "./conversation.js";
import { badge, count, fill, h, notice, panel, runLink, when } from "./dom.js";
import { drawGraph } from "./graph.js";
import { RequestCard } from "./request.js";
import { steering } from "./steering.js";
import { timeline } from "./timeline.js";
import { fields } from "./values.js";

const [REREAD_MS, RECONNECT_MS, UNATTENDED_MS] = [400, 2_000, 10_000];

/** Perdure's reasons name commands between backticks. */
const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function usage({ status: { usage: used }, budget }) {
  const figures = [
    ["Tokens", used.input_tokens + used.output_tokens, budget?.tokens],
    ...[
      ["Cached tokens", used.cached_tokens],
      ["Reasoning tokens", used.reasoning_tokens],
    ].filter(([, n]) => n),
    ["Requests", used.requests, budget?.requests],
    ["Cost", used.cost, budget?.cost],
    ["Seconds", Math.round(used.seconds * 10) / 10, budget?.seconds],
  ];
  const written = (n) => n.toLocaleString("en", { maximumFractionDigits: 4 });
  return figures.map(([name, n, limit]) =>
    h("", h("dt", name), h("dd", written(n), limit != null && h("small", ` of ${written(limit)}`))),
  );
}

const ledger = (effects) =>
  effects.length
    ? h(
        "ul.ledger",
        effects
          .toReversed()
          .map((e) =>
            h(
              "li",
              h(
                "span",
                h("strong", e.node),
                h("span.muted", ` step ${e.step}`),
                e.child && h("span.muted", " run ", runLink(e.child)),
                h("code.key", e.key),
              ),
              badge(e.status),
            ),
          ),
      )
    : h("p.muted", "It has done nothing to the world.");

function heading(id, { status, started_at: started }, buttons) {
  const ui = session.me.temporal_ui;
  return [
    h(
      "",
      h(".title", h("h1", id), badge(status.status)),
      h(
        "p.meta",
        h(
          "a",
          {
            href: `#/runs?strategy=${encodeURIComponent(status.strategy)}`,
            "data-key": "strategy",
          },
          status.strategy,
        ),
        status.version && h("span", `version ${status.version}`, status.pinned && ", pinned"),
        h("span", count(status.step, "step")),
        started && h("span", "started ", when(started)),
        status.parent && h("span", "child of ", runLink(status.parent)),
        ui &&
          h(
            "a",
            {
              href: `${ui}/${encodeURIComponent(id)}`,
              target: "_blank",
              rel: "noreferrer",
              "data-key": "ui",
            },
            "Open in Temporal ↗",
          ),
      ),
    ),
    h(".actions", buttons),
  ];
}

export async function runPage(id, signal) {
  const parts = {
    head: h(".heading"),
    reason: h(""),
    graph: h(".drawing"),
    usage: h("dl.usage"),
    ledger: h(""),
    state: h(""),
  };
  const [requests, trouble, cards, drawn] = [h(".stack"), h(""), new Map(), {}];
  const steer = steering(id, () => reread());
  const [log, talk] = [timeline(id, steer.rollBack, signal), conversation()];
  let [seen, stale, reading, listening] = [null, false, false, false];

  // Only what has changed is drawn again, so that a selection or an unfolded value stays.
  function draw(name, data, content) {
    const text = JSON.stringify(data);
    if (drawn[name] !== text) fill(parts[name], content());
    drawn[name] = text;
  }

  async function read() {
    seen = await get(runPath(id, "overview"), {}, signal);
    await log.refresh(); // Second, so that the log of a run seen to be closed is whole.
    const { status, graph, state } = seen;
    const { [conversationField(state)]: _, ...rest } = state ?? {};
    draw("head", [status, seen.budget], () => heading(id, seen, steer.buttons(seen)));
    draw(
      "reason",
      [status.status, status.reason],
      () => status.reason && notice(status.status, withCode(status.reason)),
    );
    draw("graph", [graph, status.status], () =>
      graph.nodes.length
        ? drawGraph(graph, status)
        : h("p.muted", "It is drawn once a worker has taken the run."),
    );
    draw("usage", [status.usage, seen.budget], () => usage(seen));
    draw("ledger", seen.effects, () => ledger(seen.effects));
    draw("state", rest, () =>
      Object.keys(rest).length
        ? fields(rest)
        : h("p.muted", state ? "It holds only the conversation." : "It has none yet."),
    );
    talk.update(state);
    for (const request of status.approvals) {
      if (!cards.has(request.id))
        cards.set(request.id, new RequestCard(request, { linked: false }));
      const card = cards.get(request.id);
      card.update(request);
      if (!card.element.parentNode) requests.append(card.element);
    }
    for (const [name, card] of cards)
      if (!status.approvals.some((request) => request.id === name)) await card.explain();
    listen();
  }

  async function reread() {
    stale = true;
    if (reading) return;
    for (reading = true; stale && !signal.aborted; await sleep(REREAD_MS)) {
      stale = false;
      try {
        await read();
        fill(trouble);
      } catch (error) {
        fill(trouble, notice("failed", `${error.message} Trying again…`));
        stale = await sleep(RECONNECT_MS).then(() => true);
      }
    }
    reading = false;
  }

  // A tab out of view lets go of its stream, as a browser allows a host only six connections.
  async function listen() {
    if (listening || document.hidden || signal.aborted || !OPEN.includes(seen.status.status))
      return;
    listening = new AbortController();
    talk.forgetLive();
    try {
      for await (const event of events(
        runPath(id, "events"),
        { after: seen.status.step },
        AbortSignal.any([signal, listening.signal]),
      )) {
        talk.take(event);
        if (event.type === "log" || event.type === "status") reread();
      }
    } catch {
      // Reading again, below, says what is wrong.
    }
    await sleep(RECONNECT_MS);
    listening = false;
    reread();
  }

  document.addEventListener(
    "visibilitychange",
    () => (document.hidden ? listening && listening.abort() : reread()),
    { signal },
  );
  // That no worker comes is no event, and nor is a command's line between two steps.
  const timer = setInterval(
    () => !document.hidden && OPEN.includes(seen?.status.status) && reread(),
    UNATTENDED_MS,
  );
  signal.addEventListener("abort", () => clearInterval(timer));
  await read();
  return [
    parts.head,
    trouble,
    parts.reason,
    h(
      ".run",
      h(
        ".stack.story",
        requests,
        panel("Conversation", talk.element),
        panel("Timeline", log.element),
      ),
      h(
        ".stack.side",
        panel("Graph", parts.graph),
        panel("Ledger", parts.ledger),
        panel("State", parts.state),
        panel("Usage", parts.usage),
      ),
    ),
  ];
}
