// Shows JSON values, and lets a person write them.

import { parse } from "./api.js";
import { button, fill, h } from "./dom.js";

const SHOWN_CHARS = 1_200;

export const isRecord = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

/** With `whole`, nothing is held back, as nothing may be from someone who decides on it. */
export function show(value, { whole = false } = {}) {
  const isText = typeof value === "string" && value !== "";
  const compact = isText ? value : JSON.stringify(value);
  const text = isText || compact.length <= 60 ? compact : JSON.stringify(value, null, 2);
  const made = h(isText ? "span.text" : "code.json");
  if (whole || text.length <= SHOWN_CHARS) return fill(made, text);
  return fill(
    made,
    text.slice(0, SHOWN_CHARS),
    "… ",
    button(".link", "Show all", () => fill(made, text)),
  );
}

export const fields = (record, options) =>
  h(
    "dl.fields",
    Object.entries(record).map(([name, value]) =>
      h("", h("dt", name), h("dd", show(value, options))),
    ),
  );

const kindOf = (value, schema) =>
  schema?.type?.replace?.("integer", "number") ??
  (JSON.isRawJSON?.(value) ? "number" : typeof value);

/** A labelled control. `read()` gives its value, undefined if it is blank, or throws. */
export function field(label, value, schema) {
  const kind = kindOf(value, schema);
  const choices = schema?.enum ?? (kind === "boolean" ? [true, false] : null);
  const isText = kind === "string" && !choices;
  let control;
  if (choices) {
    const options = choices.map((choice) =>
      h("option", { value: JSON.stringify(choice) }, String(choice)),
    );
    control = h("select", value === undefined && h("option", { value: "" }, "Choose…"), options);
  } else if (kind === "number") control = h("input", { inputmode: "decimal", autocomplete: "off" });
  else if (isText)
    control = h("textarea", { rows: Math.min(8, 1 + Math.floor((value?.length ?? 0) / 60)) });
  else control = h("textarea.json", { rows: 3, placeholder: "JSON", spellcheck: "false" });
  if (value !== undefined) control.value = isText ? value : JSON.stringify(value, null, 2);
  const first = control.value;
  return {
    control,
    element: h("label.field", h("span", label), control),
    changed: () => control.value !== first,
    read() {
      if (control.value === "" && value === undefined) return undefined;
      try {
        return isText ? control.value : parse(control.value);
      } catch {
        throw new Error(`${label} must be ${kind === "number" ? "a number" : "JSON"}.`);
      }
    },
  };
}

/** The controls for a value of some JSON schema: one for each field, if it is an object. */
export function form(label, schema) {
  const resolved = (part) => (part?.$ref ? schema.$defs?.[part.$ref.split("/").pop()] : part);
  if (!schema?.properties) return field(label, undefined, schema);
  const parts = Object.entries(schema.properties).map(([name, part]) => [
    name,
    field(name, undefined, resolved(part)),
  ]);
  return {
    element: parts.map(([, part]) => part.element),
    read: () => Object.fromEntries(parts.map(([name, part]) => [name, part.read()])),
  };
}
