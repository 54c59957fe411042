// Walks a value along its shape. Whatever is as it was in the old value is left alone.

import { holds, isGroup } from "./schema.js";
import { origins } from "./schema-diff.js";
import { isNest, isNumber, own, same, scaled, textOf, toJson } from "./schema-json.js";
import { listed, problemWith, problemWithKey } from "./schema-limits.js";
import { isRecord } from "./values.js";

/** How far into a value to look for the member of a union that it belongs to. */
const [LOOK_LEVELS, LOOK_PARTS] = [3, 12];

export const BLANK = "Fill this in.";

/** Stands in for a part whose control has already reported that it cannot be read. */
export const UNREAD = Symbol("unread");

/** The member of a union that a person picked, by the list or object that came of it. */
export const picked = new WeakMap();

const isStray = (shape, key) => !shape.isOpen && !shape.names.includes(key);

/** How badly a value suits a shape. Fractions settle ties in favour of the narrower kind. */
function misfit(shape, value, levels) {
  if (shape.members) return Math.min(...shape.members.map((each) => misfit(each, value, levels)));
  if (!holds(shape, value)) return 1000;
  const { kind } = shape;
  if (!isGroup(shape)) {
    if (shape.insteadOf && kind === "text" && /^[-+]?[\d.,]+$/.test(value)) return 2;
    if (problemWith(shape, value)) return shape.values?.length === 1 ? 100 : 1;
    if (kind === "decimal") return isNumber(value) ? 0.002 : 0;
    return kind === "text" || kind === "float" ? 0.001 : 0;
  }
  let total = (problemWith(shape, value) ? 1 : 0) + (kind === "dict" ? 0.01 : 0);
  if (levels === 0) return total;
  const add = (part, item) => (total += Math.min(misfit(part, item, levels - 1), 100));
  if (Array.isArray(value)) {
    value.slice(0, LOOK_PARTS).forEach((item, index) => add(shape.item(index), item));
    return Math.min(total, 999);
  }
  total += shape.required.filter((name) => !Object.hasOwn(value, name)).length;
  const keys = Object.keys(value);
  for (const key of kind === "dict" ? keys.slice(0, LOOK_PARTS) : keys) {
    if (isStray(shape, key)) total += 2;
    else add(shape.part(key), value[key]);
  }
  return Math.min(total, 999);
}

/** The member that the value belongs to, or the shape itself if there is none. */
export function memberFor(shape, value) {
  if (!shape.members) return shape;
  if (shape.members.includes(picked.get(value))) return picked.get(value);
  const able = shape.members.filter((member) => holds(member, value));
  if (able.length < 2) return able[0] ?? shape;
  const misfits = able.map((member) => misfit(member, value, LOOK_LEVELS));
  return able[misfits.indexOf(Math.min(...misfits))];
}

/** The value's member, and the old value if that was of the same member. */
function narrowed(shape, value, old) {
  const member = memberFor(shape, value);
  const isAlike = old !== undefined && holds(member, old) && memberFor(shape, old) === member;
  return [member, isAlike ? old : undefined];
}

/** Each part of a list or an object, as its key, its shape, its value and its old value. */
function partsOf(shape, value, old) {
  if (isRecord(value))
    return Object.entries(value).map(([key, part]) => [key, shape.part(key), part, own(old, key)]);
  const from = old && shape.kind === "list" ? origins(old, value) : value.map((_, index) => index);
  return value.map((item, index) => [index, shape.item(index), item, old?.[from[index]]]);
}

function identity(shape, item) {
  const number = (isNumber(item) || shape.kind === "decimal") && item !== UNREAD && scaled(item);
  return number ? `${number.units}e${number.power}` : JSON.stringify(item);
}

function* repeats(parts, path) {
  const isKept = ([, , item, old]) => same(item, old);
  const seen = new Map();
  for (const part of [...parts.filter(isKept), ...parts.filter((each) => !isKept(each))]) {
    const [index, shape, item] = part;
    const id = identity(shape, item);
    if (id === undefined) continue;
    if (!seen.has(id)) seen.set(id, index);
    else if (!isKept(part))
      yield {
        path: [...path, index],
        message: `Item ${seen.get(id)} is the same. Each must differ.`,
      };
  }
}

function* keyProblems(shape, value, old, path) {
  for (const name of new Set(shape.required))
    if (!Object.hasOwn(value, name) && (!old || Object.hasOwn(old, name)))
      yield { path: [...path, name], message: BLANK };
  for (const key of Object.keys(value)) {
    if (shape.names.includes(key) || own(old, key) !== undefined) continue;
    const there = shape.names.length ? `The keys are ${listed(shape.names)}.` : "It takes no keys.";
    const message = shape.isOpen
      ? problemWithKey(shape.keys, key)
      : `There is no key ${toJson(key)} here. ${there}`;
    if (message) yield { path: [...path, key], message, isKey: true, isStray: !shape.isOpen };
  }
}

/** Yields `{ path, message }`, with `isKey` if the fault is in the last key and not its value. */
export function* problems(declared, value, before, path = []) {
  if (value === undefined) return yield { path, message: BLANK };
  if (value === UNREAD || same(value, before)) return;
  const [shape, old] = narrowed(declared, value, before);
  const message = problemWith(shape, value);
  if (message) yield { path, message };
  if (!isGroup(shape) || !holds(shape, value)) return;
  const parts = partsOf(shape, value, old);
  if (isRecord(value)) yield* keyProblems(shape, value, old, path);
  else if (shape.schema.uniqueItems) yield* repeats(parts, path);
  for (const [key, part, item, was] of parts)
    yield* problems(part, item, was === undefined ? part.schema.default : was, [...path, key]);
}

/** Puts each Decimal that was typed as a bare number in quotes, lest it be read as a float. */
export function withQuotedDecimals(declared, value, before) {
  if (same(value, before)) return before;
  const [shape, old] = narrowed(declared, value, before);
  if (isNumber(value)) return (shape.insteadOf ?? shape).kind === "decimal" ? textOf(value) : value;
  if (!isNest(value) || !isGroup(shape) || !holds(shape, value)) return value;
  const parts = partsOf(shape, value, old).map(([key, ...rest]) => [
    key,
    withQuotedDecimals(...rest),
  ]);
  return isRecord(value) ? Object.fromEntries(parts) : parts.map(([, item]) => item);
}
