// The card on which a person decides one request.

import { get, post, random, runPath, session } from "./api.js";
import { button, fill, h, notice, runLink, when } from "./dom.js";
import { field, fields, form } from "./values.js";

const PENDING = "Your decision waits for a worker to check it, and may yet be refused.";

const pick = (shown, name) =>
  shown[name] ?? name.split(".").reduce((value, key) => value?.[key], shown);

function whyNot(request) {
  const { name } = session.me;
  if (!session.may("approve"))
    return "You can see this request. Deciding it needs the role “approve”.";
  if (request.approvers && !request.approvers.includes(name))
    return `Only ${request.approvers.join(", ")} may decide this.`;
  return null;
}

function facts(request) {
  const { expires_at: expires, quorum, votes } = request;
  const soon = expires && new Date(expires) - Date.now() < 3_600_000;
  return [
    expires &&
      h(
        "span.badge",
        { "data-is": soon ? "failed" : "waiting" },
        h("span", "Expires ", when(expires)),
      ),
    request.escalated && h("span.badge", { "data-is": "blocked" }, "Escalated"),
    quorum > 1 &&
      h(
        "span.badge",
        `${votes.length} of ${quorum} approvals`,
        votes.length > 0 && `: ${votes.join(", ")}`,
      ),
  ];
}

function pending({ by, outcome, at_ms: at, edit, answer, comment }) {
  const given = Object.entries({ edit, answer, comment })
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `, ${name} ${JSON.stringify(value)}`);
  const time = when(new Date(at).toISOString());
  return notice("waiting", `Pending: ${by ?? "someone"} ${outcome}`, given, " (", time, ")");
}

export class RequestCard {
  open = true;
  #busy = false;
  #key = random();
  #facts = h(".facts");
  #pending = h(".pending");
  #outcome = h(".outcome", { tabindex: -1 });
  #controls = h(".controls");
  #edits = [];

  constructor(request, { linked = true } = {}) {
    this.request = request;
    this.answer = request.answer_schema && form("Answer", request.answer_schema);
    this.comment = h("input", {
      placeholder: "Comment (optional)",
      "aria-label": "Comment",
      maxlength: 4000,
    });
    this.element = h(
      "article.panel.request",
      h("header", h("h2", request.question), this.#facts),
      h(
        "p.meta",
        linked && runLink(request.run),
        h("span", request.node),
        h("span", "asked ", when(request.opened_at)),
      ),
      Object.keys(request.shown).length > 0 && fields(request.shown, { whole: true }),
      this.#pending,
      this.#controls,
      this.#outcome,
    );
    this.update(request);
  }

  /** Its question and values never change: other ones make another request. */
  update(request) {
    if (!this.open) return;
    const obstacle = whyNot(request);
    fill(this.#facts, facts(request));
    // Filled only on a change, or a screen reader would read it out at every poll.
    const waiting = JSON.stringify(request.pending);
    if (waiting !== this.waiting) fill(this.#pending, request.pending.map(pending));
    this.waiting = waiting;
    if (obstacle !== this.obstacle)
      fill(this.#controls, obstacle ? h("p.muted", obstacle) : this.#form());
    this.obstacle = obstacle;
  }

  #form() {
    const { editable, shown } = this.request;
    const editor = h(".editor", { hidden: true });
    const approve = button(".primary", "Approve", () => this.#decide("approve"));
    const edit = button("", "Edit", () => {
      editor.hidden = !editor.hidden;
      this.#edits = editor.hidden
        ? []
        : editable.map((name) => [name, field(name, pick(shown, name))]);
      fill(
        editor,
        this.#edits.map(([, each]) => each.element),
      );
      fill(edit, editor.hidden ? "Edit" : "Discard edits");
      fill(approve, editor.hidden ? "Approve" : "Approve with edits");
      this.#edits[0]?.[1].control.focus();
    });
    const reject = button(".danger", "Reject", () => this.#decide("reject"));
    return [
      editor,
      this.answer && h(".editor", this.answer.element),
      h(".actions", this.comment, editable.length > 0 && edit, reject, approve),
    ];
  }

  async #decide(how) {
    if (this.#busy) return;
    this.#busy = true;
    try {
      const body = { request: this.request.id, comment: this.comment.value || undefined };
      const changed = how === "approve" ? this.#edits.filter(([, each]) => each.changed()) : [];
      if (changed.length)
        body.edit = Object.fromEntries(changed.map(([name, each]) => [name, each.read()]));
      if (how === "approve" && this.answer) body.answer = this.answer.read();
      // The key outlives a lost answer, so pressing again is told the first verdict.
      const sent = JSON.stringify(body);
      if (sent !== this.sent) [this.sent, this.#key] = [sent, random()];
      const verdict = await post(runPath(this.request.run, how), body, this.#key);
      const edits =
        body.edit &&
        Object.entries(body.edit).map(([name, value]) => `${name} = ${JSON.stringify(value)}`);
      const did = `You ${how === "approve" ? "approved" : "rejected"} this${edits ? `, with ${edits.join(", ")}` : ""}.`;
      if (verdict.outcome === "pending")
        fill(this.#outcome, notice("waiting", PENDING, verdict.reason && ` ${verdict.reason}`));
      else
        this.#close(
          how === "approve" ? "completed" : "rejected",
          did,
          verdict.reason && ` ${verdict.reason}`,
        );
    } catch (error) {
      if (error.status === 409) this.sent = null;
      if (error.decidedBy) this.#close("waiting", error.message);
      else fill(this.#outcome, notice("failed", error.message));
    } finally {
      this.#busy = false;
    }
  }

  /** The request is no longer open: says what became of it. */
  async explain() {
    if (!this.open || this.#busy) return;
    const { id, run } = this.request;
    const log = await get(runPath(run, "log"), { order: "newest" });
    const decision = log.items.find(
      (line) => line.kind === "decision" && line.summary.startsWith(`request ${id} `),
    );
    const what = decision?.summary.slice(`request ${id} `.length) ?? "closed";
    const was = what === "expired" ? "has expired" : `was ${what}`;
    if (this.open && !this.#busy)
      this.#close("waiting", `This request ${was}${decision?.by ? ` by ${decision.by}` : ""}.`);
  }

  #close(tone, ...text) {
    const focused = this.element.contains(document.activeElement);
    this.open = false;
    this.element.classList.add("settled");
    this.#controls.remove();
    this.#pending.remove();
    fill(this.#facts);
    fill(this.#outcome, notice(tone, text));
    if (focused) this.#outcome.focus({ preventScroll: true });
  }
}
