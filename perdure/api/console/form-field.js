// A field: a frame, and in it the editor for a shape. A union's field has a chooser of editors.
//
// An editor has an `element` and `read(reader)`. That gives the very value it was given if nothing
// changed, and undefined if it is blank. If it cannot be read, it gives UNREAD and says why to
// `reader.report(field, message)`. A reader that `isDraft` is not going to send what it reads.
// The editor of a single value has a `control`, and that of a group has `part(key)`.

import { fill, h } from "./dom.js";
import { Frame } from "./form-frame.js";
import { groupEditor } from "./form-groups.js";
import { choiceEditor, orNone, textEditor, typedEditor } from "./form-inputs.js";
import { ANY, holds, isGroup, membersOf } from "./schema.js";
import { memberFor, picked, UNREAD } from "./schema-check.js";
import { exact, isNest, isNumber, textOf } from "./schema-json.js";
import { attempt, TYPED } from "./schema-text.js";

/** How much is drawn at one go. A blank group has nothing to hide, unless its schema is endless. */
const [ROOM_FIELDS, OPEN_LEVELS, OPEN_BLANK_LEVELS] = [200, 4, 8];

/** Counts the fields that one form draws in answer to one action. */
export class Room {
  left = ROOM_FIELDS;

  get hasSome() {
    return this.left > 0;
  }

  renew() {
    this.left = ROOM_FIELDS;
  }
}

const isTyped = ({ kind }) => kind === "text" || kind in TYPED;

/** The shape's members, and one more for a given value that none of them can hold. */
function offered(shape, given) {
  if (given === undefined || holds(shape, given) || shape.kind === "choice")
    return membersOf(shape);
  const member = memberFor(ANY, given);
  return [...membersOf(shape), { ...member, label: `${member.label} (does not fit)` }];
}

function memberLabels(members) {
  const inner = (shape) => (shape.item?.(0) ?? shape.part?.(undefined))?.label;
  const repeats = (label, labels) => labels.indexOf(label) !== labels.lastIndexOf(label);
  return members
    .map(({ label }) => label)
    .map((label, n, all) =>
      repeats(label, all) && inner(members[n]) ? `${label} of ${inner(members[n])}` : label,
    )
    .map((label, n, all) => (repeats(label, all) ? `${label} (${n + 1})` : label));
}

export class Field extends Frame {
  #editor;
  #member;
  #members;

  /**
   * A field that `mayStayOut` reads as undefined until the person gives it a value. It `isOptional`
   * if the schema lets it stay out, too.
   */
  constructor(shape, given, name, options) {
    const { room, level = 0, help, isRoot, isKey, mayStayOut, isOptional } = options;
    const members = isKey ? [shape] : offered(shape, given);
    const [sole, ...others] = members.filter(({ kind }) => kind !== "none");
    const isNullable = members.length === 2 && sole && !others.length && isTyped(sole);
    const isUnset = mayStayOut && given === undefined;
    const needsChooser =
      !isNullable &&
      (members.length > 1 || (isUnset && !isTyped(members[0]) && !members[0].values));
    const isBare = isRoot && !needsChooser && shape.kind === "object";
    super(name, { help, isSet: needsChooser || isGroup(members[0]), isBare });
    Object.assign(this, { name, given, room, level, isRoot, mayStayOut, isOptional });
    this.#members = members;
    room.left--;
    if (needsChooser) this.#choose(shape, given);
    else if (isNullable) {
      const editor = this.#editorFor(sole, given ?? undefined, given === null);
      this.#show(sole, orNone(this, editor, sole, given));
    } else this.#show(members[0], this.#editorFor(members[0], given, false));
    this.element.addEventListener("input", () => this.#annotate());
  }

  get blankOption() {
    return this.isOptional ? "Not set" : "Choose…";
  }

  placeholder(example = "") {
    const hasDefault = this.isOptional && (typeof this.given === "string" || isNumber(this.given));
    if (hasDefault) return `Default: ${textOf(this.given)}`;
    return this.isOptional ? `Not set${example && ` (${example})`}` : example;
  }

  child(shape, given, name, options) {
    return new Field(shape, given, name, { ...options, room: this.room, level: this.level + 1 });
  }

  unfold() {
    this.level = 0;
    this.room.renew();
  }

  #editorFor(shape, given, isChosen) {
    if (shape.kind === "none") return { read: () => null };
    if (shape.kind === "choice") return choiceEditor(this, shape, given);
    if (shape.kind === "text") return textEditor(this, shape, given, { isChosen });
    if (!isGroup(shape)) return typedEditor(this, shape, given);
    const isFolded =
      given === undefined
        ? this.level >= OPEN_BLANK_LEVELS && shape.kind === "object"
        : Object.keys(given).length > 0 && (this.level >= OPEN_LEVELS || !this.room.hasSome);
    return groupEditor(this, shape, given, { isChosen, isFolded });
  }

