// The rows of a list or a dict. A row that nobody has looked at is not drawn.

import { count, h } from "./dom.js";
import { changed, link } from "./form-frame.js";

const PAGE_ROWS = 20;

/**
 * A row is `{ key, value }`, where a list's key is the index. `draw(row)` gives it a `field` and an
 * `element`. `noun` is what a row is called, and `isFixed` rows cannot be added or removed.
 */
export function rowsOf(owner, rows, { draw, noun, isFixed, renumber }) {
  const list = h(".form-rows");
  const adding = noun === "item" ? "Add an item" : "Add a key";
  const add = owner.name.label(link(adding, append), (name) => `${adding} to ${name}`);

  function drawn(row) {
    if (row.element) return row;
    draw(row);
    const remove = link("Remove", () => drop(row));
    if (!isFixed) row.field.tools.append(row.field.name.label(remove, (name) => `Remove ${name}`));
    return row;
  }

  function drawPage(from) {
    for (const [n, row] of rows.slice(from, from + PAGE_ROWS).entries())
      if (n === 0 || owner.room.hasSome) drawn(row);
  }

  function reveal(row) {
    if (row && !row.element) {
      owner.room.renew();
      drawn(row);
      render();
    }
    return row;
  }

  const find = (key) => reveal(rows.find((row) => String(row.key) === String(key)));
  const focus = (row) => (row.keyField ?? row.field).focus();

  function finder() {
    const input = h("input", { placeholder: noun === "item" ? "Go to index" : "Go to key" });
    input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return input.setCustomValidity("");
      event.preventDefault();
      const row = find(input.value);
      if (row) return row.field.focus();
      input.setCustomValidity(`There is no such ${noun}.`);
      input.reportValidity();
    });
    return owner.name.label(input, (name) => `${input.placeholder} in ${name}`);
  }

  function gap(from, length) {
    const more = link("Show more", () => {
      owner.room.renew();
      drawPage(from);
      render();
      focus(rows[from]);
    });
    return h(
      ".form-gap",
      h("span", `${count(length, noun)} not shown`),
      owner.name.label(more, (name) => `Show more of ${name}`),
      length > PAGE_ROWS && finder(),
    );
  }

  function render() {
    const parts = [];
    for (let at = 0; at < rows.length;) {
      const from = at;
      while (at < rows.length && !rows[at].element) at++;
      parts.push(at > from ? gap(from, at - from) : rows[at++].element);
    }
    list.replaceChildren(...parts);
  }

  function append() {
    const row = { key: renumber ? rows.length : undefined };
    rows.push(row);
    focus(reveal(row));
    changed(list);
  }

  function drop(row) {
    const at = rows.indexOf(row);
    rows.splice(at, 1);
    if (renumber) rows.forEach(renumber);
    const next = reveal(rows[at]);
    render();
    next ? focus(next) : add.focus();
    changed(list);
  }

  drawPage(0);
  render();
  return { element: [list, !isFixed && add], find };
}
