// The page that starts a run.

import { get } from "./api.js";
import { Command, controlsOf } from "./command.js";
import { button, fill, h, heading, labelled, notice } from "./dom.js";
import { form } from "./form.js";
import { formFrom } from "./form-source.js";

const LABELS = { type: "object", additionalProperties: { type: "string" } };
const OPTIONS = {
  type: "object",
  properties: {
    id: { type: "string", description: "The same id and input give the same run." },
    labels: LABELS,
  },
};

const BY_A_RUN =
  "The API lacks this strategy's code, so the form is that of a recent run. A newer worker may fill in other defaults.";

/** The strategies of the API and of recent runs, and then those of the API alone. */
async function knownStrategies(signal) {
  const [own, recent] = await Promise.all([
    get("strategies", {}, signal),
    get("runs", { limit: 100 }, signal),
  ]);
  const targets = own.items.map(({ name }) => name);
  return [[...new Set([...targets, ...recent.items.map((run) => run.strategy)])].sort(), targets];
}

export async function startPage(parameters, signal) {
  const [names, own] = await knownStrategies(signal);
  const name = h("input", {
    list: "strategies",
    autocomplete: "off",
    value: parameters.get("strategy") ?? (names.length === 1 && names[0]),
    onchange: () => choose(),
    oninput: () => names.includes(name.value) && choose(),
  });
  const [fields, options] = [h(".stack"), form(OPTIONS, undefined, { label: "Options" })];
  const command = new Command().watch(({ state, answer }) => {
    if (state === "accepted" && !signal.aborted)
      location.hash = `#/runs/${encodeURIComponent(answer.id)}`;
  });
  let [chosen, input] = [null, null];

  async function choose() {
    const strategy = name.value.trim();
    if (strategy === chosen) return;
    [chosen, input] = [strategy, null];
    fill(fields);
    if (!strategy) return;
    const path = `strategies/${encodeURIComponent(strategy)}/forms/start`;
    const given = await formFrom(path, {}, "Input").catch((error) => error);
    if (strategy !== chosen) return;
    if (given instanceof Error) {
      chosen = null;
      return fill(fields, notice("failed", given.message));
    }
    input = given;
    const start = async () => {
      const body = { strategy, input: input.read(), ...options.read() };
      // A default that is left as it is shown is not sent, so it must still be the default.
      if (await input.isCurrent()) return command.send("The start", "runs", body);
      chosen = null;
      await choose();
      fields.prepend(notice("failed", "Its input has changed with a deploy. Nothing was started."));
    };
    fill(
      fields,
      !own.includes(strategy) && notice("waiting", BY_A_RUN),
      input.element,
      h("details", h("summary", "Id and labels"), options.element),
      h(".actions", button(".primary", `Start ${strategy}`, start)),
    );
  }

  await choose();
  const known = h(
    "datalist",
    { id: "strategies" },
    names.map((value) => h("option", { value })),
  );
  const controls = controlsOf(command, [labelled("Strategy", name), known, fields], () => [input]);
  return h(".narrow", heading("Start a run"), h(".panel", controls, command.element));
}
