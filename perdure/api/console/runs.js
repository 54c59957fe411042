// The list of runs.

import { firstOf, OPEN, query, session } from "./api.js";
import {
  badge,
  button,
  count,
  empty,
  h,
  heading,
  labelled,
  notice,
  region,
  runLink,
  select,
  table,
} from "./dom.js";
import { filters, textFilter } from "./filters.js";
import { keepFresh } from "./fresh.js";
import { when } from "./time.js";

const [EVERY_MS, PAGE] = [10_000, 50];
const STATUSES = [...OPEN, "completed", "rejected", "failed", "canceled"];
const HEADERS = ["Run", "Status", "Strategy", "Where", "Started"];

/** Each leads to the runs that have it too. */
export const labelLinks = (labels) =>
  Object.entries(labels)
    .map((pair) => pair.join("="))
    .map((label) => h("a.label", { href: `#/runs${query({ label })}` }, label));

const row = (run) =>
  h(
    "tr",
    h("td.lead", runLink(run.id), h(".labels", labelLinks(run.labels))),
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
  const statuses = { "": "Any", ...Object.fromEntries(STATUSES.map((name) => [name, name])) };
  const text = (label, name, more) => labelled(label, textFilter(parameters, name, more));
  const search = filters(
    "runs",
    [
      text("Id begins with", "prefix", { type: "search" }),
      text("Label", "label", { type: "search", placeholder: "order=1234" }),
      text("Strategy", "strategy", { placeholder: "Any" }),
      labelled("Status", select("status", statuses, parameters.get("status"))),
      text("Version", "version", { inputmode: "numeric", placeholder: "Any" }),
      parameters.has("cause") && text("Cause", "cause"),
    ],
    () => ((wanted = PAGE), fresh.again()),
  );
  const showMore = () => ((wanted += PAGE), fresh.again());
  const summary = region("p.muted", (words) => words, { role: "status" });
  const results = region("", (items, hasMore, problem) => {
    if (problem) return notice("waiting", problem);
    if (!items.length && !hasMore) return empty("No runs", "None matches these filters.");
    return [
      h(".panel.flush.runs", table(HEADERS, h("tbody", items.map(row)))),
      h(".more", hasMore && button("", "Show more runs", showMore)),
    ];
  });
  let wanted = PAGE;

  async function read() {
    const asked = search.values();
    try {
      const { items, next } = await firstOf(wanted, "runs", asked, signal);
      summary.update(
        next
          ? `The first ${count(items.length, "run")}, open ones first.`
          : `${count(items.length, "run")}.`,
      );
      results.update(items, Boolean(next));
    } catch (error) {
      if (error.status !== 422) throw error;
      const half = asked.label && !/=./.test(asked.label);
      summary.update("");
      results.update(
        [],
        false,
        half ? "Give a label as its name and value: order=1234" : error.message,
      );
    }
  }

  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal });
  await fresh.first;
  const start = session.may("operate") && h("a.button", { href: "#/start" }, "Start a run");
  return [heading("Runs", summary.element, start), search.element, fresh.element, results.element];
}
