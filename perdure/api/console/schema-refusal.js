// Finds the parts of a value that a refusal from the server is about.

import { holds, isGroup } from "./schema.js";
import { memberFor } from "./schema-check.js";
import { own } from "./schema-json.js";

const COMPLAINT = /field '(.*?)': (.*?)(?=; field '|; and \d+ more|$)/gs;

/** The key that the steps begin with, and how many it takes, since a key may hold dots. */
function keyAt(shape, value, steps) {
  if (!isGroup(shape) || !holds(shape, value)) return null;
  if (Array.isArray(value))
    return /^\d+$/.test(steps[0]) && steps[0] < value.length ? [steps[0], 1] : null;
  for (let length = steps.length; length > 0; length--) {
    const key = steps.slice(0, length).join(".");
    if (shape.names.includes(key) || Object.hasOwn(value, key)) return [key, length];
  }
  return null;
}

/** How many steps the name of a union's member takes. It may be "list[shop.Line]". */
function nameLength(steps) {
  let open = 0;
  const last = steps.findIndex(
    (step) => (open += step.split("[").length - step.split("]").length) <= 0,
  );
  return last < 0 ? steps.length : last + 1;
}

/** Follows the steps as far as they go. Gives the path, and the steps that are left. */
function follow(declared, value, steps, path = []) {
  if (!steps.length || steps[0] === "[key]") return { path, rest: [], isKey: steps.length > 0 };
  const shape = memberFor(declared, value);
  const into = (from) => {
    const [key, length] = keyAt(shape, value, from) ?? [];
    if (key === undefined) return { path, rest: from };
    const [part, item] = Array.isArray(value)
      ? [shape.item(+key), value[key]]
      : [shape.part(key), own(value, key)];
    return follow(part, item, from.slice(length), [...path, key]);
  };
  const direct = into(steps);
  const isOther = (member) =>
    member !== shape &&
    member.label !== shape.label &&
    member.kind === "object" &&
    member.label === steps[0];
  if (!direct.rest.length || !declared.members || declared.members.some(isOther)) return direct;
  const named = into(steps.slice(nameLength(steps)));
  return named.rest.length < direct.rest.length ? named : direct;
}

/** Gives `{ path, message, isKey }` for each complaint that is about a part of the value. */
export function complaints(refusal, shape, value) {
  return [...refusal.matchAll(COMPLAINT)].flatMap(([, dotted, message]) => {
    const steps = dotted.split(".");
    const tries = steps.map((_, skipped) => follow(shape, value, steps.slice(skipped)));
    const inside = tries.filter(({ path }) => path.length > 0);
    const found = inside.find(({ rest }) => !rest.length) ?? inside[0];
    if (!found) return isGroup(memberFor(shape, value)) ? [] : [{ path: [], message }];
    const { path, rest, isKey } = found;
    return [{ path, isKey, message: rest.length ? `${rest.join(".")}: ${message}` : message }];
  });
}
