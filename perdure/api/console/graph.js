// Draws a run's graph, with the path that it has taken and the condition of each node.

import { button, count, fill, h, svg } from "./dom.js";
import { layOut, leafOf } from "./layout.js";

const SIGNS = {
  none: "",
  tick: "M-3.4,0.2 l2.3,2.3 l4.5,-4.9",
  cross: "M-2.8,-2.8 l5.6,5.6 M2.8,-2.8 l-5.6,5.6",
  alarm: "M0,-3.8 v4.2 M0,3.6 v0.1",
  query: "M-2.2,-1.9 a2.2,2.2 0 1 1 3.2,2 q-1,0.5 -1,1 M0,4 v0.1",
  play: "M-1.6,-3 l4.6,3 l-4.6,3 z",
  again: "M3.2,1.4 a3.5,3.5 0 1 1 -0.6,-3.8 M3.4,-4 v2.4 h-2.4",
  back: "M-1.2,-3.8 l-2.4,2.2 l2.4,2.2 M-3.4,-1.6 h4.2 a2.5,2.5 0 0 1 0,5 h-1",
  clock: "M0,-3.8 v4 l2.6,1.6",
  pause: "M-1.8,-3 v6 M1.8,-3 v6",
  onward: "M-3.6,0 h7 M0.6,-2.9 l2.9,2.9 l-2.9,2.9",
  stop: "M-3.4,0 h6.8",
};

/** The words, the sign and the tone of each condition. The most pressing comes first. */
const CONDITIONS = {
  undo_failed: ["undo failed", "alarm", "bad"],
  undo_in_doubt: ["undo in doubt", "query", "bad"],
  in_doubt: ["in doubt", "query", "bad"],
  blocked: ["blocked", "alarm", "bad"],
  failed: ["failed", "cross", "bad"],
  undoing: ["being undone", "back", "busy"],
  retrying: ["retrying", "again", "wary"],
  waiting: ["waiting", "clock", "wary"],
  working: ["working", "play", "busy"],
  sleeping: ["sleeping", "clock", "busy"],
  paused: ["paused", "pause", "aside"],
  undo_due: ["to be undone", "back", "aside"],
  held: ["held up", "pause", "plain"],
  rejected: ["rejected", "cross", "wary"],
  expired: ["expired", "cross", "wary"],
  canceled: ["canceled here", "stop", "plain"],
  not_undone: ["not undone", "alarm", "wary"],
  skipped: ["failed, skipped", "onward", "wary"],
  handled: ["failed, handled", "onward", "wary"],
  interrupted: ["interrupted", "stop", "plain"],
  stopped: ["stopped", "stop", "plain"],
  undone: ["undone", "back", "aside"],
  kept: ["kept", "tick", "aside"],
  done: ["done", "tick", "good"],
  unrecorded: ["before this copy", "none", "none"],
  not_reached: ["not reached", "none", "none"],
};
const ORDER = Object.keys(CONDITIONS);
const byRank = (a, b) => ORDER.indexOf(a.condition) - ORDER.indexOf(b.condition);

// A run's own history does not know that Temporal has closed or paused it. Only its status does.
const IN_PROGRESS = ["blocked", "retrying", "waiting", "working", "sleeping", "paused", "held"];
const OVERRULED = {
  canceled: {
    ...Object.fromEntries(IN_PROGRESS.map((condition) => [condition, "canceled"])),
    undoing: "not_undone",
    undo_due: "not_undone",
  },
  paused: { working: "paused", retrying: "paused" },
};

const KINDS = { node: "step", receive: "message" };
const WAYS = { error: "an error", rejected: "a rejection", expired: "expiry" };
const [MARGIN, TEXT_X, LINE] = [8, 34, 15];
const [NAME_CHARS, PATH_CHARS, LINES_IN_NODE, LINES_LISTED] = [24, 26, 3, 8];
const SMALLEST_SCALE = 0.8;

