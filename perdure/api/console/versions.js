// The open runs, counted by version.

import { get, OPEN, query } from "./api.js";
import { count, empty, h, heading, notice, panel, region } from "./dom.js";
import { keepFresh } from "./fresh.js";

const EVERY_MS = 15_000;
const totalOf = ({ runs }) => Object.values(runs).reduce((sum, n) => sum + n);

function versionRow({ strategy, version, runs }, most) {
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
    h("span.muted", count(totalOf({ runs }), "run")),
    h(".facts", present.map(link)),
  );
}

function versions({ items, complete }) {
  const most = Math.max(...items.map(totalOf));
  const strategies = [...Map.groupBy(items, (item) => item.strategy)].map(([name, rows]) =>
    panel(
      name,
      h(
        "ul",
        rows.map((row) => versionRow(row, most)),
      ),
    ),
  );
  return [
    !complete && notice("waiting", "There are more open runs than are counted here."),
    items.length ? h(".stack", strategies) : empty("No open runs", "Every run has closed."),
  ];
}

export async function versionsPage(_, signal) {
  const counts = region("", versions);
  const read = async () => counts.update(await get("versions", {}, signal));
  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal });
  await fresh.first;
  const advice = h(
    "p.muted",
    "Open runs, by the version that they are on. ",
    h("code", "perdure check"),
    " says which can move.",
  );
  return h(".narrow", heading("Versions", advice), fresh.element, counts.element);
}
