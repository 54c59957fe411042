// The card on which a person decides one request.

import { get, now, runPath, session } from "./api.js";
import { Command, controlsOf } from "./command.js";
import { button, count, fill, h, listed, notice, region, runLink } from "./dom.js";
import { form, showChanges } from "./form.js";
import { formFrom } from "./form-source.js";
import { steady } from "./steady.js";
import { when } from "./time.js";
import { fields, show } from "./values.js";

const HOUR_MS = 3_600_000;
const ENDS = {
  approved: ["completed", "This request was approved"],
  rejected: ["rejected", "This request was rejected"],
  expired: ["waiting", "This request has expired"],
  withdrawn: ["waiting", "This request was withdrawn, or replaced by another"],
  closed: ["waiting", "This request is no longer open"],
};

const person = (name) => name?.trim().replace(/\s+/g, " ").toLowerCase();
const isMe = (name) => person(name) === person(session.me.name);

/** Whether a model asks it in a conversation, through `ask_user`. */
export const isQuestion = ({ node, answer_schema: answer }) =>
  Boolean(answer) && node.endsWith("/ask_user");

function whyNot({ approvers, pending }) {
  if (!session.may("approve"))
    return "You can see this request. Deciding it needs the role “approve”.";
  if (approvers && !approvers.includes(session.me.name))
    return `Only ${listed(approvers)} may decide this.`;
  return pending.some(({ by }) => isMe(by)) ? "You have sent your decision." : null;
}

const badges = (expires, escalated, soon) => [
  expires &&
    h(
      "span.badge",
      { "data-is": soon ? "failed" : "waiting" },
      h("span", "Expires ", when(expires)),
    ),
  escalated && h("span.badge", { "data-is": "blocked" }, "Escalated"),
];

function tally(quorum, votes, approvers) {
  if (quorum < 2) return null;
  const others = approvers?.filter((name) => !votes.some((vote) => person(vote) === person(name)));
  const needed = quorum - votes.length;
  const from = !others
    ? "anyone else"
    : listed(others, others.length > needed ? "disjunction" : "conjunction");
  return h(
    "p.tally",
    h("strong", `${votes.length} of ${quorum} approvals. `),
    votes.length ? `Approved by ${listed(votes)}. ` : "Nobody has approved yet. ",
    `It needs ${needed} more, from ${votes.length || others ? from : "different people"}.`,
  );
}

function pendingDecision({ by, outcome, at_ms: at, edit, answer, comment }) {
  const given = Object.entries({ edit, answer, comment }).filter(([, value]) => value !== null);
  return notice(
    "waiting",
    h("strong", `Pending: ${by ?? "someone"} ${outcome}`),
    [" ", when(at), ". A worker has yet to check that, and it comes before any later decision."],
    given.length > 0 && fields(Object.fromEntries(given), { whole: true }),
  );
}

const refusal = ({ by, reason }) =>
  notice("blocked", `The decision of ${by ?? "someone"} was refused. ${reason ?? ""}`);

