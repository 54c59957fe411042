// The commands on a run's page. Each is bound to what the page showed when it was chosen.

import { now, OPEN, runPath, session } from "./api.js";
import { cancel } from "./cancel.js";
import { Command, controlsOf } from "./command.js";
import { openDialog } from "./dialog.js";
import { button, fill, h } from "./dom.js";
import { form } from "./form.js";
import { nameOf, resolve } from "./resolve.js";
import { rollBack } from "./rollback.js";

const RESOLVED_AT_ONCE = 5;
const WHOLE = { type: "integer", minimum: 0 };
const AMOUNT = { type: "number", minimum: 0 };
const LIMITS = { tokens: WHOLE, requests: WHOLE, cost: AMOUNT, seconds: AMOUNT };

/** `reread()` gives the run's overview once the page has read it again, or null if it cannot. */
export function steering(id, reread, signal) {
  const sent = h(".sent");

  /** Its outcome is shown at the top of the page, once its dialog, if any, has closed. */
  function command(dialog = null) {
    const made = new Command();
    const moveToPage = () => {
      for (const old of sent.querySelectorAll(".outcome:not([data-busy])")) old.remove();
      sent.append(made.element);
    };
    if (dialog)
      dialog.element.addEventListener("close", () => made.state !== "ready" && moveToPage());
    else moveToPage();
    return made.watch(async ({ state, busy }) => {
      made.element.toggleAttribute("data-busy", busy);
      if (state === "accepted" || state === "pending") dialog?.close();
      if (state === "sending") return;
      const seen = await reread();
      if (state === "accepted" && seen) {
        const at = new Date(now()).toLocaleTimeString("en-GB");
        made.element.firstChild.append(`At ${at} the run was ${seen.status.status}.`);
      }
    });
  }

  /** A dialog that ends in one command. `confirm` shows what the person is to agree to. */
  function ask(title, verb) {
    signal.throwIfAborted();
    const dialog = openDialog(title, { about: `Run ${id}` });
    const made = command(dialog);
    let confirm = null;
    made.watch(({ busy }) => confirm && (confirm.hidden = busy));
    return {
      ...dialog,
      command: made,
      confirm({ content, label, name, body, forms, others = [] }) {
        const send = () => made.send(name, runPath(id, verb), body());
        confirm = h(".actions", others, session.may("operate") && button(".primary", label, send));
        fill(made.element);
        dialog.show([controlsOf(made, content, () => forms ?? []), made.element], confirm);
      },
    };
  }

  function changeBudget(budget) {
    const set = Object.fromEntries(Object.entries(budget).filter(([, n]) => n !== null));
    const properties = Object.fromEntries(Object.keys(set).map((name) => [name, LIMITS[name]]));
    const limits = form({ type: "object", properties }, set, { label: "Budget" });
    ask("Change the budget", "budget").confirm({
      content: limits.element,
      label: "Save",
      name: "The new budget",
      body: () => limits.edits(),
      forms: [limits],
    });
  }

  /** The buttons that make sense for the run as it stands. */
  function buttons({ status: { status, unresolved }, budget, seen }) {
    if (!session.may("operate") || !OPEN.includes(status)) return [];
    const plain = (selector, label, verb, body) =>
      button(selector, label, () => command().send(`The ${verb}`, runPath(id, verb), body));
    // A resume would try a failed undo again, which is for its own dialog to offer.
    const resumes = unresolved.every(({ kind }) => kind !== "undo");
    return [
      unresolved
        .slice(0, RESOLVED_AT_ONCE)
        .map((each) => button(".primary", `Resolve ${nameOf(each)}`, () => resolve(id, each, ask))),
      budget && button("", "Budget", () => changeBudget(budget)),
      status === "paused" || status === "blocked"
        ? resumes && plain(unresolved.length ? "" : ".primary", "Resume", "resume", { seen })
        : plain("", "Pause", "pause"),
      button(".danger", "Cancel", () => cancel(id, ask, signal)),
    ];
  }

  return { element: sent, buttons, rollBack: (step) => rollBack(id, step, ask, signal) };
}
