// Works a form from inside the page, through its controls alone. forms_models.py writes the plans.

import { parse } from "./api.js";
import { form, Invalid, showChanges } from "./form.js";
import { fromJson } from "./schema-json.js";

const stage = document.getElementById("stage");
let drawn;

const all = (element, selector) => [...element.querySelectorAll(`:scope > ${selector}`)];
const one = (element, selector) => all(element, selector)[0];
const named = (element, text) =>
  [...element.querySelectorAll("button")].find((button) => button.textContent.startsWith(text));

function set(control, value) {
  control.value = value;
  for (const type of ["input", "change"]) control.dispatchEvent(new Event(type, { bubbles: true }));
}

function select(control, text) {
  const option = [...control.options].find((each) => each.textContent === text);
  if (!option) throw new Error(`No option ${text} in ${control.innerText}`);
  set(control, option.value);
}

function unfold(element) {
  for (let button; (button = named(element, "Show "));) button.click();
}

/** Removes rows from the front, or adds some at the end, until there are `length`. */
function rows(group, length) {
  const now = () => all(group, ".form-rows > *");
  while (now().length > length) {
    const [row] = now();
    const field = row.matches(".form-entry") ? row.lastChild : row;
    named(field, "Remove").click();
  }
  for (let n = now().length; n < length; n++) one(group, "button").click();
  return now();
}

function follow(field, plan) {
  const chooser = one(field, ".form-tools > select");
  const box = one(field, ".form-tools input");
  if (chooser) select(chooser, plan.kind);
  const control = one(field, ".form-body > :is(input, textarea, select)");
  const group = one(field, ".form-body > .form-group");
  if (group) unfold(group);
  if (plan.kind === "none") {
    if (box) box.checked || box.click();
    else if (!chooser) select(control, "none");
  } else if ("option" in plan) select(control, plan.option);
  else if ("text" in plan) {
    set(control, plan.text);
    const offer = named(field, "Use empty text");
    if (offer && !offer.hidden) offer.click();
  } else if (plan.kind === "list")
    rows(group, plan.items.length).forEach((row, n) => follow(row, plan.items[n]));
  else if (plan.kind === "tuple")
    all(group, ".form-field").forEach((item, n) => follow(item, plan.items[n]));
  else if (plan.entries)
    rows(group, plan.entries.length).forEach((row, n) =>
      plan.entries[n].forEach((part, side) => follow(row.children[side], part)),
    );
  else
    for (const [name, part] of plan.fields) {
      const isIt = (each) => one(each, ":is(label, legend)").textContent === name;
      follow(all(group, ".form-field").find(isIt), part);
    }
}

function nameOf(control) {
  const title =
    control.labels?.[0] ??
    document.getElementById(control.getAttribute("aria-labelledby")) ??
    one(control, "legend");
  return control.ariaLabel ?? title?.textContent ?? "";
}

const driver = {
  draw(schema, text, read = parse) {
    drawn = form(read(schema), text === null ? undefined : read(text));
    stage.replaceChildren(drawn.element);
  },
  ask(method, ...given) {
    try {
      return JSON.stringify(drawn[method](...given));
    } catch (error) {
      if (error instanceof Invalid) return null;
      throw error;
    }
  },
  errors: () =>
    Object.fromEntries(
      [...stage.querySelectorAll('[aria-invalid="true"]')].map((control) => [
        nameOf(control),
        document.getElementById(control.getAttribute("aria-describedby").split(" ")[0]).innerText,
      ]),
    ),
  showChanges: () => stage.append(showChanges(drawn.changes())),
  toggle() {
    const button = named(stage, "Edit as");
    const before = button.textContent;
    button.click();
    if (button.textContent === before) throw new Error(JSON.stringify(driver.errors()));
  },

  /** What a form of each schema makes of each text, typed into its one control. */
  typed: (cases) =>
    cases.map(([schema, text]) => {
      driver.draw(schema, null);
      set(stage.querySelector(".form-body > :is(input, textarea)"), text);
      return driver.ask("read") ?? Object.values(driver.errors()).join();
    }),

  /** Fills a form in, and reads it: at once, as JSON, and as a form again. */
  filled(schema, text, plan) {
    driver.draw(schema, text);
    follow(stage.querySelector(".form-field"), JSON.parse(plan));
    const [edits, errors] = [driver.ask("edits"), driver.errors()];
    return { edits, errors, reads: driver.ask("read") === null ? [null] : driver.readings() };
  },

  /** Unlike `parse`, `fromJson` keeps 1.0 apart from 1. */
  untouched(schema, text) {
    driver.draw(schema, text, fromJson);
    const folded = driver.ask("read");
    unfold(stage);
    const [edits, changes] = [driver.ask("edits"), driver.ask("changes")];
    return { edits, changes, reads: [folded, ...driver.readings()] };
  },

  pasted(schema, text, json) {
    driver.draw(schema, text);
    driver.toggle();
    set(stage.querySelector("textarea"), json);
    return { read: driver.ask("read"), errors: driver.errors() };
  },

  readings: () =>
    [0, 1, 2].map((n) => {
      if (n) driver.toggle();
      return driver.ask("read");
    }),
};

window.driver = driver;
