// Finds what differs between two JSON values.

import { isNest, own, same } from "./schema-json.js";
import { isRecord } from "./values.js";

/** How many items in a row may be added or removed before the rest are compared by position. */
const REACH = 200;

const likeness = (a, b) =>
  isNest(a) && isNest(b) ? Object.keys(a).filter((key) => same(a[key], b[key])).length : 0;

/** How far to skip in each list to come to the nearest item that both hold. */
function nextMatch(before, after, i, j) {
  for (let distance = 0; distance <= REACH; distance++)
    for (let skip = 0; skip <= distance; skip++)
      if (i + skip < before.length && before[i + skip] === after[j + distance - skip])
        return [skip, distance - skip];
  return null;
}

/** How far to skip in each list to come to the items that both end with. */
function untilSameEnd(before, after, i, j) {
  let [a, b] = [before.length, after.length];
  while (a > i && b > j && before[a - 1] === after[b - 1]) [a, b] = [a - 1, b - 1];
  return [a - i, b - j];
}

/** Pairs each of the `few` with the most alike of the `many`, in order. Both hold indexes. */
function pairUp(few, many, alike) {
  let from = 0;
  return few.map((index, n) => {
    const last = Math.min(many.length - few.length + n, from + REACH);
    let best = from;
    for (let at = from + 1; at <= last; at++)
      if (alike(index, many[at]) > alike(index, many[best])) best = at;
    from = best + 1;
    return [index, many[best]];
  });
}

/** For each item of `now`, its index in `old`, or undefined if it is new. */
export function origins(old, now) {
  const ids = new Map();
  const idOf = (item) => {
    const text = JSON.stringify(item);
    return ids.get(text) ?? ids.set(text, ids.size).get(text);
  };
  const [before, after] = [old.map(idOf), now.map(idOf)];
  const range = (from, length) => Array.from({ length }, (_, n) => from + n);
  const found = now.map(() => undefined);
  let [i, j] = [0, 0];
  while (i < old.length && j < now.length) {
    // Among repeated items, one that changed must not pass for one removed and one added.
    const inPlace = old.length - i === now.length - j && before[i + 1] === after[j + 1];
    if (before[i] === after[j] || inPlace) {
      found[j++] = i++;
      continue;
    }
    const [gone, come] = nextMatch(before, after, i, j) ?? untilSameEnd(before, after, i, j);
    const [olds, news] = [range(i, gone), range(j, come)];
    if (come <= gone)
      for (const [to, from] of pairUp(news, olds, (n, o) => likeness(old[o], now[n])))
        found[to] = from;
    else
      for (const [from, to] of pairUp(olds, news, (o, n) => likeness(old[o], now[n])))
        found[to] = from;
    [i, j] = [i + gone, j + come];
  }
  return found;
}

/** What is added or removed is one difference, whole. A removed item goes by its old index. */
export function differences(old, now, path = []) {
  if (same(old, now)) return [];
  if (isRecord(old) && isRecord(now))
    return [...new Set([...Object.keys(old), ...Object.keys(now)])].flatMap((key) =>
      differences(own(old, key), own(now, key), [...path, key]),
    );
  if (!Array.isArray(old) || !Array.isArray(now)) return [{ path, old, now }];
  const from = origins(old, now);
  const kept = new Set(from);
  return [
    ...old.flatMap((item, i) => (kept.has(i) ? [] : differences(item, undefined, [...path, i]))),
    ...now.flatMap((item, i) => differences(old[from[i]], item, [...path, i])),
  ];
}
