// The list of runs, and the count of open runs by version.

import { get, OPEN, query } from "./api.js";
import {
  badge,
  button,
  count,
  empty,
  fill,
  h,
  notice,
  panel,
  runLink,
  table,
  when,
} from "./dom.js";

const STATUSES = [...OPEN, "completed", "rejected", "failed", "canceled"];

const row = (run) =>
  h(
    "tr",
    h("td.lead", runLink(run.id)),
    h("td.end", badge(run.status)),
    h("td", run.strategy, run.version && h("span.muted", ` v${run.version}`)),
    h(
      "td.wide",
      run.at.length > 0 && h("code", run.at.slice(0, 3).join(", ")),
      run.reason && h("p.muted.clamp", run.reason),
    ),
    h("td.muted.end", when(run.started_at)),
  );

export async function runsPage(parameters, signal) {
  const [results, summary] = [h(""), h("p.muted", { role: "status" })];
  const labelled = (label, control) => h("label.field", h("span", label), control);
  const input = (name, more) =>
    h("input", { name, value: parameters.get(name), autocomplete: "off", ...more });
  const options = STATUSES.map((name) =>
    h("option", { selected: name === parameters.get("status") }, name),
  );
  const filters = h(
    "form.filters",
    {
      role: "search",
      onsubmit: (event) => event.preventDefault(),
      onchange: () => search().catch(explain),
    },
    labelled("Id begins with", input("prefix", { type: "search" })),
    labelled("Strategy", input("strategy", { placeholder: "Any" })),
    labelled("Status", h("select", { name: "status" }, h("option", { value: "" }, "Any"), options)),
    labelled("Version", input("version", { inputmode: "numeric", placeholder: "Any" })),
  );
  const explain = (error) => fill(results, notice("failed", error.message));
  let latest;

  async function search() {
    const wanted = (latest = Object.fromEntries(new FormData(filters)));
    const [rows, more] = [h("tbody"), h(".more")];
    const append = (page) => {
      rows.append(...page.items.map(row));
      const older = async () => append(await get("runs", { ...wanted, cursor: page.next }, signal));
      fill(more, page.next && button("", "Show more runs", older));
    };
    history.replaceState(null, "", `#/runs${query(wanted)}`);
    const page = await get("runs", wanted, signal);
    if (wanted !== latest) return;
    append(page);
    fill(
      summary,
      page.next
        ? `About ${count(page.total, "run")}, open ones first.`
        : `${count(page.items.length, "run")}.`,
    );
    const found = h(
      ".panel.flush.runs",
      table(["Run", "Status", "Strategy", "Where", "Started"], rows),
    );
    fill(
      results,
      page.items.length || page.next
        ? [found, more]
        : empty("No runs", "None matches these filters."),
    );
  }

  await search();
  return [h(".heading", h("", h("h1", "Runs"), summary)), filters, results];
}

function versionRow({ strategy, version, runs }, most) {
  const total = Object.values(runs).reduce((sum, n) => sum + n);
  const present = OPEN.filter((status) => runs[status]);
  const bars = present.map((status) => {
    const bar = h("span", { "data-is": status });
    bar.style.width = `${(100 * runs[status]) / most}%`;
    return bar;
  });
  const link = (status) =>
    h(
      "a.badge",
      { "data-is": status, href: `#/runs${query({ strategy, version, status })}` },
      `${runs[status]} ${status}`,
    );
  return h(
    "li.version",
    h("strong", version ? `Version ${version}` : "Not yet taken"),
    h(".bar", bars),
    h("span.muted", count(total, "run")),
    h(".facts", present.map(link)),
  );
}

export async function versionsPage(_, signal) {
  const { items, complete } = await get("versions", {}, signal);
  const most = Math.max(
    ...items.map(({ runs }) => Object.values(runs).reduce((sum, n) => sum + n)),
  );
  const strategies = [...new Set(items.map((item) => item.strategy))].map((name) =>
    panel(
      name,
      h(
        "ul",
        items.filter((item) => item.strategy === name).map((item) => versionRow(item, most)),
      ),
    ),
  );
  const advice = [
    "Open runs, by the version that they are on. ",
    h("code", "perdure check"),
    " says which can move.",
  ];
  return h(
    ".narrow",
    h(".heading", h("", h("h1", "Versions"), h("p.muted", advice))),
    !complete && notice("waiting", "There are more open runs than are counted here."),
    items.length ? h(".stack", strategies) : empty("No open runs", "Every run has closed."),
  );
}
