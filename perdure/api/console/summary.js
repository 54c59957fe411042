// The parts of a run's page that only show what its overview says.

import { query, session } from "./api.js";
import { badge, count, h, notice, runLink, withCode } from "./dom.js";
import { labelLinks } from "./runs.js";
import { when } from "./time.js";
import { figure } from "./usage.js";
import { fields } from "./values.js";

export const traceback = (text, open = false) =>
  h("details.traceback", { open }, h("summary", "Traceback"), h("pre", text));

export function title({ id, status, strategy, version, pinned, step, parent, labels }, started) {
  const ui = session.me.temporal_ui;
  const outside = { target: "_blank", rel: "noreferrer", "data-key": "ui" };
  return [
    h(".title", h("h1", id), badge(status)),
    h(
      "p.meta",
      h("a", { href: `#/runs${query({ strategy })}`, "data-key": "strategy" }, strategy),
      version && h("span", `version ${version}`, pinned && ", pinned"),
      h("span", count(step, "step")),
      started && h("span", "started ", when(started)),
      parent && h("span", "child of ", runLink(parent)),
      ui && h("a", { href: `${ui}/${encodeURIComponent(id)}`, ...outside }, "Open in Temporal ↗"),
    ),
    h(".labels", labelLinks(labels)),
  ];
}

export const reasons = (status, reason, raised, warnings) => [
  reason && notice(status, withCode(reason), raised && traceback(raised, true)),
  warnings.map((warning) => notice("waiting", withCode(warning))),
];

export function usage(used, budget) {
  const figures = [
    ["Tokens", used.input_tokens + used.output_tokens, budget?.tokens],
    ...[
      ["Cached tokens", used.cached_tokens],
      ["Reasoning tokens", used.reasoning_tokens],
    ].filter(([, n]) => n),
    ["Requests", used.requests, budget?.requests],
    ["Cost", used.cost, budget?.cost],
    ["Seconds", Math.round(used.seconds * 10) / 10, budget?.seconds],
  ];
  return figures.map(([name, n, limit]) =>
    h("", h("dt", name), h("dd", figure(n), limit != null && h("small", ` of ${figure(limit)}`))),
  );
}

const effect = ({ node, step, child, key, status }) =>
  h(
    "li",
    h(
      "span",
      h("strong", node),
      h("span.muted", ` step ${step}`),
      child && h("span.muted", " run ", runLink(child)),
      h("code.key", key),
    ),
    badge(status),
  );

export const ledger = (effects, leftOut) => [
  effects.length
    ? h("ul.ledger", { tabindex: 0, "aria-label": "Effects" }, effects.toReversed().map(effect))
    : h("p.muted", "It has done nothing to the world."),
  leftOut > 0 &&
    h(
      "p.muted",
      `${count(leftOut, "earlier effect")} left out. `,
      h("code", "perdure log"),
      " has all.",
    ),
];

export const children = (ids) =>
  ids.length > 0 &&
  h(
    "ul.ledger",
    ids.toReversed().map((id) => h("li", runLink(id))),
  );

export const state = (values, isThere) =>
  Object.keys(values).length
    ? fields(values)
    : h("p.muted", isThere ? "It holds nothing else." : "It has none yet.");

const STANDING_NAMED = 100;

/** The effects that stand in a run or in its descendants. No long list can hide one in doubt. */
export function standing(lead, effects, ownRun) {
  const isDoubt = ({ status }) => status === "unknown";
  const doubts = effects.filter(isDoubt);
  const named = (each) => [h("strong", each.node), each.run !== ownRun && ` of run ${each.run}`];
  const line = (each) =>
    h(
      "li",
      h(
        "span",
        named(each),
        isDoubt(each)
          ? [" may or may not have happened (key ", h("code", each.key), ")."]
          : [
              each.status === "intended" && " has begun, and",
              each.has_undo ? " has an undo." : " has no undo.",
            ],
      ),
    );
  const all = [...doubts, ...effects.filter((each) => !isDoubt(each))];
  return [
    doubts.length > 0 &&
      notice(
        "blocked",
        `In doubt: ${count(doubts.length, "effect")}. This does not settle that. It is safer to resolve it first.`,
      ),
    h("p", lead),
    h("ul.ledger", { tabindex: 0, "aria-label": lead }, all.slice(0, STANDING_NAMED).map(line)),
  ];
}
