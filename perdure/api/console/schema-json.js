// JSON values with exact numbers. A number that JavaScript would change is a JSON.rawJSON object.

import { isRecord } from "./values.js";

const MAX_DEPTH = 200;
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s"[\]{},:]+/g;
const INVISIBLE = /(?![ \n])[\p{Cc}\p{Cf}\p{Z}]/gu;

export const NO_RAW_JSON = "This browser cannot keep every digit of this number. Use a newer one.";

/** Text that does not stand for a value. The message tells the person what to write. */
export class Unreadable extends Error {}

export const own = (record, key) =>
  isRecord(record) && Object.hasOwn(record, key) ? record[key] : undefined;

export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

export const isNest = (value) => Array.isArray(value) || isRecord(value);

/** A string as it is, and a number as its digits. */
export const textOf = (value) => (JSON.isRawJSON?.(value) ? value.rawJSON : String(value));

/** The number that is written as `literal`, and goes out as just that. */
export function exact(literal) {
  const number = Number(literal);
  const isLarge = Number.isInteger(number) && !Number.isSafeInteger(number);
  if (String(number) === literal && !isLarge) return number;
  if (!JSON.rawJSON) throw new Unreadable(NO_RAW_JSON);
  return JSON.rawJSON(literal);
}

export function same(a, b) {
  if (a === b) return true;
  if (isNumber(a)) return isNumber(b) && textOf(a) === textOf(b);
  if (Array.isArray(a))
    return Array.isArray(b) && a.length === b.length && a.every((item, i) => same(item, b[i]));
  if (!isRecord(a) || !isRecord(b)) return false;
  const keys = Object.keys(a);
  return keys.length === Object.keys(b).length && keys.every((key) => same(a[key], own(b, key)));
}

/** The characters in a text that take no room, or pass for a space. */
export const invisibleIn = (text) => [...new Set(text.match(INVISIBLE))];

/** Writes each invisible character as JSON's escape for it. */
export const spelt = (text) =>
  text.replace(INVISIBLE, (mark) =>
    mark.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`),
  );

export const toJson = (value) => spelt(JSON.stringify(value, null, 2));

/** JSON.parse, but every number keeps its digits and a key that is given twice is refused. */
export function fromJson(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Unreadable(`This is not JSON. ${error.message}`);
  }
  const tokens = text.match(TOKEN);
  let at = 0;
  function next(depth) {
    if (depth > MAX_DEPTH) throw new Unreadable(`This is nested more than ${MAX_DEPTH} deep.`);
    const token = tokens[at++];
    if (token !== "[" && token !== "{")
      return /^[-\d]/.test(token) ? exact(token) : JSON.parse(token);
    const parts = new Map();
    while (tokens[at] !== "]" && tokens[at] !== "}") {
      const key = token === "[" ? parts.size : JSON.parse(tokens[at++]);
      if (parts.has(key)) throw new Unreadable(`The key ${toJson(key)} is given twice.`);
      parts.set(key, next(depth + 1));
    }
    at++;
    return token === "[" ? [...parts.values()] : Object.fromEntries(parts);
  }
  return next(0);
}

/** A number as `units` times ten to the `power`, with no zeros at the end of the units. */
export function scaled(number) {
  const [, sign, whole, fraction = "", exponent = 0] =
    /^([-+]?)(\d*)(?:\.(\d*))?(?:e([-+]?\d{1,4}))?$/i.exec(textOf(number)) ?? [];
  if (!whole && !fraction) return null;
  const digits = whole + fraction;
  let end = digits.length;
  while (digits[end - 1] === "0") end--;
  if (end === 0) return { units: 0n, power: 0 };
  return {
    units: BigInt(sign + digits.slice(0, end)),
    power: Number(exponent) + whole.length - end,
  };
}

/** Two numbers as BigInts in one unit, or null if either is not a finite number. */
export function inOneUnit(...numbers) {
  const parts = numbers.map(scaled);
  if (parts.includes(null)) return null;
  const least = Math.min(...parts.map(({ power }) => power));
  return parts.map(({ units, power }) => units * 10n ** BigInt(power - least));
}

/** The paths of the integers that a browser without JSON.rawJSON has rounded on arrival. */
export function roundedIn(value, path = []) {
  if (JSON.rawJSON) return [];
  if (!isNest(value)) return Number.isInteger(value) && !Number.isSafeInteger(value) ? [path] : [];
  return Object.entries(value).flatMap(([key, part]) => roundedIn(part, [...path, key]));
}
