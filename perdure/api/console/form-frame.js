// What surrounds a control: its name, its help, its tools and its error.

import { fill, h } from "./dom.js";
import { spelt } from "./schema-json.js";

const MAX_PREFIX_CHARS = 48;

let made = 0;
export const newId = () => `form-${++made}`;

/** What a field is called. An item's name changes when one before it is removed. */
export class Name {
  #watchers = [];

  /** With a `parent`, the name is the parent's, a dot, and the `part`. */
  constructor(part, parent) {
    this.part = part;
    this.parent = parent;
    parent?.watch(() => this.rename(this.part));
    this.rename(part);
  }

  rename(part) {
    const prefix = this.parent ? `${this.parent.text}.` : "";
    const short = prefix.length > MAX_PREFIX_CHARS ? `…${prefix.slice(-MAX_PREFIX_CHARS)}` : prefix;
    this.part = part;
    this.text = short + (spelt(String(part)) || '""');
    for (const watcher of this.#watchers) watcher(this.text);
  }

  watch(watcher) {
    this.#watchers.push(watcher);
    watcher(this.text);
  }

  /** Keeps the element's accessible name at `words(name)`. */
  label(element, words) {
    this.watch((text) => element.setAttribute("aria-label", words(text)));
    return element;
  }
}

/** A reader that marks nothing. */
export const SILENT = { report() {}, isDraft: true };

export const link = (text, onclick) => h("button.link", { type: "button", onclick }, text);

/** Tells the frames around an element that it changed, as typing does. */
export const changed = (element) => element.dispatchEvent(new Event("input", { bubbles: true }));

export class Frame {
  #control;
  #messages = new Set();
  #error = h("p.form-error", { id: newId(), hidden: true });
  tools = h(".form-tools");
  note = h("p.form-note", { id: newId() });
  body = h(".form-body");

  /** A frame that `isBare` shows no name. One that `isSet` holds several controls. */
  constructor(name, { help, isSet, isBare }) {
    this.title = h(isSet ? "legend" : "label", { id: newId() });
    this.help = help && h("p.form-help", { id: newId() }, help);
    name.watch((text) => fill(this.title, h("bdi", text)));
    this.element = h(
      `${isSet && !isBare ? "fieldset" : ""}.form-field${isBare ? ".form-bare" : ""}`,
      { oninput: () => this.unmark() },
      !isBare && [this.title, this.tools],
      this.body,
      this.#error,
      this.note,
      this.help,
    );
    this.point(this.element);
  }

  /** Sets the element that the help and the error are about. */
  point(control) {
    this.unmark();
    this.#control?.removeAttribute("aria-describedby");
    this.#control = control;
    this.#describe();
  }

  /** Gives a control the frame's name. */
  entitle(control) {
    if (this.title.localName === "label") this.title.htmlFor = control.id ||= newId();
    else control.setAttribute("aria-labelledby", this.title.id);
  }

  #describe() {
    const ids = [this.#messages.size > 0 && this.#error.id, this.help?.id, this.note.id];
    this.#control.setAttribute("aria-describedby", ids.filter(Boolean).join(" "));
  }

  mark(message) {
    this.#messages.add(message);
    fill(this.#error, [...this.#messages].join("\n")).hidden = false;
    this.#control.setAttribute("aria-invalid", "true");
    if (this.#control === this.element) this.element.tabIndex = -1;
    this.#describe();
  }

  unmark() {
    if (!this.#messages.size) return;
    this.#messages.clear();
    fill(this.#error).hidden = true;
    this.#control.removeAttribute("aria-invalid");
    this.#describe();
  }
}