/** A node with its tallies as the run's status leaves them. */
function reconciled(node, status) {
  const now = (tally) => OVERRULED[status]?.[tally.condition] ?? tally.condition;
  const groups = Map.groupBy(node.tallies, (tally) => `${now(tally)} ${tally.inside}`);
  const tallies = [...groups.values()]
    .map((same) => ({
      condition: now(same[0]),
      inside: same[0].inside,
      count: same.reduce((sum, tally) => sum + tally.count, 0),
      paths: same.flatMap((tally) => tally.paths).slice(0, 5),
    }))
    .sort(byRank);
  return { ...node, tallies, condition: tallies[0]?.condition ?? node.condition };
}

const number = (n) => n.toLocaleString("en");
const kindOf = (node) => KINDS[node.kind] ?? node.kind;
const ofItems = ({ paths }) => paths[0].includes("[");
const wordsOf = ({ condition, inside }) => CONDITIONS[condition][0] + (inside ? " inside" : "");
const isNotable = ({ condition, inside }) => condition !== "done" && !inside;

function pathsOf({ paths, count: all }) {
  return paths.join(", ") + (all > paths.length ? ` and ${number(all - paths.length)} more` : "");
}

/** What a node says under its name. */
function linesOf(node) {
  const { tallies, visits } = node;
  if (!tallies.length || !ofItems(tallies[0])) {
    const said = (tallies.length ? tallies : [node]).map((tally) => ({
      text: wordsOf(tally),
      condition: tally.condition,
    }));
    said[0].lead = `${kindOf(node)}${visits > 1 ? ` ×${number(visits)}` : ""} · `;
    return said;
  }
  const lines = tallies.slice(0, LINES_IN_NODE).flatMap((tally, index) => {
    const line = { text: `${number(tally.count)} ${wordsOf(tally)}`, condition: tally.condition };
    if (index || !isNotable(tally)) return [line];
    const more = tally.count > 1 ? ` +${number(tally.count - 1)}` : "";
    return [line, { text: shortPath(tally.paths[0]) + more }];
  });
  const others = tallies.slice(LINES_IN_NODE).reduce((sum, tally) => sum + tally.count, 0);
  lines[0].lead = `${kindOf(node)} · `;
  return others ? [...lines, { text: count(others, "other") }] : lines;
}

/** A long path is cut so that the item's number stays. */
function shortPath(path) {
  if (path.length <= PATH_CHARS) return path;
  const item = path.slice(0, path.lastIndexOf("]") + 1);
  return item.length > PATH_CHARS ? `…${item.slice(1 - PATH_CHARS)}` : item;
}

