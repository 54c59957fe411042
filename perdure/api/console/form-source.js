// Gets a form from the API: the schema of its fields, and the value that they have.

import { getText, parse } from "./api.js";
import { form } from "./form.js";
import { fromJson } from "./schema-json.js";

/** The value is read so that a number goes back as it was written: 1.0 must not become 1. */
export async function formFrom(path, parameters, label) {
  const text = await getText(path, parameters);
  const made = form(parse(text).json_schema, fromJson(text).value ?? undefined, { label });
  return { ...made, isCurrent: async () => text === (await getText(path, parameters)) };
}
