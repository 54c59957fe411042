// Shows JSON values.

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
