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
  h("p.notice", { "data-is": tone, role: tone === "failed" ? "alert" : "status" }, children);

export const empty = (title, text) => h(".empty", h("strong", title), h("p", text));

export const panel = (title, ...children) => h("section.panel", h("h2", title), children);

export const runLink = (id) => h("a.id", { href: `#/runs/${encodeURIComponent(id)}` }, id);

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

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
  made.addEventListener("click", async () => {
    if (made.ariaDisabled === "true") return;
    made.ariaDisabled = "true";
    try {
      await action();
    } catch (error) {
      if (error.name !== "AbortError") toast(error.message, "failed");
    } finally {
      made.ariaDisabled = null;
    }
  });
  return made;
}

export function toast(text, tone = "completed") {
  const made = h("p.notice", { "data-is": tone }, text);
  document.getElementById("toasts").replaceChildren(made);
  setTimeout(() => made.remove(), tone === "failed" ? 12_000 : 4_000);
}

const RELATIVE = new Intl.RelativeTimeFormat("en");
const UNITS = [
  ["day", 86_400],
  ["hour", 3_600],
  ["minute", 60],
];

function relative(moment) {
  const seconds = (new Date(moment) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, each]) => Math.abs(seconds) >= each) ?? [];
  if (unit) return RELATIVE.format(Math.round(seconds / size), unit);
  return seconds > 2 ? "in under a minute" : "just now";
}

export const when = (moment) =>
  h("time.ago", { datetime: moment, title: new Date(moment).toLocaleString() }, relative(moment));

setInterval(() => {
  for (const time of document.querySelectorAll("time.ago"))
    time.textContent = relative(time.dateTime);
}, 15_000);
