// The commands on a run's page, and the dialogs that ask before the weighty ones.

import { get, OPEN, post, runPath, session } from "./api.js";
import { badge, button, fill, h, notice, toast } from "./dom.js";
import { field, form } from "./values.js";

const nameOf = ({ kind, node }) => (kind === "undo" ? `the undo of ${node}` : node);

/** By kind: the question, its two answers, and what a person needs to know to choose. */
const RULINGS = {
  effect: [
    "Did it happen?",
    ["It happened", "It did not: try again"],
    "Nobody saw how it ended. Look it up on the other side, by its key:",
  ],
  undo: [
    "Did the undo happen?",
    ["The undo happened", "It did not: try the undo again"],
    "The undo failed, but may have got through. Look it up on the other side, by its own key:",
  ],
  kept: [
    "Is it the same effect?",
    ["It is: reuse the kept outcome", "It is not: do it"],
    "A rollback kept this effect for another item or other arguments. If it is done, its key is:",
  ],
};

function dialog(title, content, label, action) {
  const problem = h("");
  const confirm = async () => {
    try {
      await action();
      made.close();
    } catch (error) {
      fill(problem, notice("failed", error.message));
    }
  };
  const made = h(
    "dialog.panel",
    { onclose: () => made.remove(), "aria-labelledby": "dialog-title" },
    h("h2", { id: "dialog-title" }, title),
    content,
    problem,
    h(
      ".actions",
      button("", "Close", () => made.close()),
      session.may("operate") && button(".primary", label, confirm),
    ),
  );
  document.body.appendChild(made).showModal();
}

export function steering(id, changed) {
  async function command(name, body) {
    const verdict = await post(runPath(id, name), body);
    toast(
      verdict.outcome === "pending"
        ? "Sent. It waits for a worker, and may yet be refused."
        : (verdict.reason ?? "Done."),
    );
    changed();
  }

  function cancel() {
    const [reason, undo] = [
      field("Reason (optional)", undefined, { type: "string" }),
      h("input", { type: "checkbox" }),
    ];
    const content = [
      reason.element,
      h("label.check", undo, "First undo each effect that has an undo"),
    ];
    dialog("Cancel this run?", content, "Cancel the run", () =>
      command("cancel", { reason: reason.read(), undo: undo.checked }),
    );
  }

  function resolve(waiting) {
    const [question, answers, advice] = RULINGS[waiting.kind];
    const outcome = field(question, undefined, { enum: answers });
    const set = waiting.kind === "effect" && field("If it happened, fields to set (optional)");
    const content = [
      h("p.muted", advice, " ", h("code", waiting.key)),
      outcome.element,
      set && set.element,
    ];
    dialog(`Resolve ${nameOf(waiting)}`, content, "Resolve", () => {
      if (!outcome.read()) throw new Error("Choose one of the two answers.");
      return command("resolve", {
        attempt: waiting.attempt,
        done: outcome.read() === answers[0],
        set: set ? set.read() : undefined,
      });
    });
  }

  function send(schema) {
    const message = form("Message", schema);
    dialog("Send a message", message.element, "Send", () =>
      command("send", { message: message.read() }),
    );
  }

  function raiseBudget(budget) {
    const limits = Object.entries(budget)
      .filter(([, n]) => n !== null)
      .map(([name, n]) => [name, field(name, n)]);
    const read = () => Object.fromEntries(limits.map(([name, each]) => [name, each.read()]));
    dialog(
      "Change the budget",
      limits.map(([, each]) => each.element),
      "Save",
      () => command("budget", read()),
    );
  }

  async function rollBack(step) {
    const plan = await get(runPath(id, "rollback"), { to: step });
    const rulings = [...new Set(plan.undecided.map((effect) => effect.node))].map((node) => [
      node,
      field(`${node} has no undo. When the run comes to it again:`, undefined, {
        enum: ["keep its outcome", "repeat it"],
      }),
    ]);
    const ruled = (word) =>
      rulings.filter(([, each]) => each.read()?.startsWith(word)).map(([node]) => node);
    const fates = {
      undo: "will be undone",
      keep: "stays, and is reused",
      repeat: "stays",
      undecided: "cannot be undone",
    };
    const effects = Object.entries(fates).flatMap(([group, fate]) =>
      plan[group].map((effect) =>
        h("li", h("span", h("strong", effect.node), ` ${fate}`), badge(effect.status)),
      ),
    );
    const content = [
      h(
        "p.muted",
        `The run goes on from just after step ${plan.to}, and asks again for any approval on its way.`,
      ),
      effects.length
        ? h("ul.ledger", effects)
        : notice("completed", "No effect lies on the way back."),
      rulings.map(([, each]) => each.element),
    ];
    dialog(`Roll back to step ${plan.to}?`, content, "Roll back", () => {
      if (rulings.some(([, each]) => !each.read()))
        throw new Error("Choose what becomes of each effect that has no undo.");
      return command("rollback", { to: plan.to, keep: ruled("keep"), repeat: ruled("repeat") });
    });
  }

  /** The buttons that make sense for the run as it stands. */
  function buttons({ status: { status, unresolved }, graph, budget }) {
    if (!session.may("operate") || !OPEN.includes(status)) return [];
    const receivers = graph.nodes.filter((node) => node.kind === "receive");
    const receiver = receivers.find((node) => node.active) ?? receivers[0];
    const stopped = status === "paused" || status === "blocked";
    return [
      unresolved.map((each) => button(".primary", `Resolve ${nameOf(each)}`, () => resolve(each))),
      receiver && button("", "Send a message", () => send(receiver.accepts)),
      budget && button("", "Budget", () => raiseBudget(budget)),
      stopped
        ? button(unresolved.length ? "" : ".primary", "Resume", () => command("resume"))
        : button("", "Pause", () => command("pause")),
      button(".danger", "Cancel", cancel),
    ];
  }

  return { buttons, rollBack };
}
