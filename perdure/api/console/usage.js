// What runs have spent, by day and strategy.

import { get, now } from "./api.js";
import { count, empty, h, heading, labelled, notice, panel, region, select, table } from "./dom.js";
import { filters } from "./filters.js";
import { keepFresh } from "./fresh.js";

const [EVERY_MS, DAY_MS, COLORS] = [60_000, 86_400_000, 6];
const PERIODS = { 7: "7 days", 30: "30 days", 90: "90 days" };
const MEASURES = { tokens: "Tokens", cost: "Cost", requests: "Requests", runs: "Runs" };

export const figure = (n) => n.toLocaleString("en", { maximumFractionDigits: 4 });

const sum = (rows, measure) => rows.reduce((total, row) => total + row[measure], 0);

function rowOf({ name, runs, usage }) {
  const [day, strategy] = name.split(" ");
  return { ...usage, day, strategy, runs, tokens: usage.input_tokens + usage.output_tokens };
}

/** The last `length` days in UTC, as the API counts them. */
const lastDays = (length) =>
  Array.from({ length }, (_, index) =>
    new Date(now() - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );

function chart(days, byDay, measure, colorOf) {
  const most = Math.max(...[...byDay.values()].map((rows) => sum(rows, measure)));
  const part = (row) => {
    const title = `${row.day}, ${row.strategy}: ${figure(row[measure])}`;
    const made = h("span", { "data-color": colorOf(row.strategy), title });
    made.style.height = `${(100 * row[measure]) / most}%`;
    return made;
  };
  const label = `${MEASURES[measure]} by day and strategy. The table below has the figures.`;
  return h(
    ".chart",
    { role: "img", "aria-label": label },
    h("span.muted", figure(most)),
    h(
      ".columns",
      days.map((day) => h("", byDay.get(day)?.map(part))),
    ),
    h(".axis.muted", h("span", days[0]), h("span", days.at(-1))),
  );
}

function report({ groups, uncounted }, days, measure) {
  const rows = groups.map(rowOf).filter((row) => row[measure] > 0);
  const left = `Left out: ${count(uncounted, "run")} in format 1, or under a key that the API lacks.`;
  if (!rows.length && !uncounted)
    return empty("Nothing to show", "No run that started in this time has any.");
  const totals = [...Map.groupBy(rows, (row) => row.strategy)]
    .map(([name, own]) => [name, sum(own, measure)])
    .sort((a, b) => b[1] - a[1]);
  const colorOf = (strategy) =>
    Math.min(
      COLORS,
      totals.findIndex(([name]) => name === strategy),
    );
  const ordered = rows.toSorted((a, b) => colorOf(a.strategy) - colorOf(b.strategy));
  const key = ([name, total]) =>
    h("li", h("span.swatch", { "data-color": colorOf(name) }), name, h("strong", figure(total)));
  const line = (row) =>
    h("tr", h("td.end", row.day), h("td", row.strategy), h("td", figure(row[measure])));
  return [
    uncounted > 0 && notice("waiting", left),
    panel(
      `${MEASURES[measure]}: ${figure(sum(rows, measure))}`,
      rows.length > 0 &&
        chart(
          days,
          Map.groupBy(ordered, (row) => row.day),
          measure,
          colorOf,
        ),
      h("ul.legend", totals.map(key)),
    ),
    h(
      ".panel.flush.figures",
      table(["Day", "Strategy", MEASURES[measure]], h("tbody", rows.toReversed().map(line))),
    ),
  ];
}

export async function usagePage(parameters, signal) {
  const search = filters(
    "usage",
    [
      labelled("Show", select("measure", MEASURES, parameters.get("measure"))),
      labelled("Over", select("days", PERIODS, parameters.get("days") ?? "30")),
    ],
    () => fresh.again(),
  );
  const results = region(".stack", report);

  async function read() {
    const { measure, days: length } = search.values();
    const days = lastDays(Number(length));
    const asked = { by: "day,strategy", since: `${days[0]}T00:00:00Z` };
    results.update(await get("usage", asked, signal), days, measure);
  }

  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal });
  await fresh.first;
  const about = h(
    "p.muted",
    "All that a run has spent counts under the day (UTC) on which it started.",
  );
  return h(".narrow", heading("Usage", about), search.element, fresh.element, results.element);
}
