// The dialog that previews a rollback, and then sends exactly what it showed.

import { get, runPath } from "./api.js";
import { choice } from "./dialog.js";
import { button, count, fill, h, listed, notice } from "./dom.js";
import { showChanges } from "./form.js";
import { formFrom } from "./form-source.js";
import { standing } from "./summary.js";

const NAMED = 50;
const FATES = {
  undo: "will be undone",
  keep: "stands, and its outcome will be reused",
  repeat: "is not undone",
};

const withoutItems = (path) => path.replace(/\[\d+\]/g, "");

const doubtOf = (plan, effect) => plan.in_doubt.find((each) => each.effect_key === effect.key);

const inDoubt = ({ kind, key }) =>
  kind === "undo"
    ? ["Its undo may or may not have happened (key ", h("code", key), ")."]
    : ["It may or may not have happened (key ", h("code", key), ")."];

/** One choice for each effect in doubt, and one for all the others of each node. */
function rulingsFor(plan) {
  const nameOf = (effect) => (doubtOf(plan, effect) ? effect.node : withoutItems(effect.node));
  return [...Map.groupBy(plan.undecided, nameOf)].map(([name, effects]) => {
    const doubt = effects.map((effect) => doubtOf(plan, effect)).find(Boolean);
    const times = effects.length > 1 ? ` (${count(effects.length, "time")})` : "";
    if (doubt) {
      const question = [
        `${name} is in doubt. `,
        inDoubt(doubt),
        " It is safer to resolve that first.",
      ];
      const risk = `If the run comes to ${name}, it is done again, and may then have happened twice. No other visit of it on the way is undone either.`;
      return [name, choice(question, { repeat: ["Leave it in doubt, and go back.", risk] })];
    }
    return [
      name,
      choice(`${name}${times} cannot be undone. If the run comes to it again:`, {
        keep: ["Keep it.", "Its outcome is reused, and it is not done again."],
        repeat: ["Repeat it.", "It is done a second time."],
      }),
    ];
  });
}

const inChildren = ({ in_children: effects }) =>
  effects.length > 0 && standing("These effects stand in its children:", effects);

function described(plan) {
  const again = new Set(plan.again.map(({ key }) => key));
  const fates = Object.entries(FATES).flatMap(([group, fate]) =>
    plan[group].map((effect) => [
      effect,
      effect.child && group === "undo"
        ? `started run ${effect.child}, which will be canceled and undone`
        : fate,
    ]),
  );
  const undone = plan.again.filter(({ status }) => status === "undone");
  const all = [...fates, ...undone.map((effect) => [effect, "was undone already"])];
  const line = ([effect, fate]) =>
    h(
      "li",
      h(
        "span",
        [h("strong", effect.node), ` ${fate}. `],
        doubtOf(plan, effect) && [inDoubt(doubtOf(plan, effect)), " "],
        again.has(effect.key) && "It is done again if the run comes to it.",
      ),
    );
  // Those in doubt come first, so that no long list can hide one.
  all.sort(([a], [b]) => Boolean(doubtOf(plan, b)) - Boolean(doubtOf(plan, a)) || b.step - a.step);
  const repeated = [...new Set(plan.again.map(({ node }) => withoutItems(node)))];
  return [
    h(
      "p.muted",
      `The run returns to just after step ${plan.to}, and asks again for any approval on its way.`,
    ),
    repeated.length > 0 &&
      notice(
        "blocked",
        `The run can come to ${listed(repeated)} again, and will then do that again.`,
      ),
    all.length
      ? h("ul.ledger", { tabindex: 0, "aria-label": "Effects" }, all.slice(0, NAMED).map(line))
      : h("p", "No effect lies on the way back."),
    inChildren(plan),
    all.length > NAMED &&
      h(
        "p.muted",
        `In all: ${plan.undo.length} undone, ${plan.keep.length} kept, ${plan.repeat.length} not undone.`,
      ),
  ];
}

export async function rollBack(id, to, ask, signal) {
  const preview = (order) =>
    get(
      runPath(id, "rollback"),
      { ...order, to, set: order.set && JSON.stringify(order.set) },
      signal,
    );
  const first = await preview({});
  const dialog = ask(`Roll back to step ${to}?`, "rollback");
  const [rulings, problem, fields] = [rulingsFor(first), h(""), h("")];
  let state = null;

  /** Shows what goes wrong in the dialog, since a toast would lie behind it. */
  const step = (selector, label, action) =>
    button(selector, label, async () => {
      fill(problem);
      try {
        await action();
      } catch (error) {
        if (error.name === "Invalid") throw error;
        state?.blame(error.message);
        fill(problem, notice("failed", error.message));
      }
    });

  const changeState = step(".link", "Change the state as it goes back…", async () => {
    state = await formFrom(runPath(id, "forms/rollback"), { step: to }, "State");
    fill(fields, state.element);
    choosing();
  });

  function choosing() {
    const content = [
      inChildren(first),
      rulings.map(([, each]) => each.element),
      state ? fields : changeState,
      problem,
    ];
    dialog.show(content, step(".primary", "Preview", previewing));
  }

  async function previewing() {
    const ruled = (word) =>
      rulings.filter(([, each]) => each.read() === word).map(([name]) => name);
    const changes = state?.changes() ?? [];
    const order = {
      keep: ruled("keep"),
      repeat: ruled("repeat"),
      set: changes.length ? state.edits() : undefined,
    };
    const plan = await preview(order);
    if (plan.undecided.length)
      throw new Error(
        `There is no ruling on ${plan.undecided[0].node}. Close this, and look again.`,
      );
    confirming(plan, order, changes);
  }

  function confirming(plan, order, changes) {
    const chose = rulings.length > 0 || state;
    dialog.confirm({
      content: [
        described(plan),
        changes.length > 0 && showChanges(changes),
        !chose && changeState,
        problem,
      ],
      label: "Roll back",
      name: "The rollback",
      body: () => ({ ...order, to, preview: plan.token }),
      others: chose && button("", "Back", choosing),
    });
  }

  rulings.length ? choosing() : confirming(first, {}, []);
}
