// The dialog that says what a cancel would leave standing, and then sends it.

import { get, runPath } from "./api.js";
import { count, h, labelled, notice } from "./dom.js";
import { standing } from "./summary.js";

export async function cancel(id, ask, signal) {
  const preview = await get(runPath(id, "cancel"), {}, signal);
  const { undoing, effects, effects_left_out: leftOut } = preview;
  const reason = h("input", { maxlength: 4000 });
  const undo = h("input", { type: "checkbox", checked: undoing });
  const cutShort = "It is undoing effects. A cancel with no undo leaves the rest as they are.";
  ask("Cancel this run?", "cancel").confirm({
    content: [
      undoing && notice("blocked", cutShort),
      effects.length
        ? standing("These effects stand, unless they are undone:", effects, id)
        : h("p.muted", "No effect of it stands."),
      leftOut > 0 && h("p.muted", `There are ${count(leftOut, "more effect")}.`),
      h("label.check", undo, "First undo each effect that has an undo"),
      labelled("Reason (optional)", reason),
    ],
    label: "Cancel the run",
    name: "The cancel",
    body: () => ({
      preview: undo.checked ? preview.undo_token : preview.token,
      reason: reason.value || undefined,
      undo: undo.checked,
    }),
  });
}
