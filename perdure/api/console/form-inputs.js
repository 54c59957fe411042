// The editors of single values. form-field.js says what an editor is.

import { h } from "./dom.js";
import { changed, link } from "./form-frame.js";
import { UNREAD } from "./schema-check.js";
import { invisibleIn, same, spelt, textOf, toJson } from "./schema-json.js";
import { problemWith } from "./schema-limits.js";
import { attempt, TYPED } from "./schema-text.js";

const LINE_END = /\r\n|\r|\n/g;
const MAX_ROWS = 12;
const WORDS = new Map([
  [true, "yes"],
  [false, "no"],
  [null, "none"],
]);

/** A textarea turns every line ending into \n. This puts back those of the text it was given. */
function withLineEnds(text, given) {
  const ends = given?.match(LINE_END) ?? [];
  if (new Set(ends).size === 1) return text.replaceAll("\n", ends[0]);
  let line = 0;
  return text.split("\n").length === ends.length + 1
    ? text.replace(/\n/g, () => ends[line++])
    : text;
}

/** Blank text is no value yet, unless it was given or asked for as empty text. */
export function textEditor(field, shape, given, { isChosen }) {
  const { schema } = shape;
  const lines = given?.split(LINE_END).length ?? 1;
  const isShort = schema.format && schema.format !== "binary" && lines === 1;
  const control = isShort
    ? h("input", { autocomplete: "off", spellcheck: "false", autocapitalize: "off" })
    : h("textarea", { rows: Math.min(lines, MAX_ROWS), dir: "auto" });
  control.value = given ?? "";
  const first = control.value;
  let mayBeEmpty = given !== undefined || isChosen;
  const offer = link("Use empty text", () => {
    mayBeEmpty = true;
    changed(control);
    control.focus();
  });
  const update = () => {
    offer.hidden = mayBeEmpty || control.value !== "";
    control.placeholder = mayBeEmpty ? "Empty text" : field.placeholder(schema.format);
  };
  control.addEventListener("input", update);
  update();
  offer.hidden = true;
  if (!mayBeEmpty && !problemWith(shape, ""))
    field.tools.append(field.name.label(offer, (name) => `Use empty text for ${name}`));
  return {
    element: control,
    control,
    onMark: update,
    note() {
      const marks = invisibleIn(control.value).filter((mark) => mark !== "\t");
      return marks.length > 0 && `Holds characters that do not show: ${marks.map(spelt).join(" ")}`;
    },
    read() {
      if (control.value === "" && !mayBeEmpty) return undefined;
      return control.value === first && given !== undefined
        ? given
        : withLineEnds(control.value, given);
    },
  };
}

/** Times are typed, since a browser's own control drops microseconds and has no time zone. */
export function typedEditor(field, { kind, schema }, given) {
  const { read, inWords, example, noun } = TYPED[kind];
  const isDate = kind === "date" && (given === undefined || !attempt(read, given).problem);
  const isNaive = schema["x-limits"]?.tz_constraint === "naive";
  // A phone's number pad has no minus sign, and in some languages no point.
  const isCount = kind === "integer" && textOf(schema.minimum ?? schema.exclusiveMinimum) >= 0;
  const control = h("input.form-typed", {
    type: isDate && "date",
    max: isDate && "9999-12-31",
    inputmode: isCount && "numeric",
    placeholder: field.placeholder(isNaive ? "YYYY-MM-DD hh:mm" : (example ?? noun)),
    autocomplete: "off",
    spellcheck: "false",
    autocapitalize: "off",
  });
  control.value = given === undefined ? "" : textOf(given);
  const first = control.value;
  return {
    element: control,
    control,
    note() {
      const { value } = inWords ? attempt(read, control.value.trim()) : {};
      return value && inWords(value);
    },
    read(reader) {
      const text = control.value.trim();
      if (!control.validity.badInput) {
        if (control.value === first) return given;
        if (text === "") return undefined;
      }
      const { value, problem } = attempt(read, text);
      if (problem) reader.report(field, isDate ? "Enter a whole date that exists." : problem);
      return problem ? UNREAD : value;
    },
  };
}

function optionTexts(values, names = {}) {
  const isPlain = (value) => typeof value === "string" && /^\S+( \S+)*$/.test(value);
  const words = (value) => WORDS.get(value) ?? (isPlain(value) ? spelt(value) : toJson(value));
  const isClear = new Set(values.map(words)).size === values.length;
  return values.map((value) => {
    const text = isClear ? words(value) : toJson(value);
    const name = typeof value !== "string" && Object.keys(names).find((n) => same(names[n], value));
    return name ? `${text} (${name})` : text;
  });
}

export function choiceEditor(field, shape, given) {
  const isKnown = given === undefined || shape.values.some((value) => same(value, given));
  const values = isKnown ? shape.values : [...shape.values, given];
  const isSettled = given !== undefined || (values.length === 1 && !field.mayStayOut);
  const control = h(
    "select",
    !isSettled && h("option", { value: "" }, field.blankOption),
    optionTexts(values, shape.schema["x-members"]).map((text, value) =>
      h("option", { value }, text),
    ),
  );
  if (given !== undefined) control.value = values.findIndex((value) => same(value, given));
  const first = control.value;
  return {
    element: control,
    control,
    note: () => !isKnown && control.value === first && "This is not one of the choices.",
    read: () => (control.value === first && given !== undefined ? given : values[control.value]),
  };
}

/** Adds a "none" box to an editor. Typing clears the box, so none and empty text stay apart. */
export function orNone(field, editor, { kind }, given) {
  const { control } = editor;
  const box = field.name.label(h("input", { type: "checkbox" }), (name) => `${name} is none`);
  let { placeholder } = control;
  let typed = "";
  function tick(isNone) {
    box.checked = isNone;
    control.placeholder = isNone ? "none" : placeholder;
  }
  tick(given === null);
  box.addEventListener("input", () => {
    if (box.checked) typed = control.value;
    control.value = box.checked ? "" : typed;
    tick(box.checked);
  });
  control.addEventListener("input", () => {
    if (kind === "text") ({ placeholder } = control);
    typed = "";
    tick(kind !== "text" && control.value === "" && !control.validity.badInput);
  });
  field.tools.prepend(h("label.form-none", box, "none"));
  return {
    ...editor,
    // A date that is half typed fires no event, and so leaves the box ticked.
    read: (reader) => (box.checked && !control.validity.badInput ? null : editor.read(reader)),
  };
}
