// The messages in a run's state, and the words that its nodes are writing now.

import { button, h, region } from "./dom.js";
import { isRecord, show } from "./values.js";

const SHOWN = 200;
const ROLES = ["system", "developer", "user", "assistant", "tool"];

const isMessage = (value) =>
  isRecord(value) && ROLES.includes(value.role) && ("content" in value || "tool_calls" in value);

const isConversation = (value) =>
  Array.isArray(value) && value.length > 0 && value.every(isMessage);

/** The first field of the state that holds messages. */
export const conversationField = (state) =>
  Object.keys(state ?? {}).find((name) => isConversation(state[name]));

export function bubble({ role, content, tool_calls: calls }) {
  const parts = Array.isArray(content)
    ? content.map((part) => part?.text ?? `[${part?.type}]`).join("")
    : content;
  const called = (Array.isArray(calls) ? calls : []).map((call) =>
    h("code.call", `${call?.function?.name}(${call?.function?.arguments})`),
  );
  return h(
    "li.bubble",
    { "data-role": role },
    h("span.role", role),
    parts ? show(parts) : null,
    called,
  );
}

/**
 * Live words belong to one visit of one node, and are shown only while the state that is shown
 * lacks that visit's step. So no word is shown twice, whether the stream or the state is ahead.
 */
export function conversation() {
  const said = region("ol", (latest, earlier) => [
    earlier > 0 && h("li", button(".link", `Show earlier messages (${earlier})`, showEarlier)),
    latest.map(bubble),
  ]);
  let [messages, wanted] = [[], SHOWN];
  const draw = () => said.update(messages.slice(-wanted), messages.length - wanted);
  const showEarlier = () => ((wanted += SHOWN), draw());
  const live = h("ol");
  const scroller = h(
    ".conversation",
    { tabindex: 0, role: "log", "aria-label": "Conversation" },
    said.element,
    live,
  );
  const [writing, ended] = [new Map(), new Set()];
  /** The step of the state that is shown, the nodes at work in it, and the stream's step. */
  let [shown, streamed, following] = [{ step: 0, at: [] }, 0, true];
  scroller.addEventListener("scroll", () => {
    following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  });

  function isLive({ node, endedAt }) {
    if (endedAt !== undefined) return endedAt > shown.step;
    // Until the stream has caught up with the state, this may be a visit that has ended.
    return streamed > shown.step || (streamed === shown.step && shown.at.includes(node));
  }

  function drop(id) {
    writing.get(id)?.element.remove();
    writing.delete(id);
  }

  function settle() {
    for (const [id, each] of writing) {
      each.element.hidden = !isLive(each);
      if (each.endedAt <= shown.step) drop(id);
    }
    scroller.hidden = !scroller.querySelector("li:not([hidden])");
    if (following) requestAnimationFrame(() => (scroller.scrollTop = scroller.scrollHeight));
  }

  function takeEntry({ kind, step, node }) {
    streamed = Math.max(streamed, step);
    for (const [id, each] of writing) {
      if (kind === "rollback") drop(id);
      const ends = kind === "step" && (each.node === node || each.node.startsWith(`${node}/`));
      if (!ends) continue;
      each.endedAt ??= step;
      ended.add(id);
    }
  }

  function takeOutput({ id, node, type, text, data }) {
    if (!writing.has(id)) {
      if (ended.has(id)) return; // A slow store may bring words after their step.
      const words = h("span.text");
      const element = live.appendChild(h("li.bubble.live", h("span.role", node), words));
      writing.set(id, { element, node });
    }
    const { element } = writing.get(id);
    if (type === "data") element.append(h("p", show(data)), h("span.text"));
    else element.lastChild.append(...h("span", text).childNodes);
  }

  return {
    element: scroller,
    update(state, status) {
      messages = state?.[conversationField(state)] ?? [];
      draw();
      shown = status;
      settle();
    },
    /** A stream begins again, after that step, and repeats all that is live. */
    restart(step) {
      for (const id of writing.keys()) drop(id);
      ended.clear();
      streamed = step;
      settle();
    },
    take(event) {
      if (event.type === "reset") drop(event.id);
      if (event.type === "log") takeEntry(event.entry);
      if (event.type === "text" || event.type === "data") takeOutput(event);
      settle();
    },
  };
}
