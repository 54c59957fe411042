// The editors of lists, tuples, dicts and objects. form-field.js says what an editor is.

import { count, h } from "./dom.js";
import { link, Name, SILENT } from "./form-frame.js";
import { rowsOf } from "./form-rows.js";
import { BLANK, UNREAD } from "./schema-check.js";
import { own, same, textOf } from "./schema-json.js";

const NO_KEY_YET = "(new)";
const NOT_IN_SCHEMA = "The schema has no such field.";

function present(value, field, reader) {
  if (value === undefined) reader.report(field, BLANK);
  return value === undefined ? UNREAD : value;
}

const filled = (field, reader) => present(field.read(reader), field, reader);

const rowValue = (row, reader) => (row.field ? filled(row.field, reader) : row.value);

function listEditor(owner, shape, given = []) {
  const rows = given.map((value, key) => ({ key, value }));
  const { element, find } = rowsOf(owner, rows, {
    noun: "item",
    draw(row) {
      row.field = owner.child(shape.item(row.key), row.value, new Name(row.key, owner.name));
      row.element = row.field.element;
    },
    renumber(row, index) {
      if (row.key !== index) row.field?.name.rename(index);
      row.key = index;
    },
  });
  return {
    element,
    part: (index) => find(index)?.field,
    read: (reader) => rows.map((row) => rowValue(row, reader)),
  };
}

function tupleEditor(owner, shape, given) {
  const fields = shape.schema.prefixItems.map((_, index) => {
    const part = shape.item(index);
    return owner.child(
      part,
      given ? given[index] : part.schema.default,
      new Name(index, owner.name),
      {
        help: part.schema.description,
        mayStayOut: given?.length <= index,
      },
    );
  });
  const readAll = (reader) => fields.map((field) => field.read(reader));
  const first = !given && readAll(SILENT);
  return {
    element: fields.map((field) => field.element),
    part: (index) => fields[index],
    read(reader) {
      const items = readAll(reader);
      // JSON cannot hold a blank item, but it can leave out a tuple that nobody has begun.
      if (reader.isDraft && items.includes(undefined) && same(items, first)) return undefined;
      const last = items.findLastIndex((item) => item !== undefined);
      const length = Math.max(last + 1, given?.length ?? shape.schema.minItems ?? 0);
      return items.slice(0, length).map((item, index) => present(item, fields[index], reader));
    },
  };
}

/** The keys that the shape does not name: all of a dict's, and an object's extra ones. */
function entriesEditor(owner, shape, given) {
  const rows = Object.entries(given ?? {})
    .filter(([key]) => !shape.names.includes(key))
    .map(([key, value]) => ({ key, value }));

  function keyOf(row, reader) {
    const key = row.keyField ? filled(row.keyField, reader) : row.key;
    return key === UNREAD ? key : textOf(key);
  }

  function draw(row) {
    const name = new Name(
      row.key ?? NO_KEY_YET,
      shape.kind === "dict" && !owner.isRoot ? owner.name : null,
    );
    row.field = owner.child(shape.part(row.key), row.value, name, {
      help: !shape.isOpen && NOT_IN_SCHEMA,
    });
    row.element = row.field.element;
    if (!shape.isOpen) return;
    row.keyField = owner.child(shape.keys, row.key, new Name("key"), { isKey: true });
    row.keyField.element.addEventListener("input", () => {
      const key = keyOf(row, SILENT);
      row.key = key === UNREAD ? undefined : key;
      name.rename(row.key ?? NO_KEY_YET);
    });
    row.element = h(".form-entry", row.keyField.element, row.field.element);
  }

  const { element, find } = rowsOf(owner, rows, { noun: "key", draw, isFixed: !shape.isOpen });
  return {
    element: (shape.isOpen || rows.length > 0) && element,
    part: (key, isKey) => (isKey && find(key)?.keyField) || find(key)?.field,
    read(reader) {
      const holders = new Map(shape.names.map((name) => [name, null]));
      return rows.flatMap((row) => {
        const [key, value] = [keyOf(row, reader), rowValue(row, reader)];
        if (key === UNREAD) return [];
        if (holders.has(key))
          reader.report(row.keyField ?? holders.get(key).keyField, "This key is there already.");
        holders.set(key, row);
        return [[key, value]];
      });
    },
  };
}

function property(owner, shape, key, given, isChosen) {
  const part = shape.part(key);
  const isRequired = shape.required.includes(key);
  const had = own(given, key) !== undefined;
  // A constant tells the members of a union apart, so it is sent even if it is the default.
  const isSent = !given && (isRequired || (isChosen && part.values?.length === 1));
  const start = had ? given[key] : part.schema.default;
  const field = owner.child(part, start, new Name(key), {
    help: part.schema.description,
    mayStayOut: !had && !isSent,
    isOptional: !had && !isRequired,
  });
  function read(reader) {
    const value = had ? filled(field, reader) : field.read(reader);
    const isLeftOut = value === undefined || (!had && !isSent && same(value, start));
    return isLeftOut ? [] : [[key, value]];
  }
  return { field, read };
}

function recordEditor(owner, shape, given, { isChosen }) {
  const named = new Map(
    shape.names.map((key) => [key, property(owner, shape, key, given, isChosen)]),
  );
  const others = entriesEditor(owner, shape, given);
  return {
    element: [[...named.values()].map(({ field }) => field.element), others.element],
    part: (key, isKey) => named.get(key)?.field ?? others.part(key, isKey),
    read(reader) {
      const entries = [...named.values(), others].flatMap((each) => each.read(reader));
      if (!given || shape.kind === "dict") return Object.fromEntries(entries);
      const places = new Map(Object.keys(given).map((key, place) => [key, place]));
      const placeOf = ([key]) => places.get(key) ?? places.size;
      return Object.fromEntries(entries.sort((a, b) => placeOf(a) - placeOf(b)));
    },
  };
}

const EDITORS = { list: listEditor, tuple: tupleEditor, object: recordEditor, dict: recordEditor };

/** A group that `isFolded` is a button, until it is pressed or one of its parts is asked for. */
export function groupEditor(owner, shape, given, options) {
  const element = h(".form-group");
  let editor;
  function open() {
    editor = EDITORS[shape.kind](owner, shape, given, options);
    element.replaceChildren(...[editor.element].flat(Infinity).filter(Boolean));
  }
  function unfold() {
    owner.unfold();
    open();
  }
  if (options.isFolded) {
    const size = count(Object.keys(given ?? shape.names ?? []).length, shape.item ? "item" : "key");
    const show = link(`Show ${size}`, () => (unfold(), owner.focusWithin(element)));
    element.append(owner.name.label(show, (name) => `Show ${size} of ${name}`));
  } else open();
  return {
    element,
    part(key, isKey) {
      if (!editor) unfold();
      return editor.part(key, isKey);
    },
    read(reader) {
      const value = editor ? editor.read(reader) : given;
      return same(value, given) ? given : value;
    },
  };
}
