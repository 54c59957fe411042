// Draws a run's graph, with the path that it has taken and the place where it stands.

import { button, count, fill, h, svg } from "./dom.js";
import { layOut, leafOf, NAME_CHARS } from "./layout.js";

const KINDS = { node: "step", receive: "message" };
const MARGIN = 8;
const FITS = 420;

function pathOf({ from, stops, back }) {
  if (!stops) {
    const [x, y] = [from.x + from.width / 2, from.y + from.height / 2];
    return `M${x},${y - 9} c22,-8 22,26 2,18`;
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

function drawEdge(route) {
  const { taken, conditional, on, source, target } = route.edge;
  return svg(
    "path.edge",
    {
      d: pathOf(route),
      "data-taken": taken,
      "data-on": on,
      "data-conditional": conditional,
      "marker-end": `url(#arrow-${taken})`,
    },
    svg(
      "title",
      `${leafOf(source)} to ${leafOf(target)}`,
      on ? `, if ${on}` : conditional && ", on a condition",
    ),
  );
}

function drawBox(box, routes, status) {
  const { x, y, width, height, body } = box;
  if (box.dot) {
    const taken = routes.some(({ from, to, edge }) => edge.taken && (from === box || to === box));
    return svg(
      "circle.dot",
      { cx: x, cy: y + 6, r: 5, "data-taken": taken, "data-end": box.dot === "END" },
      svg("title", box.dot),
    );
  }
  const name = leafOf(box.name);
  const short = name.length > NAME_CHARS ? `${name.slice(0, NAME_CHARS - 1)}…` : name;
  const kind = (KINDS[box.kind] ?? box.kind) + (box.visits > 1 ? ` ×${box.visits}` : "");
  const marks = {
    "data-node": box.name,
    "data-taken": box.visits > 0,
    "data-is": box.active && status,
  };
  const title = svg(
    "title",
    `${box.name}: ${count(box.visits, "visit")}`,
    box.active && `, ${status} here`,
  );
  const frame = svg("rect", { width, height, rx: body ? 12 : 9 });
  const content = body
    ? [
        svg(
          "g.block",
          marks,
          title,
          frame,
          svg("text.name", { x: 12, y: 19 }, short, svg("tspan.kind", { dx: 6 }, kind)),
        ),
        svg(
          "g",
          { transform: `translate(${(width - body.width) / 2} ${box.top + 2})` },
          drawBody(body, status),
        ),
      ]
    : svg(
        "g.node",
        marks,
        title,
        frame,
        svg("circle", { cx: 19, cy: 21, r: 7 }),
        box.visits > 0 && !box.active && svg("path.tick", { d: "M15.8,21.2 l2.2,2.2 l4.2,-4.6" }),
        svg("text.name", { x: 34, y: 18.5 }, short),
        svg("text.kind", { x: 34, y: 32 }, kind),
      );
  return svg("g", { transform: `translate(${x - width / 2} ${y})` }, content);
}

const drawBody = ({ boxes, routes }, status) => [
  routes.toSorted((a, b) => a.edge.taken - b.edge.taken).map(drawEdge),
  boxes.map((box) => drawBox(box, routes, status)),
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

export function drawGraph(graph, { status, at }) {
  const layout = layOut(graph);
  const [width, height] = [layout.width + 2 * MARGIN, layout.height + 2 * MARGIN];
  const passed = graph.nodes.filter((node) => node.visits).map((node) => node.name);
  const label = `It has passed ${passed.join(", ") || "no node"}, and is ${status}${at.length ? ` at ${at.join(", ")}` : ""}.`;
  const made = svg(
    "svg",
    {
      viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
      width,
      role: "img",
      "aria-label": label,
    },
    svg("defs", arrow(true), arrow(false)),
    drawBody(layout, status),
  );
  // It shrinks to fit, which may leave a wide one too small to read.
  const zoom = button(".link", "Full size", () => {
    const full = made.classList.toggle("full");
    fill(zoom, full ? "Fit" : "Full size");
    made.querySelector(".node[data-is]")?.scrollIntoView({ block: "nearest", inline: "center" });
  });
  return [width > FITS && zoom, h(".graph", { tabindex: 0 }, made)];
}
