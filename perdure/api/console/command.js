// Sends a command so that it counts once, and follows it to its verdict.

import { get, post, random, sleep } from "./api.js";
import { button, fill, h, notice, runLink, withCode } from "./dom.js";

const [FIRST_PAUSE_MS, LONGEST_PAUSE_MS] = [1_000, 15_000];
const unsettled = new Set();

export const keepUnsettledInSight = () => unsettled.forEach((each) => each.keepInSight());

// A reload would forget the key under which a command can be sent again safely.
addEventListener("beforeunload", (event) => {
  if ([...unsettled].some(({ state }) => state !== "pending")) event.preventDefault();
});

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
    const same =
      JSON.stringify([path, body]) === JSON.stringify([this.#sent?.path, this.#sent?.body]);
    if (!(same && this.#sent.unanswered)) this.#sent = { name, path, body, key: random() };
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
      button("", "Unlock the form", () => this.#unlock()),
    );
    const advice = "may or may not have arrived. It is safe to send it again: it counts once.";
    this.#become("unknown", notice("failed", `${why} ${this.#sent.name} ${advice}`, actions));
  }

  async #follow(place, verdict) {
    const waits = `${this.#sent.name} waits for a worker, and may yet be refused. `;
    this.#become("pending", notice("waiting", waits, plain(verdict.reason)));
    for (let pause = FIRST_PAUSE_MS; verdict.outcome === "pending"; pause *= 1.1) {
      await sleep(Math.min(pause, LONGEST_PAUSE_MS));
      try {
        verdict = await get(place);
      } catch (error) {
        if ([401, 403, 404].includes(error.status)) return this.#unanswered(error.message);
      }
    }
    if (verdict.outcome === "accepted") this.#accepted(verdict);
    else this.#refused(verdict.reason);
  }

  #unlock() {
    const warning = "may still have arrived. If you change it and send that, both may count.";
    this.#become("ready", notice("waiting", `${this.#sent.name} ${warning}`));
  }

  /** A command whose page has been left goes on in a corner. */
  keepInSight() {
    if (this.element.isConnected) return;
    const run = this.#sent.path.split("/")[1];
    const dismiss = button(".link", "Dismiss", () => (unsettled.delete(this), item.remove()));
    const title = run ? runLink(decodeURIComponent(run)) : h("span", "A new run");
    const item = h(".panel", h("header", title, dismiss), this.element);
    document.getElementById("tray").append(item);
  }

  #accepted(answer) {
    [this.answer, this.#sent.unanswered] = [answer, false];
    const told = notice("completed", `${this.#sent.name} was accepted. `, plain(answer.reason));
    this.#become("accepted", told);
  }

  #refused(reason) {
    this.#sent.unanswered = false;
    this.#become(
      "ready",
      notice("failed", `${this.#sent.name} was refused. `, plain(reason)),
      reason,
    );
  }

  #become(state, told = null, refusal = null) {
    const focused = this.element.contains(document.activeElement);
    [this.state, this.refusal] = [state, refusal];
    this.busy ? unsettled.add(this) : unsettled.delete(this);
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
