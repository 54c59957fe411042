// The messages that wait for a run, and the form that sends it another.

import { OPEN, runPath, session } from "./api.js";
import { Command, controlsOf } from "./command.js";
import { button, fill, h, labelled, listed, region, select } from "./dom.js";
import { form } from "./form.js";
import { when } from "./time.js";
import { show } from "./values.js";

const waiting = ({ by, at, message, takers, interrupts }) =>
  h(
    "li.bubble.queued",
    h(
      "span.role",
      interrupts ? "Queued, and interrupts" : "Queued",
      by && `, from ${by}`,
      at && [", ", when(at)],
      takers?.length > 0 && `. It waits for ${listed(takers, "disjunction")}`,
    ),
    message === null ? h("span.muted", "It is too large to show.") : show(message),
  );

/** The schemas of the messages that the run takes, each once. */
function kindsOf({ nodes }) {
  const schemas = nodes.filter(({ kind }) => kind === "receive").map(({ accepts }) => accepts);
  return [...new Map(schemas.map((schema) => [JSON.stringify(schema), schema])).values()];
}

const nameOf = (schema, index) => schema?.title ?? schema?.type ?? `Kind ${index + 1}`;

export function composer(id, reread) {
  const queue = region("ol.messages", (queued) => queued.map(waiting));
  const editor = h("");
  const command = new Command().watch(({ state }) => {
    if (state === "accepted") blank();
    if (state !== "sending") reread();
  });
  let [message, blank] = [null, null];

  const controls = region(".stack", (kinds, hasAgent) => {
    const names = Object.fromEntries(kinds.map((schema, index) => [index, nameOf(schema, index)]));
    const kind = select("kind", names);
    blank = () => {
      message = form(kinds[kind.value], undefined, { label: "Message" });
      fill(editor, message.element);
    };
    kind.addEventListener("change", blank);
    blank();
    const send = (interrupt) => () =>
      command.send("Your message", runPath(id, "send"), { message: message.read(), interrupt });
    return [
      kinds.length > 1 &&
        labelled("Kind of message. The first receive node that it fits takes it", kind),
      editor,
      h(
        ".actions",
        hasAgent && button("", "Interrupt and send", send(true)),
        button(".primary", "Send", send(false)),
      ),
    ];
  });
  const sender = controlsOf(command, controls.element, () => [message]);

  return {
    element: h(".composer", queue.element, sender, command.element),
    update({ status, graph, has_agent: hasAgent }) {
      const kinds = kindsOf(graph);
      queue.update(status.queued);
      sender.hidden = !(kinds.length && session.may("operate") && OPEN.includes(status.status));
      if (!sender.hidden && !command.busy) controls.update(kinds, hasAgent);
      this.element.hidden = sender.hidden && !status.queued.length && !command.element.firstChild;
    },
  };
}
