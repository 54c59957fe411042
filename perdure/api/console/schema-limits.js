// What is wrong with one value, leaving its parts aside. The server has the last word, so a limit
// that a browser might judge otherwise than pydantic is not checked here.

import { count } from "./dom.js";
import { holds, membersOf } from "./schema.js";
import { inOneUnit, isNumber, same, scaled, textOf, toJson } from "./schema-json.js";
import { attempt, durationInWords, micros, TYPED, zoneOf } from "./schema-text.js";

const MAX_LISTED = 30;
/** JavaScript backtracks, so a repeat within a repeat may never end on a longer text. */
const MAX_BACKTRACKED_CHARS = 20;

const BOUNDS = [
  ["minimum", "ge", "at least", (a, b) => a >= b],
  ["exclusiveMinimum", "gt", "more than", (a, b) => a > b],
  ["maximum", "le", "at most", (a, b) => a <= b],
  ["exclusiveMaximum", "lt", "less than", (a, b) => a < b],
];
const NOUNS = {
  text: "text",
  none: "null",
  list: "a list",
  object: "an object",
  dict: "an object",
};

export function listed(texts) {
  const more = texts.length - MAX_LISTED;
  return texts.slice(0, MAX_LISTED).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function nounOf({ kind, values, schema }) {
  if (kind === "choice")
    return `${values.length > 1 ? "one of " : ""}${listed(values.map(toJson))}`;
  if (kind === "tuple") return `a list of ${count(schema.prefixItems.length, "item")}`;
  return NOUNS[kind] ?? TYPED[kind].noun;
}

const mustBe = (shape) => `Must be ${[...new Set(membersOf(shape).map(nounOf))].join(" or ")}.`;

function size(length, least, most, noun) {
  if (length < least) return `Needs at least ${count(least, noun)}.`;
  if (length > most) return `Takes at most ${count(most, noun)}, and has ${length}.`;
}

function digits({ max_digits: most, decimal_places: places }, value) {
  const { units, power } = scaled(value);
  if (units === 0n) return;
  const after = Math.max(0, -power);
  const before = Math.max(0, String(units).replace("-", "").length + power);
  if (after > places) return `Takes at most ${count(places, "digit")} after the point.`;
  if (before + after > most) return `Takes at most ${count(most, "digit")}.`;
  if (before > most - places)
    return `Takes at most ${count(most - places, "digit")} before the point.`;
}

function number({ kind, schema }, value) {
  for (const [keyword, , words, within] of BOUNDS) {
    const pair = isNumber(schema[keyword]) && inOneUnit(value, schema[keyword]);
    if (pair && !within(...pair)) return `Must be ${words} ${textOf(schema[keyword])}.`;
  }
  const pair = kind !== "float" && schema.multipleOf && inOneUnit(value, schema.multipleOf);
  if (pair && pair[1] && pair[0] % pair[1])
    return `Must be a multiple of ${textOf(schema.multipleOf)}.`;
  if (kind === "decimal") return digits(schema, value);
}

function matches(pattern, text) {
  // These classes take in all of Unicode on the server, and only ASCII here.
  if (/\\[wdb]/i.test(pattern) && /[^\0-\x7f]/.test(text)) return true;
  if (/[+*}?]\)+[+*{]/.test(pattern) && text.length > MAX_BACKTRACKED_CHARS) return true;
  const hex = (_, mark) => `\\x${mark.charCodeAt(0).toString(16)}`;
  try {
    return new RegExp(pattern.replace(/\\([ -/:-@[-`{-~])/g, hex), "u").test(text);
  } catch {
    return true;
  }
}

function text({ schema }, value) {
  const { minLength, maxLength, pattern, format } = schema;
  const length = format === "binary" ? new TextEncoder().encode(value).length : [...value].length;
  const problem = size(length, minLength, maxLength, format === "binary" ? "byte" : "character");
  if (problem) return problem;
  if (pattern && !matches(pattern, value)) return `Must match the pattern ${pattern}`;
  if (format === "uri" && !URL.canParse(value)) return "Enter a URL, such as https://example.com.";
  if (format === "email" && !/.@./.test(value)) return "Enter an email address.";
}

function zone({ schema }, value) {
  const wanted = schema["x-limits"]?.tz_constraint;
  if (wanted === "naive" && zoneOf(value)) return "Leave out the time zone.";
  if (wanted && wanted !== "naive" && !zoneOf(value))
    return "Add a time zone: Z for UTC, or an offset such as +02:00.";
}

function duration({ schema }, value) {
  for (const [, keyword, words, within] of BOUNDS) {
    const bound = schema["x-limits"]?.[keyword];
    if (bound && !within(micros(value), attempt(micros, bound).value ?? micros(value)))
      return `Must be ${words} ${durationInWords(bound)}.`;
  }
}

function uuid({ schema }, value) {
  const version = schema.format.slice("uuid".length);
  if (version && value[14] !== version) return `Must be a UUID of version ${version}.`;
}

const items = ({ schema }, value) => size(value.length, schema.minItems, schema.maxItems, "item");

const keys = ({ schema }, value) =>
  size(Object.keys(value).length, schema.minProperties, schema.maxProperties, "key");

const LIMITS = {
  choice: (shape, value) => (shape.values.some((v) => same(v, value)) ? undefined : mustBe(shape)),
  text,
  integer: number,
  float: number,
  decimal: number,
  "date-time": zone,
  duration,
  uuid,
  list: items,
  tuple: items,
  dict: keys,
  object: keys,
};

function typedProblem(shape, text) {
  const { value, problem } = attempt(TYPED[shape.kind].read, text);
  return problem ?? LIMITS[shape.kind]?.(shape, value);
}

/** A sentence for the person, or undefined if the value will do. */
export function problemWith(shape, value) {
  if (!holds(shape, value)) return mustBe(shape);
  return TYPED[shape.kind]
    ? typedProblem(shape, textOf(value))
    : LIMITS[shape.kind]?.(shape, value);
}

export const problemWithKey = (shape, key) =>
  TYPED[shape.kind] ? typedProblem(shape, key) : problemWith(shape, key);