export class RequestCard {
  open = true;
  /** It was closed by this very card's yes. */
  answered = false;
  #command = new Command().watch((command) => this.#onCommand(command));
  #badges = region(".facts", badges);
  #tally = region("", tally);
  #pending = region(".pending", (decisions) => decisions.map(pendingDecision));
  #refused = region(".refused", (decisions) => decisions.map(refusal));
  #choices = region("", (obstacle, voted) =>
    obstacle ? h("p.muted", obstacle) : this.#form(voted),
  );
  #controls = controlsOf(this.#command, this.#choices.element, () => [this.#edit, this.#answer]);
  #end = h(".outcome", { tabindex: -1 });
  #edit = null;
  #backToEditing = null;
  #answer = null;
  #toldAt = 0;

  constructor(request, { linked = true } = {}) {
    this.request = request;
    this.element = h(
      "article.panel.request",
      h("header", h("h2", request.question), this.#badges.element),
      h(
        "p.meta",
        linked && runLink(request.run),
        h("span", isQuestion(request) ? "The agent asks" : request.node),
        h("span", "asked ", when(request.opened_at)),
      ),
      Object.keys(request.shown).length > 0 && fields(request.shown, { whole: true }),
      request.edited &&
        notice(
          "waiting",
          "Earlier approvers have made these edits. Your approval covers them too.",
          fields(request.edited, { whole: true }),
        ),
      [this.#tally, this.#refused, this.#pending].map(({ element }) => element),
      this.#controls,
      this.#command.element,
      this.#end,
    );
    steady(this.element);
    this.#show(request);
  }

  /**
   * Takes the request as a read that began at `readAt` found it, or null if that did not. Its
   * question and values never change: other ones make another request.
   */
  async update(request, readAt) {
    if (readAt < this.#toldAt) return;
    if (request && !this.open) this.#setOpen(true); // A reset can bring a request back.
    if (!this.open) return;
    const settled = request && request.pending.length < this.request.pending.length;
    if (request && !settled) this.#show(request);
    else await this.#refresh();
  }

  #show(request) {
    const { expires_at: expires, escalated, quorum, votes, approvers, pending } = request;
    this.request = request;
    this.#badges.update(expires, escalated, new Date(expires) - now() < HOUR_MS);
    this.#tally.update(quorum, votes, approvers);
    this.#pending.update(pending);
    const obstacle = whyNot(request);
    // One's own form stays while it is checked, so that a refusal can be mended in it.
    if (!this.#command.busy) this.#choices.update(obstacle, votes.some(isMe));
  }

  async #refresh() {
    const [{ run, id }, began] = [this.request, performance.now()];
    const found = await get(runPath(run, `approvals/${encodeURIComponent(id)}`)).catch((error) => {
      if (error.status === 404) return { outcome: "closed", by: [], refused: [] };
      throw error;
    });
    if (!this.open || began < this.#toldAt) return;
    this.#toldAt = began;
    this.#refused.update(found.refused.filter(({ by }) => !(isMe(by) && this.#command.refusal)));
    if (found.request) this.#show(found.request);
    else this.#close(found);
  }

  #onCommand({ busy, refusal }) {
    this.#toldAt = performance.now();
    if (refusal && this.#edit) this.#backToEditing();
    // If this fails, the page reads it again soon, and says so if it cannot.
    if (!busy) this.#refresh().catch(() => {});
  }

  #form(voted) {
    const { editable, answer_schema: schema } = this.request;
    const asks = isQuestion(this.request);
    const comment = h("input", {
      placeholder: "Comment (optional)",
      "aria-label": "Comment",
      maxlength: 4000,
    });
    this.#answer = schema && form(schema, undefined, { label: asks ? "Your answer" : "Answer" });
    const [editor, review, actions] = [h(".editor"), h(".review", { tabindex: -1 }), h(".actions")];

    const decide = (how, name, more = {}) =>
      this.#command.send(name, runPath(this.request.run, how), {
        request: this.request.id,
        comment: comment.value || undefined,
        ...more,
      });
    const approve = (label, edit) =>
      button(".primary", label, () =>
        decide("approve", asks ? "Your answer" : "Your approval", {
          edit,
          answer: this.#answer?.read(),
        }),
      );
    const reject = button(".danger", asks ? "Decline" : "Reject", () =>
      decide("reject", asks ? "Your reply" : "Your rejection"),
    );

    const unedited = () => {
      this.#edit = null;
      fill(editor);
      const edit = editable.length > 0 && button("", "Edit", startEditing);
      fill(
        actions,
        comment,
        !voted && edit,
        reject,
        !voted && approve(asks ? "Answer" : "Approve"),
      );
    };
    const startEditing = async () => {
      const { run, id } = this.request;
      this.#edit = await formFrom(runPath(run, "forms/edit"), { request: id }, "Edit");
      fill(editor, this.#edit.element);
      editing();
    };
    const editing = () => {
      [editor.hidden, review.hidden] = [false, true];
      const discard = button("", "Discard edits", () => (unedited(), comment.focus()));
      fill(actions, comment, discard, button(".primary", "Review the edits", reviewing));
      this.#edit.focus();
    };
    const reviewing = () => {
      const [changes, edit] = [this.#edit.changes(), this.#edit.edits()];
      const again = this.request.votes.length > 0 && "Those who have approved are asked again.";
      [editor.hidden, review.hidden] = [true, false];
      if (changes.length) fill(review, showChanges(changes), again && h("p.muted", again));
      else fill(review, h("p.muted", "You have changed nothing."));
      const label = changes.length ? `Approve with ${count(changes.length, "change")}` : "Approve";
      fill(actions, comment, button("", "Back", editing), approve(label, edit));
      review.focus();
    };
    this.#backToEditing = editing;
    unedited();
    return [
      voted && h("p.muted", "You have approved this."),
      editor,
      review,
      this.#answer && h(".editor", this.#answer.element),
      actions,
    ];
  }

  #setOpen(open) {
    this.open = open;
    this.element.classList.toggle("settled", !open);
    for (const { element } of [this.#badges, this.#tally, this.#pending]) element.hidden = !open;
    [this.#controls.hidden, this.#end.hidden] = [!open, open];
  }

  /** It keeps its height, or the next card's buttons would slide under the pointer. */
  #close({ outcome, by, detail }) {
    const [tone, words] = ENDS[outcome];
    const focused = this.element.contains(document.activeElement);
    this.answered = outcome === "approved" && this.#command.state === "accepted";
    if (!focused) this.element.style.minHeight = `${this.element.getBoundingClientRect().height}px`;
    this.#setOpen(false);
    const told = `${words}${by.length ? ` by ${listed(by)}` : ""}.`;
    fill(this.#end, notice(tone, told, detail && h("p", show(detail))));
    if (focused) this.#end.focus({ preventScroll: true });
  }
}
