// Shows old and new. Both are written as JSON, so that "1" and 1, or "" and null, look different.

import { h } from "./dom.js";
import { spelt, toJson } from "./schema-json.js";

/** In a text this long, the part that differs is marked. */
const MARKED_FROM_CHARS = 24;

/** A line break in a text is shown as its escape, and then made. */
const written = (value) =>
  toJson(value).replace(/\\./g, (escape) => (escape === "\\n" ? "\\n\n" : escape));

function marked(text, other) {
  const [mine, theirs] = [[...text], [...other]];
  const most = Math.min(mine.length, theirs.length);
  let [head, tail] = [0, 0];
  while (head < most && mine[head] === theirs[head]) head++;
  while (head + tail < most && mine.at(-1 - tail) === theirs.at(-1 - tail)) tail++;
  const piece = (from, to) => mine.slice(from, to).join("");
  const end = mine.length - tail;
  return [piece(0, head), end > head && h("mark", piece(head, end)), piece(end)];
}

function side(word, tone, value, other) {
  if (value === undefined) return null;
  const text = written(value);
  const isLongText =
    typeof value === "string" &&
    typeof other === "string" &&
    Math.max(value.length, other.length) >= MARKED_FROM_CHARS;
  return h(
    "dd",
    { "data-is": tone },
    h("span", word),
    h("code", isLongText ? marked(text, written(other)) : text),
  );
}

export function showChanges(changes) {
  if (!changes.length) return h("p.muted", "Nothing has changed.");
  const list = h("dl.form-changes");
  for (const { path, old, now } of changes)
    list.append(
      h(
        "",
        h("dt", h("bdi", spelt(path))),
        side(now === undefined ? "Removed" : "Old", "failed", old, now),
        side(old === undefined ? "Added" : "New", "completed", now, old),
      ),
    );
  return list;
}
