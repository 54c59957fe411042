// Draws a form from a JSON Schema. The same value can be edited as JSON, and is checked the same.

import { count, fill, h } from "./dom.js";
import { Field, Room } from "./form-field.js";
import { Frame, link, Name, SILENT } from "./form-frame.js";
import { shapeOf } from "./schema.js";
import { problems, withQuotedDecimals } from "./schema-check.js";
import { differences } from "./schema-diff.js";
import { fromJson, NO_RAW_JSON, own, roundedIn, same, spelt, toJson } from "./schema-json.js";
import { listed } from "./schema-limits.js";
import { complaints } from "./schema-refusal.js";
import { attempt } from "./schema-text.js";
import { isRecord } from "./values.js";

export { showChanges } from "./form-changes.js";

const MAX_MARKS = 100;
const NOT_REMOVABLE = "An edit can change this, but cannot remove it.";

/** The form cannot be read. Each bad field already says why. */
export class Invalid extends Error {
  name = "Invalid";
}

// A view is the form or the JSON. It reads as an editor does, and `place(problem)` gives the frame and
// the message for a problem at a path.

function formView(shape, value, label) {
  const options = { room: new Room(), isRoot: true, help: shape.schema.description };
  const root = new Field(shape, value, new Name(label), options);
  return {
    element: root.element,
    read: (reader) => root.read(reader),
    place: ({ path, message, isKey }) => [root.at(path, isKey), message],
    focus: () => root.focus(),
  };
}

function jsonView(shape, value, label) {
  const help = shape.names?.length > 0 && `Keys: ${spelt(listed(shape.names))}`;
  const frame = new Frame(new Name(`${label} as JSON`), { help });
  const first = value === undefined ? "" : toJson(value);
  const control = h("textarea.json", {
    rows: Math.min(Math.max(first.split("\n").length, 4), 18),
    spellcheck: "false",
    autocapitalize: "off",
  });
  control.value = first;
  fill(frame.body, control);
  frame.entitle(control);
  frame.point(control);
  return {
    isJson: true,
    element: frame.element,
    read(reader) {
      if (control.value === first) return value;
      if (!control.value.trim()) return undefined;
      const { value: typed, problem } = attempt(fromJson, control.value);
      if (problem) reader.report(frame, problem);
      return problem ? value : withQuotedDecimals(shape, typed, value);
    },
    place: ({ path, message }) => [
      frame,
      path.length ? `${spelt(path.join("."))}: ${message}` : message,
    ],
    focus: () => control.focus(),
  };
}

/** `given` is the value to edit, or undefined for a new one. */
export function form(schema, given, { label = "Value" } = {}) {
  const shape = shapeOf(schema);
  let view = formView(shape, given === undefined ? shape.schema.default : given, label);
  let marked = [];
  let focusOnThaw;
  const holder = h("", view.element);
  const whyNot = h("p.form-error", { role: "alert" });
  const toggle = link("Edit as JSON", switchView);
  const element = h(
    "fieldset.form",
    { role: "none", oninput: () => fill(whyNot) },
    holder,
    h(".form-switch", whyNot, toggle),
  );

  /** Shows these `[frame, message]` pairs in place of the last ones, and goes to the first. */
  function mark(pairs) {
    for (const frame of marked) frame.unmark();
    for (const [frame, message] of pairs) frame.mark(message);
    marked = pairs.map(([frame]) => frame);
    fill(whyNot);
    const first = element.querySelector("[aria-invalid]");
    if (element.disabled) focusOnThaw = first;
    else first?.focus();
  }

  /** Reads the view, and marks what cannot be read and what `check(value)` finds. */
  function inspect(check, isDraft = false) {
    const pairs = [];
    const value = view.read({ report: (...pair) => pairs.push(pair), isDraft });
    const unread = new Set(pairs.map(([frame]) => frame));
    for (const problem of view.isJson && unread.size ? [] : check(value)) {
      if (pairs.length >= MAX_MARKS) break;
      const pair = view.place(problem);
      if (!unread.has(pair[0])) pairs.push(pair);
    }
    mark(pairs);
    return [value, new Set(marked).size];
  }

  /** `sent(value)` is the part of the value that goes to the server. */
  function checked(sent, { asEdits = false } = {}) {
    const [value, bad] = inspect(function* (now) {
      const removed = isRecord(given) && isRecord(now) && (asEdits || shape.kind === "object");
      const gone = removed ? Object.keys(given).filter((key) => !Object.hasOwn(now, key)) : [];
      for (const key of gone) yield { path: [key], message: NOT_REMOVABLE };
      if (asEdits && now !== undefined && !isRecord(now))
        yield { path: [], message: "Must be an object." };
      for (const problem of problems(shape, now, given))
        if (!gone.includes(problem.path[0])) yield problem;
      for (const path of roundedIn(sent(now))) yield { path, message: NO_RAW_JSON };
    });
    if (bad)
      throw new Invalid(`Correct the ${bad > 1 ? count(bad, "marked field") : "marked field"}.`);
    return value;
  }

  function edited(now) {
    if (!isRecord(now)) return now;
    return Object.fromEntries(
      Object.entries(now).filter(([key, part]) => !same(part, own(given, key))),
    );
  }

  function switchView() {
    const strays = (now) => [...problems(shape, now, given)].filter((problem) => problem.isStray);
    const [value, bad] = inspect(view.isJson ? strays : () => [], true);
    if (bad) return fill(whyNot, "Correct what is marked, then switch.");
    view = (view.isJson ? formView : jsonView)(shape, value, label);
    fill(holder, view.element);
    fill(toggle, view.isJson ? "Edit as a form" : "Edit as JSON");
    view.focus();
  }

  return {
    element,
    read: () => checked((whole) => whole),
    edits: () => edited(checked(edited, { asEdits: true })),
    changes() {
      const now = checked(edited);
      return differences(given === undefined && isRecord(now) ? {} : given, now).map((change) => ({
        ...change,
        path: change.path.length ? change.path.join(".") : label,
      }));
    },
    blame(message) {
      const found = complaints(message, shape, view.read(SILENT));
      mark(found.map(view.place));
      return found.length > 0;
    },
    freeze(frozen) {
      element.disabled = frozen;
      if (frozen) return;
      focusOnThaw?.focus();
      focusOnThaw = undefined;
    },
    focus: () => view.focus(),
  };
}
