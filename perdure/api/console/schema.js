// Reads a JSON Schema into shapes.
//
// A shape says what a form draws for a value. It has a `kind`, a `label` for a chooser, and the
// `schema` with its references followed. By kind, it also has:
//   choice         values
//   list, tuple    item(index)
//   object, dict   names, required, part(name), keys, isOpen
//   union          members, none of which is a union
// Parts are read when asked for, since a schema may refer to itself.

import { isNumber, own, textOf } from "./schema-json.js";
import { isRecord } from "./values.js";

const MAX_REFERENCES = 32;
const FORMATS = ["decimal", "date", "date-time", "time", "duration"];
const NOT_A_NUMBER = ["NaN", "Infinity", "-Infinity"];
/** How the pattern begins that some versions of pydantic give a Decimal. */
const DECIMAL_PATTERN = "^(?!^[-+.]*$)";

const plain = (kind, schema = {}, label = kind) => ({ kind, schema, label });
const choice = (values, schema, label) => ({ ...plain("choice", schema, label), values });

const TEXT = plain("text");
const YES_NO = choice([true, false], {}, "yes or no");

export const ANY = {
  ...plain("union"),
  members: [
    TEXT,
    plain("number"),
    YES_NO,
    { ...plain("list"), item: () => ANY },
    {
      ...plain("dict", {}, "object"),
      names: [],
      required: [],
      part: () => ANY,
      keys: TEXT,
      isOpen: true,
    },
    plain("none"),
  ],
};

export const isGroup = ({ kind }) => ["list", "tuple", "object", "dict"].includes(kind);

export const membersOf = (shape) => shape.members ?? [shape];

/** Whether the value is of a JSON type that the shape's control can hold. */
export function holds(shape, value) {
  switch (shape.kind) {
    case "union":
      return shape.members.some((member) => holds(member, value));
    case "none":
      return value === null;
    case "choice":
      return shape.values.some((each) => typeOf(each) === typeOf(value));
    case "list":
      return Array.isArray(value);
    case "tuple":
      return Array.isArray(value) && value.length <= shape.schema.prefixItems.length;
    case "object":
    case "dict":
      return isRecord(value);
    case "integer":
    case "number":
      return isNumber(value);
    case "float":
      return isNumber(value) || NOT_A_NUMBER.includes(value);
    case "decimal":
      return isNumber(value) || typeof value === "string";
    default:
      return typeof value === "string";
  }
}

function typeOf(value) {
  if (isNumber(value)) return "number";
  return value === null ? "null" : typeof value;
}

function followed(schema, root) {
  let found = isRecord(schema) ? schema : {};
  for (let n = 0; n < MAX_REFERENCES; n++) {
    const { $ref, allOf, ...rest } = found;
    if (typeof $ref !== "string" && allOf?.length !== 1) return found;
    const steps = $ref?.split("/").slice(1) ?? [];
    const keys = steps.map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
    found = { ...($ref ? keys.reduce(own, root) : allOf[0]), ...rest };
  }
  return {};
}

/**
 * Pydantic writes a Decimal as a number followed by a string. Unless the string is marked,
 * `float | str` looks the same, so those two stay on offer as members that are `insteadOf` it.
 */
function withDecimals(members) {
  const isBare = (text) => text.kind === "text" && Object.keys(text.schema).length === 1;
  const isPair = (number, text) =>
    number?.kind === "float" && text && (text.kind === "decimal" || isBare(text));
  return members.flatMap((member, n) => {
    const number = members[n - 1];
    if (isPair(member, members[n + 1])) return [];
    if (!isPair(number, member)) return [member];
    const decimal = plain("decimal", { ...number.schema, ...member.schema });
    const others = isBare(member) ? [number, member] : [];
    return [decimal, ...others.map((each) => ({ ...each, insteadOf: decimal }))];
  });
}

function union(schema, of, depth) {
  const options = schema.anyOf ?? schema.oneOf ?? schema.type.map((type) => ({ ...schema, type }));
  const tag = schema.discriminator?.propertyName;
  const tagged = (member) =>
    tag && member.names?.includes(tag)
      ? { ...member, required: [...member.required, tag] }
      : member;
  const shapes = options.map((option) => of(option, depth + 1));
  if (!shapes.length || shapes.some((shape) => shape.members === ANY.members))
    return { ...ANY, schema };
  const members = withDecimals(shapes).flatMap(membersOf).map(tagged);
  if (members.every(({ kind }) => kind === "choice" || kind === "none")) {
    const names = Object.assign({}, ...members.map((member) => member.schema["x-members"]));
    const values = members.flatMap((member) => member.values ?? [null]);
    return choice([...new Set(values)], { ...schema, "x-members": names }, "choice");
  }
  if (members.length > 1) return { ...plain("union", schema), members };
  return { ...members[0], schema: { ...members[0].schema, ...schema } };
}

/** A key is always a string, whatever it stands for. */
function keyShape(schema, of) {
  const shape = of(schema["x-keys"] ?? { type: "string", ...schema.propertyNames });
  if (shape.kind === "choice") return choice(shape.values.map(textOf), {}, shape.label);
  if (shape.kind === "union" || isGroup(shape)) return TEXT;
  const patterns = Object.keys(schema.patternProperties ?? {});
  return patterns.length === 1 && !schema.additionalProperties
    ? { ...shape, schema: { ...shape.schema, pattern: patterns[0] } }
    : shape;
}

function record(schema, of, name) {
  const { properties, required, additionalProperties, patternProperties = {} } = schema;
  const patterned = Object.values(patternProperties);
  const others = patterned.length === 1 ? patterned[0] : additionalProperties;
  return {
    ...plain(properties ? "object" : "dict", schema, (properties && name) ?? "object"),
    names: Object.keys(properties ?? {}),
    required: Array.isArray(required) ? required : [],
    part: (key) => of(own(properties, key) ?? others),
    keys: keyShape(schema, of),
    isOpen: patterned.length > 0 || Boolean(additionalProperties ?? !properties),
  };
}

function string(schema) {
  const { format, pattern } = schema;
  if (pattern?.startsWith(DECIMAL_PATTERN)) return plain("decimal", schema);
  if (FORMATS.includes(format)) return plain(format, schema);
  return /^uuid\d?$/.test(format) ? plain("uuid", schema) : plain("text", schema, format ?? "text");
}

function build(schema, of, depth) {
  const name = schema["x-class"] ?? schema.title;
  if (Object.hasOwn(schema, "const")) return choice([schema.const], schema, textOf(schema.const));
  if (schema.enum) return choice(schema.enum, schema, name ?? "choice");
  if (schema.anyOf || schema.oneOf || Array.isArray(schema.type))
    return depth < MAX_REFERENCES ? union(schema, of, depth) : ANY;
  switch (schema.type ?? (schema.properties && "object")) {
    case "null":
      return plain("none", schema);
    case "boolean":
      return { ...YES_NO, schema };
    case "integer":
      return plain("integer", schema);
    case "number":
      return plain("float", schema);
    case "string":
      return string(schema);
    case "object":
      return record(schema, of, name);
    case "array":
      return {
        ...plain(schema.prefixItems && !schema.items ? "tuple" : "list", schema),
        item: (index) => of(schema.prefixItems?.[index] ?? schema.items),
      };
    default:
      return { ...ANY, schema };
  }
}

export function shapeOf(root) {
  const known = new Map();
  function of(schema, depth = 0) {
    if (!known.has(schema)) known.set(schema, build(followed(schema, root), of, depth));
    return known.get(schema);
  }
  return of(root);
}
