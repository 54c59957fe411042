// Builds elements. A string always becomes a text node, and the page's policy forbids innerHTML.

// Marks that reorder or hide text are spelt out, so that a person decides on what is really there.
const UNSEEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\u202a-\u202e\u2066-\u2069]/g;
const spelt = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : String(child).replace(UNSEEN, spelt)));

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag || "div");
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

/** h("a.quiet", { href }, "text", child). Never pass data as the attributes or as a child object. */
export const h = (selector, ...rest) => build((tag) => document.createElement(tag), selector, rest);

export const svg = (selector, ...rest) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);

/** Replaces the children. Focus returns to the control with the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...nodes(children));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  return element;
}

export const badge = (status) => h("span.badge", { "data-is": status }, status.replace("_", " "));

export const notice = (tone, ...children) =>
  h(".notice", { "data-is": tone, role: tone === "failed" ? "alert" : "status" }, children);

export const heading = (title, below, beside) =>
  h(".heading", h("", h("h1", title), below), beside);

export const empty = (title, text) => h(".empty", h("strong", title), h("p", text));

export const panel = (title, ...children) => h("section.panel", h("h2", title), children);

export const runLink = (id) => h("a.id", { href: `#/runs/${encodeURIComponent(id)}` }, id);

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

/** Such as "ada, bo and cy". */
export const listed = (names, type = "conjunction") =>
  new Intl.ListFormat("en-GB", { type }).format(names);

export const table = (headers, body) =>
  h(
    "table",
    h(
      "thead",
      h(
        "tr",
        headers.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    body,
  );

/** A button that cannot be pressed again while its action runs, and keeps its focus meanwhile. */
export function button(selector, label, action) {
  const made = h(`button${selector}`, { type: "button", "data-key": label }, label);
  made.addEventListener("click", async ({ detail: clicks }) => {
    // The second half of a double click may land on a button that has just taken another's place.
    if (made.ariaDisabled === "true" || clicks > 1) return;
    made.ariaDisabled = "true";
    try {
      await action();
    } catch (error) {
      if (!["AbortError", "Invalid"].includes(error.name)) toast(error.message, "failed");
    } finally {
      made.ariaDisabled = null;
    }
  });
  return made;
}

export function toast(text, tone = "completed") {
  const made = h(".notice", { "data-is": tone }, text);
  document.getElementById("toasts").replaceChildren(made);
  setTimeout(() => made.remove(), tone === "failed" ? 12_000 : 4_000);
}

/** Perdure's reasons name commands between backticks. */
export const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export const labelled = (label, control) => h("label.field", h("span", label), control);

export const select = (name, options, chosen) =>
  h(
    "select",
    { name },
    Object.entries(options).map(([value, text]) =>
      h("option", { value, selected: value === chosen }, text),
    ),
  );

/** An element that is drawn again only if its data change, so that a selection or a focus stays. */
export function region(selector, draw, attributes = {}) {
  const element = h(selector, attributes);
  let drawn;
  const update = (...data) => {
    const text = JSON.stringify(data);
    if (text !== drawn) fill(element, draw(...data));
    drawn = text;
  };
  return { element, update };
}
