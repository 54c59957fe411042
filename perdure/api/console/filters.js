// The filters above a list. The address holds them, so that a search can be linked to.

import { query } from "./api.js";
import { h } from "./dom.js";

const TYPING_MS = 250;

export const textFilter = (parameters, name, more = {}) =>
  h("input", { name, value: parameters.get(name), autocomplete: "off", ...more });

/** `changed` is called once the person has stopped typing. `values()` gives them by name. */
export function filters(section, controls, changed) {
  const values = () => Object.fromEntries(new FormData(element));
  let timer;
  const apply = () => {
    if (!element.isConnected) return;
    history.replaceState(null, "", `#/${section}${query(values())}`);
    changed();
  };
  const element = h(
    "form.filters",
    {
      role: "search",
      onsubmit: (event) => event.preventDefault(),
      oninput: () => (clearTimeout(timer), (timer = setTimeout(apply, TYPING_MS))),
    },
    controls,
  );
  return { element, values };
}
