// A modal dialog. There is one at a time.

import { button, fill, h } from "./dom.js";

/** `show(content, ...buttons)` replaces what it holds. */
export function openDialog(title, { wide = false, about = null } = {}) {
  const [body, actions] = [h(".body", { tabindex: -1 }), h(".actions")];
  const element = h(
    wide ? "dialog.panel.wide" : "dialog.panel",
    { onclose: () => element.remove(), "aria-labelledby": "dialog-title" },
    h("h2", { id: "dialog-title" }, title),
    about && h("p.muted.about", about),
    body,
    actions,
  );
  const close = () => element.close();
  document.querySelector("dialog")?.close();
  document.body.appendChild(element).showModal();
  return {
    element,
    close,
    show(content, ...buttons) {
      fill(body, content);
      fill(actions, button("", "Close", close), buttons);
      body.focus(); // Never a button, which a key that is still held down would press.
    },
  };
}

/** One choice of several, each with what it will do. `read()` throws if none is chosen. */
export function choice(question, options) {
  const name = `choice-${++choices}`;
  const problem = h("p.problem", { role: "alert" });
  const element = h(
    "fieldset.choice",
    { onchange: () => fill(problem) },
    h("legend", question),
    Object.entries(options).map(([value, [label, consequence]]) =>
      h(
        "label",
        h("input", { type: "radio", name, value }),
        h("span", h("strong", label), " ", h("span.muted", consequence)),
      ),
    ),
    problem,
  );
  const value = () => element.querySelector(":checked")?.value;
  return {
    element,
    value,
    read() {
      if (value()) return value();
      fill(problem, "Choose an answer.");
      element.querySelector("input").focus();
      throw Object.assign(new Error("Choose an answer."), { name: "Invalid" });
    },
  };
}
let choices = 0;
