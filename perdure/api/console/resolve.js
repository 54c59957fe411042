// The dialog in which a person says what became of an effect or an undo in doubt.

import { runPath } from "./api.js";
import { choice } from "./dialog.js";
import { button, fill, h } from "./dom.js";
import { showChanges } from "./form.js";
import { formFrom } from "./form-source.js";

export const nameOf = ({ kind, node }) => (kind === "undo" ? `the undo of ${node}` : node);

/** By kind: what is known, the question, and each answer with what it will do. */
const RULINGS = {
  effect: (node) => [
    `Nobody saw how ${node} ended. Look it up on the other side, by its key:`,
    `Did ${node} happen?`,
    ["It happened.", "The run takes it as done, and does not try it again."],
    ["It did not.", `The run will try ${node} again. If it did happen, that makes it twice.`],
  ],
  undo: (node) => [
    `The undo of ${node} failed, but may have got through. Look for the undo, and not for ${node} itself, by the undo's own key:`,
    `Has ${node} been taken back?`,
    [
      "The undo happened, or I did it by hand.",
      `${node} counts as undone. If the run comes to it again, it is done again.`,
    ],
    ["It did not.", "The undo is tried again, under the same key."],
  ],
  kept: (node) => [
    `A rollback kept ${node}, but for another item or with other arguments. If it is done now, its key is:`,
    "Is it the same effect?",
    ["It is the same.", "The kept outcome is reused, and nothing is done."],
    ["It is another.", `The run will do ${node}.`],
  ],
};

/** `attempt` binds the answer to the very attempt that the person was asked about. */
export function resolve(id, waiting, ask) {
  const { kind, node, key, attempt } = waiting;
  const [known, question, done, retry] = RULINGS[kind](node);
  const dialog = ask(`Resolve ${nameOf(waiting)}`, "resolve");
  const ruling = choice(question, { done, retry });
  const extra = h("", { hidden: true });
  let state = null;

  const addFields = button(".link", "Record its result in the state…", async () => {
    state = await formFrom(runPath(id, "forms/resolve"), { attempt }, "State");
    fill(extra, state.element);
    asking();
  });
  fill(extra, addFields);
  ruling.element.addEventListener("change", () => {
    extra.hidden = kind !== "effect" || ruling.value() !== "done";
    asking();
    ruling.element.querySelector(":checked").focus();
  });

  const confirm = (content, set, others) =>
    dialog.confirm({
      content,
      label: "Resolve",
      name: "Your answer",
      body: () => ({ attempt, done: ruling.read() === "done", set }),
      others,
    });

  function asking() {
    const content = [h("p", known), h("p", h("code.key", key)), ruling.element, extra];
    if (state && !extra.hidden) dialog.show(content, button(".primary", "Review", reviewing));
    else confirm(content);
  }

  function reviewing() {
    const changes = state.changes();
    const shown = changes.length ? showChanges(changes) : h("p.muted", "The state stays as it is.");
    confirm(
      [h("p", h("strong", done[0]), " ", done[1]), shown],
      state.edits(),
      button("", "Back", asking),
    );
  }

  dialog.command.watch(({ refusal }) => refusal && state?.blame(refusal));
  asking();
}