let ruler;
function widthOf(text, font) {
  ruler ??= h("canvas").getContext("2d");
  ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

function sized(node) {
  const letters = [...leafOf(node.name)];
  const title =
    letters.length > NAME_CHARS
      ? `${letters.slice(0, NAME_CHARS - 1).join("")}…`
      : letters.join("");
  const lines = linesOf(node);
  const widths = lines.map(({ lead = "", text }) => widthOf(lead + text, "600 11.5px"));
  const width = Math.ceil(TEXT_X + Math.max(widthOf(title, "600 13px"), ...widths) + 8);
  return { ...node, title, lines, width, height: 28 + LINE * lines.length };
}

function pathOf({ from, stops, back, twin }) {
  if (!stops) {
    const [x, y, reach] = [from.x + from.width / 2, from.y + from.height / 2, 22 + 10 * twin];
    return `M${x},${y - 9} c${reach},-8 ${reach},26 2,18`;
  }
  const points = stops.flatMap((stop, index) => {
    // An edge that points up keeps to one side, clear of the edge that comes down.
    const x = stop.x + (back && !stop.waypoint ? Math.min(34, stop.width / 3) : 0);
    const [top, bottom] = stop.band;
    if (index === 0)
      return [
        [x, stop.y + stop.height + (back ? 2 : 0)],
        [x, bottom + 3],
      ];
    if (index < stops.length - 1)
      return [
        [x, top],
        [x, bottom],
      ];
    return [
      [x, top - (back ? 1 : 7)],
      [x, stop.y - (back ? 0 : 2)],
    ];
  });
  if (back) points.reverse();
  return points
    .map(([x, y], index) => {
      if (index === 0) return `M${x},${y}`;
      const [lastX, lastY] = points[index - 1];
      return lastX === x
        ? `V${y}`
        : `C${lastX},${(lastY + y) / 2} ${x},${(lastY + y) / 2} ${x},${y}`;
    })
    .join(" ");
}

function edgeInWords({ target, on, conditional, taken, maybe_taken }) {
  const when = [on && (WAYS[on] ?? "an interrupt"), conditional && "a condition"].filter(Boolean);
  const used = taken ? "taken" : maybe_taken ? "perhaps taken" : "not taken";
  return `to ${leafOf(target)}${when.length ? ` on ${when.join(" and ")}` : ""}: ${used}`;
}

function drawEdge(route) {
  const { taken, maybe_taken, conditional, on, source } = route.edge;
  return svg(
    "path.edge",
    {
      d: pathOf(route),
      "data-taken": taken,
      "data-maybe": maybe_taken,
      "data-on": on,
      "data-conditional": conditional,
      "marker-end": `url(#arrow-${taken})`,
    },
    svg("title", `${leafOf(source)} ${edgeInWords(route.edge)}`),
  );
}

/** An edge that was perhaps taken has a question mark, where it parts from its twin. */
function drawLabel({ edge, label, stops }) {
  const at = label ?? (edge.maybe_taken && stops?.[1]);
  const text = `${edge.on ?? ""}${edge.maybe_taken ? "?" : ""}`;
  return at && svg("text.label", { x: at.x, y: at.y + at.height / 2 + 4 }, text);
}

const drawSign = (condition, attributes) =>
  svg(
    "g.sign",
    attributes,
    svg("circle", { r: 8 }),
    svg("path", { d: SIGNS[CONDITIONS[condition][1]] || null }),
  );

const toneOf = (condition) => ({ "data-tone": condition && CONDITIONS[condition][2] });

function drawBox(box, routes) {
  const { x, y, width, height, body, condition } = box;
  if (box.dot) {
    const taken = routes.some(
      ({ from, to, edge }) => (edge.taken || edge.maybe_taken) && (from === box || to === box),
    );
    return svg(
      "circle.dot",
      { cx: x, cy: y + 6, r: 5, "data-taken": taken, "data-end": box.dot === "END" },
      svg("title", box.dot),
    );
  }
  const marks = { "data-node": box.name, "data-is": condition, "data-taken": box.visits > 0 };
  return svg(
    "g",
    { transform: `translate(${x - width / 2} ${y})` },
    svg(
      body ? "g.block" : "g.node",
      { ...marks, ...toneOf(condition) },
      svg("title", nodeInWords(box)),
      svg("rect", { width, height, rx: body ? 12 : 9 }),
      drawSign(condition, { transform: "translate(18 21)" }),
      svg("text.name", { x: TEXT_X, y: 18.5 }, box.title),
      box.lines.map((line, index) =>
        svg(
          "text.line",
          { x: TEXT_X, y: 33.5 + LINE * index },
          line.lead,
          svg("tspan", toneOf(line.condition), line.text),
        ),
      ),
    ),
    body &&
      svg("g", { transform: `translate(${(width - body.width) / 2} ${box.top})` }, drawBody(body)),
  );
}

const drawBody = ({ boxes, routes }) => [
  routes.toSorted((a, b) => a.edge.taken - b.edge.taken).map(drawEdge),
  routes.map(drawLabel),
  boxes.map((box) => drawBox(box, routes)),
];

const arrow = (taken) =>
  svg(
    "marker",
    {
      id: `arrow-${taken}`,
      markerUnits: "userSpaceOnUse",
      markerWidth: 8,
      markerHeight: 8,
      refX: 6,
      refY: 4,
      orient: "auto",
    },
    svg("path.arrow", { d: "M0,0.5 L7,4 L0,7.5 z", "data-taken": taken }),
  );

function nodeInWords(node) {
  const said = node.tallies.map((tally) => {
    if (!ofItems(tally)) return wordsOf(tally);
    const which = tally.condition === "done" ? "" : ` (${pathsOf(tally)})`;
    return `${number(tally.count)} ${wordsOf(tally)}${which}`;
  });
  const visits = node.visits > 1 ? `, ${count(node.visits, "visit")}` : "";
  return `${node.name} (${kindOf(node)}${visits}): ${said.join("; ") || wordsOf(node)}.`;
}

/** The short list of all that is not simply done. */
function listNotable(notable) {
  const rest = notable.length - LINES_LISTED;
  return h(
    "ul.notable",
    { "aria-label": "Where the run stands" },
    notable
      .slice(0, LINES_LISTED)
      .map((tally) =>
        h(
          "li",
          toneOf(tally.condition),
          svg("svg", { viewBox: "-9 -9 18 18", "aria-hidden": "true" }, drawSign(tally.condition)),
          h("span", h("strong", wordsOf(tally)), ": ", pathsOf(tally)),
        ),
      ),
    rest > 0 && h("li.muted", `The graph as text has ${number(rest)} more.`),
  );
}

const inOrder = ({ boxes }) =>
  boxes
    .filter((box) => !box.dot)
    .sort((a, b) => a.layer - b.layer || a.x - b.x)
    .flatMap((box) => [box, ...(box.body ? inOrder(box.body) : [])]);

// A live run is drawn anew at each change, and must not lose its reader's place.
let view = {};

function asText(nodes, edges) {
  const leaving = Map.groupBy(edges, (edge) => edge.source);
  const ways = (lead, source) =>
    leaving.has(source) && ` ${lead} ${leaving.get(source).map(edgeInWords).join("; ")}.`;
  const made = h(
    "details.as-text",
    { open: view.asText, ontoggle: () => (view.asText = made.open) },
    h("summary", { "data-key": "graph as text" }, "The graph as text"),
    h(
      "ul",
      h("li", ways("From START", "START")),
      nodes.map((node) =>
        h(
          "li",
          nodeInWords(node),
          ways("From its START", `${node.name}/START`),
          ways("Onward", node.name),
        ),
      ),
    ),
  );
  return made;
}

/** A wide graph shrinks only while it stays readable. Then it scrolls, or is fitted on demand. */
function framed(picture, width, pressing) {
  const frame = h(
    ".graph",
    {
      tabindex: 0,
      role: "group",
      "aria-label": "Drawing of the graph",
      "data-key": "graph",
      onscroll: () => frame.isConnected && (view.left = frame.scrollLeft),
    },
    picture,
  );
  const size = () => (picture.style.minWidth = view.fitted ? "" : `${width * SMALLEST_SCALE}px`);
  const show = () => {
    size();
    fill(zoom, view.fitted ? "Enlarge" : "Fit to width");
    zoom.hidden = width * SMALLEST_SCALE <= frame.clientWidth;
    const node = pressing && picture.querySelector(`[data-node="${CSS.escape(pressing)}"]`);
    const [inner, outer] = [node || picture, frame].map((each) => each.getBoundingClientRect());
    const offCentre = inner.x + inner.width / 2 - (outer.x + outer.width / 2);
    frame.scrollLeft = view.left ?? frame.scrollLeft + offCentre;
  };
  const zoom = button(".link.zoom", "Fit to width", () => {
    Object.assign(view, { fitted: !view.fitted, left: undefined });
    show();
  });
  // The frame itself cannot be observed, since `show` changes its height.
  const gauge = h("div");
  new ResizeObserver(() => frame.isConnected && show()).observe(gauge);
  size();
  return [gauge, zoom, frame];
}

/** `status` is the run's Status. */
export function drawGraph(graph, { id, status }) {
  if (view.id !== id) view = { id };
  const nodes = graph.nodes.map((node) => reconciled(node, status));
  const notable = nodes
    .flatMap((node) => node.tallies.filter(isNotable).map((tally) => ({ ...tally, node })))
    .sort(byRank);
  const layout = layOut({ nodes: nodes.map(sized), edges: graph.edges });
  const [width, height] = [layout.width + 2 * MARGIN, layout.height + 2 * MARGIN];
  const done = nodes.filter((node) => node.condition === "done").length;
  const summary = `Run ${status}, with ${done} of ${count(nodes.length, "node")} done.`;
  const picture = svg(
    "svg",
    {
      viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
      width,
      role: "img",
      "aria-label": `${summary} The same follows as text.`,
    },
    svg("defs", arrow(true), arrow(false)),
    drawBody(layout),
  );
  return h(
    ".run-graph",
    framed(picture, width, notable[0]?.node.name),
    notable.length > 0 && listNotable(notable),
    asText(inOrder(layout), graph.edges),
  );
}
