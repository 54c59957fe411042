// Sends a command so that it counts once, and follows it to its verdict.

import { get, post, random, sleep } from "./api.js";
import { button, fill, h, notice, toast, withCode } from "./dom.js";

const FOLLOW_MS = 1_500;

/** What the command line would have a person do next makes no sense here. */
const plain = (reason) => withCode((reason ?? "").replace(/ Look at --dry-run again\.$/, ""));

/**
 * Its `state` is `ready`, `sending`, `unknown` (no answer came), `pending` (it waits for a worker)
 * or `accepted`. A refusal makes it `ready` again. `name` begins a sentence: "Your approval".
 */
export class Command extends EventTarget {
  state = "ready";
  /** Why it was last refused. */
  refusal = null;
  /** The API's answer, once it is accepted. */
  answer = null;
  element = h(".outcome", { tabindex: -1 });
  #sent = null;

  get busy() {
    return ["sending", "unknown", "pending"].includes(this.state);
  }

  /** Calls `listener` at each change of state. */
  watch(listener) {
    this.addEventListener("change", () => listener(this));
    return this;
  }

  async send(name, path, body) {
    if (this.busy) return;
    this.#sent = { name, path, body, key: random(), unanswered: false };
    await this.#post();
  }

  /** Until an answer comes, only the very same body goes out, under the same key. */
  async #post() {
    const sent = this.#sent;
    this.#become("sending", notice("working", `${sent.name} is being sent…`));
    try {
      const { answer, place } = await post(sent.path, sent.body, sent.key);
      if (answer.outcome === "pending") this.#follow(place, answer);
      else this.#accepted(answer);
    } catch (error) {
      // A refusal at the door, as for a rate limit, says nothing of an earlier try.
      const isVerdict = sent.unanswered ? [409, 422].includes(error.status) : error.status < 500;
      if (isVerdict) this.#refused(error.message);
      else this.#unanswered(error.message);
    }
  }

  #unanswered(why) {
    this.#sent.unanswered = true;
    const actions = h(
      ".actions",
      button(".primary", "Send it again", () => this.#post()),
      button("", "Give up on it", () => this.#become("ready")),
    );
    const advice = "may or may not have arrived. It is safe to send it again: it counts once.";
    this.#become("unknown", notice("failed", `${why} ${this.#sent.name} ${advice}`, actions));
  }

  async #follow(place, verdict) {
    const waits = `${this.#sent.name} waits for a worker, and may yet be refused. `;
    this.#become("pending", notice("waiting", waits, plain(verdict.reason)));
    while (verdict.outcome === "pending") {
      await sleep(FOLLOW_MS);
      try {
        verdict = await get(place);
      } catch (error) {
        const gone = `${this.#sent.name} can no longer be followed. ${error.message}`;
        if ([401, 403, 404].includes(error.status))
          return this.#become("ready", notice("failed", gone));
      }
    }
    if (verdict.outcome === "accepted") this.#accepted(verdict);
    else this.#refused(verdict.reason);
    if (!this.element.isConnected)
      toast(this.element.textContent, this.refusal ? "failed" : "completed");
  }

  #accepted(answer) {
    this.answer = answer;
    const told = notice("completed", `${this.#sent.name} was accepted. `, plain(answer.reason));
    this.#become("accepted", told);
  }

  #refused(reason) {
    this.#become(
      "ready",
      notice("failed", `${this.#sent.name} was refused. `, plain(reason)),
      reason,
    );
  }

  #become(state, told = null, refusal = null) {
    const focused = this.element.contains(document.activeElement);
    [this.state, this.refusal] = [state, refusal];
    fill(this.element, told);
    if (focused) this.element.focus({ preventScroll: true });
    this.dispatchEvent(new Event("change"));
  }
}

/**
 * Controls that are locked while their command is busy, so that what is shown is what was sent.
 * `forms()` gives those in which a refusal may name a field.
 */
export function controlsOf(command, content, forms = () => []) {
  const made = h("fieldset.controls", content);
  command.watch(({ busy, refusal }) => {
    if (busy && made.contains(document.activeElement)) command.element.focus();
    made.disabled = busy;
    if (refusal) for (const each of forms()) each?.blame(refusal);
  });
  return made;
}
