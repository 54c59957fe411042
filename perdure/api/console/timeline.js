// The log, newest first, with what each step changed.

import { get, runPath, session } from "./api.js";
import { button, count, fill, h } from "./dom.js";
import { showPrompt } from "./prompt.js";
import { traceback } from "./summary.js";
import { show } from "./values.js";

const PAGE = 50;
const TONES = {
  try: "blocked",
  blocked: "blocked",
  request: "waiting",
  decision: "working",
  rollback: "paused",
  undo: "paused",
};

function change([operation, path, ...rest]) {
  const what = {
    set: () => ["=", show(rest[0])],
    append: () => ["+", show(rest[0])],
    remove: () => ["removed"],
    splice: () => [`at ${rest[0]}, ${count(rest[1], "item")} became`, show(rest[2])],
  }[operation]();
  return h("li", h("code.path", path.join(".") || "state"), h("span.muted", what[0]), what[1]);
}

function changes(patch) {
  const list = h("ul.changes", patch.map(change));
  const names = [...new Set(patch.map(([, path]) => path[0] ?? "state"))].join(", ");
  return JSON.stringify(patch).length < 100
    ? list
    : h("details", h("summary", `Changed ${names}`), list);
}

function line(entry, id, goBack) {
  const tokens = entry.usage ? entry.usage.input_tokens + entry.usage.output_tokens : 0;
  const at = new Date(entry.at);
  const today = at.toDateString() === new Date().toDateString();
  const isStep = entry.kind === "step" || entry.kind === "start";
  return h(
    "li",
    {
      "data-is": entry.kind === "end" ? entry.summary : (TONES[entry.kind] ?? false),
      "data-abandoned": entry.abandoned,
    },
    h("span.marker", { title: isStep && `Step ${entry.step}` }, isStep && String(entry.step)),
    h(
      ".what",
      h(
        "p",
        entry.node && h("strong", entry.node),
        " ",
        entry.summary,
        entry.by && [
          entry.summary.endsWith(" refused") ? ", sent by " : " by ",
          h("strong", entry.by),
        ],
        entry.abandoned && h("span.muted", " (rolled back)"),
        tokens > 0 && h("span.muted", ` · ${count(tokens, "token")}`),
      ),
      entry.detail && h("p.muted", show(entry.detail)),
      entry.traceback && traceback(entry.traceback),
      entry.changes?.length > 0 && changes(entry.changes),
    ),
    h(
      ".aside",
      h(
        "time.muted",
        { datetime: entry.at, title: at.toLocaleString() },
        today ? at.toLocaleTimeString("en-GB") : at.toLocaleDateString(),
      ),
      isStep &&
        !entry.abandoned &&
        button(".link", `Back to ${entry.step}…`, () => goBack(entry.step)),
      entry.usage?.requests > 0 &&
        session.may("operate") &&
        button(".link", "Prompt", () => showPrompt(id, isStep ? entry.step : entry.node)),
    ),
  );
}

/** Lines are only added, so what a person has unfolded stays so, until a rollback marks old ones. */
export function timeline(id, goBack, signal) {
  const [list, more] = [h("ol.timeline"), h(".more")];
  const load = (cursor, limit = PAGE) =>
    get(runPath(id, "log"), { order: "newest", changes: true, limit, cursor }, signal);
  let known = 0;
  const append = (page) => {
    list.append(...page.items.map((entry) => line(entry, id, goBack)));
    fill(more, page.next && button("", "Show earlier", async () => append(await load(page.next))));
  };
  return {
    element: h("", list, more),
    async refresh() {
      const page = await load();
      const added = page.items.slice(0, page.total - known);
      if (
        known === 0 ||
        page.total < known ||
        added.length === PAGE ||
        added.some(({ kind }) => kind === "rollback")
      ) {
        fill(list);
        append(page);
      } else list.prepend(...added.map((entry) => line(entry, id, goBack)));
      known = page.total;
    },
  };
}