  #show(member, editor, chooser) {
    [this.#member, this.#editor] = [member, editor];
    fill(this.body, editor?.element);
    if (editor?.control) this.entitle(editor.control);
    this.point(editor?.control ?? (editor ? this.element : chooser));
    this.#annotate();
  }

  #annotate() {
    fill(this.note, this.#editor?.note?.());
  }

  #choose(shape, given) {
    const members = this.#members;
    const guess = members.find((member) => member.insteadOf)?.insteadOf;
    const held =
      given !== undefined && (holds(shape, given) ? memberFor(shape, given) : members.at(-1));
    const first = held || (members[0] === guess ? guess : undefined);
    const chooser = h(
      "select.form-kind",
      !first && h("option", { value: "" }, this.blankOption),
      memberLabels(members).map((label, value) => h("option", { value }, label)),
    );
    // Kept, so that trying another member and coming back loses nothing.
    const editors = new Map(first && [[first, this.#editorFor(first, given, !held)]]);
    if (first) chooser.value = members.indexOf(first);
    chooser.addEventListener("change", () => {
      const member = members[chooser.value];
      this.unfold();
      if (member && !editors.has(member))
        editors.set(member, this.#editorFor(member, undefined, true));
      this.#show(member, editors.get(member), chooser);
    });
    this.tools.append(this.name.label(chooser, (name) => `Kind of ${name}`));
    this.#show(first, editors.get(first), chooser);
  }

  read(reader) {
    const value = this.#editor?.read(reader);
    if (this.#members.length === 1 || value === this.given) return value;
    if (isNest(value)) picked.set(value, this.#member);
    const mayPassForInteger =
      this.#member?.kind === "float" &&
      isNumber(value) &&
      /^-?\d+$/.test(textOf(value)) &&
      this.#members.some(({ kind }) => kind === "integer");
    if (!mayPassForInteger) return value;
    const { value: float, problem } = attempt(exact, `${textOf(value)}.0`);
    if (problem) reader.report(this, problem);
    return float ?? UNREAD;
  }

  /** The field at a path, drawn if need be, or else the nearest one around it. */
  at([key, ...rest], isKey) {
    const part = key !== undefined && this.#editor?.part?.(key, isKey && !rest.length);
    return part ? part.at(rest, isKey) : this;
  }

  mark(message) {
    super.mark(message);
    this.#editor?.onMark?.();
  }

  /** Focuses the first control of a value, rather than a tool, if there is one. */
  focusWithin(element) {
    const controls = [...element.querySelectorAll("input, select, textarea, button")];
    const shown = controls.filter((control) => !control.hidden);
    const first = shown.find((control) => !control.matches(".form-tools button, .form-none input"));
    (first ?? shown[0])?.focus();
    return shown.length > 0;
  }

  focus() {
    if (!this.focusWithin(this.body)) this.focusWithin(this.element);
  }
}
