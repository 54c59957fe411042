// Lays a graph out from top to bottom, in layers. A block is a box around the layout of its body.

const [GAP_X, GAP_Y, PAD] = [18, 30, 14];
const LABEL = { height: 14, charWidth: 7 };

const parentOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf("/")));
export const leafOf = (name) => name.slice(name.lastIndexOf("/") + 1);
const within = (block, name) => (block ? `${block}/${name}` : name);

/**
 * Gives `{ width, height, boxes, routes }` for the body of `block`, or "" for the whole graph.
 * Each node comes with the `width` and `height` that its own text needs.
 */
export function layOut(graph, block = "") {
  const dot = (name) => ({ name: within(block, name), dot: name, width: 12, height: 12 });
  const edges = graph.edges.filter((edge) => parentOf(edge.source) === block);
  const ends = edges.some((edge) => leafOf(edge.target) === "END") ? [dot("END")] : [];
  const boxes = [
    dot("START"),
    ...graph.nodes.filter((n) => parentOf(n.name) === block).map((n) => boxOf(graph, n)),
    ...ends,
  ];
  const named = new Map(boxes.map((box) => [box.name, box]));
  const routes = edges.map((edge) => ({
    edge,
    from: named.get(edge.source),
    to: named.get(edge.target),
  }));
  const layers = intoLayers(boxes, routes);
  const alone = layers
    .filter((layer) => layer.length === 1)
    .flat()
    .filter((item) => item.kind && !item.body);
  const widest = Math.max(...alone.map((box) => box.width));
  for (const box of alone) box.width = widest;
  return { ...place(layers, routes), boxes, routes };
}

function boxOf(graph, node) {
  if (!graph.edges.some((edge) => edge.source === `${node.name}/START`)) return { ...node };
  const body = layOut(graph, node.name);
  return {
    ...node,
    body,
    top: node.height,
    width: Math.max(node.width, body.width + 2 * PAD),
    height: node.height + body.height + PAD,
  };
}

/** Numbers the layers, and marks as `back` each edge that closes a cycle. */
function rank(boxes, routes) {
  const leaving = Map.groupBy(routes, (route) => route.from);
  const [open, order] = [new Set(), []];
  const visit = (box) => {
    box.layer = 0;
    open.add(box);
    for (const route of leaving.get(box) ?? []) {
      route.back = open.has(route.to);
      if (route.to.layer === undefined) visit(route.to);
    }
    open.delete(box);
    order.unshift(box);
  };
  for (const box of boxes) if (box.layer === undefined) visit(box);
  for (const box of order) {
    for (const { to, back } of leaving.get(box) ?? [])
      if (!back) to.layer = Math.max(to.layer, box.layer + 1);
  }
  const end = boxes.find((box) => box.dot === "END");
  if (end) end.layer = 1 + Math.max(...boxes.filter((box) => box !== end).map((box) => box.layer));
}

/** Adds a layer without nodes where an edge needs room for its label, or to part from its twin. */
function makeRoom(boxes, routes) {
  const pairs = Map.groupBy(routes, ({ edge }) => `${edge.source} ${edge.target}`);
  const below = new Set();
  for (const twins of pairs.values()) {
    twins.forEach((route, index) => {
      const { from, to, back, edge } = Object.assign(route, { twin: index });
      if (from !== to && (edge.on || index)) below.add(from.layer - (back ? 1 : 0));
    });
  }
  for (const box of boxes) box.layer += [...below].filter((layer) => layer < box.layer).length;
}

/** An edge that spans layers gets a waypoint in each. The one next to its source has its label. */
function intoLayers(boxes, routes) {
  rank(boxes, routes);
  makeRoom(boxes, routes);
  const layers = Array.from({ length: 1 + Math.max(...boxes.map((box) => box.layer)) }, () => []);
  for (const box of boxes) layers[box.layer].push(Object.assign(box, { above: [] }));
  for (const route of routes) {
    if (route.from === route.to) {
      route.from.margin = 14 + 8 * route.twin;
      continue;
    }
    const [upper, lower] = route.back ? [route.to, route.from] : [route.from, route.to];
    route.stops = [upper];
    for (let layer = upper.layer + 1; layer < lower.layer; layer++) {
      route.stops.push({ width: 4, height: 0, waypoint: true, above: [route.stops.at(-1)] });
      layers[layer].push(route.stops.at(-1));
    }
    if (route.edge.on) {
      route.label = route.stops.at(route.back ? -1 : 1);
      route.label.width = route.edge.on.length * LABEL.charWidth;
      route.label.height = LABEL.height;
    }
    lower.above.push(route.stops.at(-1));
    route.stops.push(lower);
  }
  return layers;
}

/** END goes under START. All else goes under what leads to it, as near as its neighbours allow. */
function place(layers, routes) {
  const room = (item) => item.width / 2 + (item.margin ?? 0);
  const mean = (numbers) => numbers.reduce((sum, n) => sum + n, 0) / (numbers.length || 1);
  const solid = (items) =>
    items.some((item) => !item.waypoint) ? items.filter((item) => !item.waypoint) : items;
  let top = 0;
  for (const layer of layers) {
    const depth = Math.max(...layer.map((item) => item.height));
    for (const item of layer) {
      const above = item.dot === "END" ? layers[0] : solid(item.above);
      item.wish = mean(above.map((each) => each.x));
    }
    layer.sort((a, b) => a.wish - b.wish);
    layer.forEach((item, index) => {
      const left = layer[index - 1];
      item.x = left ? Math.max(item.wish, left.x + room(left) + GAP_X + room(item)) : item.wish;
      Object.assign(item, { y: top + (depth - item.height) / 2, band: [top, top + depth] });
    });
    const drift = mean(solid(layer).map((item) => item.x - item.wish));
    for (const item of layer) item.x -= drift;
    top += depth + GAP_Y;
  }
  // An edge that keeps to the right of all else can run straight.
  const outermost = new Set(layers.map((layer) => layer.at(-1)));
  for (const waypoints of routes.map((route) => route.stops?.slice(1, -1) ?? [])) {
    const x = Math.max(...waypoints.map((each) => each.x));
    if (waypoints.every((each) => outermost.has(each))) for (const each of waypoints) each.x = x;
  }
  const all = layers.flat();
  const left = Math.min(...all.map((item) => item.x - room(item)));
  for (const item of all) item.x -= left;
  return { width: Math.max(...all.map((item) => item.x + room(item))), height: top - GAP_Y };
}
