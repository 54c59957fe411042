// The messages in a run's state, and the words that its nodes are writing now.

import { fill, h } from "./dom.js";
import { isRecord, show } from "./values.js";

const SHOWN = 200;

const isConversation = (value) =>
  Array.isArray(value) &&
  value.length > 0 &&
  value.every((each) => isRecord(each) && typeof each.role === "string");

/** The first field of the state that holds messages. */
export const conversationField = (state) =>
  Object.keys(state ?? {}).find((name) => isConversation(state[name]));

function bubble({ role, content, tool_calls: calls }) {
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

export function conversation() {
  const [said, live] = [h("ol"), h("ol")];
  const scroller = h(
    ".conversation",
    { tabindex: 0, role: "log", "aria-label": "Conversation" },
    said,
    live,
  );
  const writing = new Map();
  let [drawn, following] = ["", true];
  scroller.addEventListener("scroll", () => {
    following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  });
  const settle = () => {
    scroller.hidden = !scroller.querySelector("li");
    if (following) requestAnimationFrame(() => (scroller.scrollTop = scroller.scrollHeight));
  };
  const drop = (wanted) => {
    for (const [id, each] of writing)
      if (wanted(each, id)) (each.element.remove(), writing.delete(id));
  };
  return {
    element: scroller,
    /** Live words go once their step has ended and the state holds them. */
    update(state) {
      const messages = state?.[conversationField(state)]?.slice(-SHOWN) ?? [];
      const text = JSON.stringify(messages);
      if (text !== drawn) fill(said, messages.map(bubble));
      drop((each) => each.ended && messages.some(({ content }) => content === each.text));
      drawn = text;
      settle();
    },
    take(event) {
      if (event.type === "reset") drop((_, id) => id === event.id);
      if (event.type === "log" && event.entry.kind === "rollback") drop(() => true);
      if (event.type === "log" && event.entry.kind === "step") {
        for (const each of writing.values()) if (each.node === event.entry.node) each.ended = true;
      }
      if (event.type === "text" || event.type === "data") {
        if (!writing.has(event.id)) {
          const element = live.appendChild(h("li.bubble.live", h("span.role", event.node)));
          writing.set(event.id, { element, node: event.node, text: "" });
        }
        const each = writing.get(event.id);
        each.text += event.text ?? "";
        each.element.append(
          event.type === "text" ? h("span.text", event.text) : h("p", show(event.data)),
        );
      }
      settle();
    },
    forgetLive: () => drop(() => true),
  };
}
