// Lays a graph out from top to bottom, in layers. A block is a box around the layout of its body.

const [GAP_X, GAP_Y, PAD, TITLE] = [22, 30, 18, 24];
export const NAME_CHARS = 24;

const parentOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf("/")));
export const leafOf = (name) => name.slice(name.lastIndexOf("/") + 1);
const within = (block, name) => (block ? `${block}/${name}` : name);

/** Gives `{ width, height, boxes, routes }` for the body of `block`, or "" for the whole graph. */
export function layOut(graph, block = "") {
  const dot = (name) => ({ name: within(block, name), dot: name, width: 12, height: 12 });
  const edges = graph.edges.filter((edge) => parentOf(edge.source) === block);
  const ends = edges.some((edge) => leafOf(edge.target) === "END") ? [dot("END")] : [];
  const boxes = [
    dot("START"),
    ...graph.nodes.filter((n) => parentOf(n.name) === block).map((n) => boxOf(graph, n)),
    ...ends,
  ];
  const plain = boxes.filter((box) => !box.dot && !box.body);
  const isChain = new Set(edges.map((edge) => edge.source)).size * 1.5 > edges.length;
  const widest = Math.max(...plain.map((box) => box.width));
  if (isChain) for (const box of plain) box.width = widest;
  const named = new Map(boxes.map((box) => [box.name, box]));
  const routes = edges.map((edge) => ({
    edge,
    from: named.get(edge.source),
    to: named.get(edge.target),
  }));
  const layers = intoLayers(boxes, routes);
  return { ...place(layers, routes), boxes, routes };
}

function boxOf(graph, node) {
  const width = Math.max(116, 54 + 7.3 * Math.min(NAME_CHARS, leafOf(node.name).length));
  if (!graph.edges.some((edge) => edge.source === `${node.name}/START`))
    return { ...node, width, height: 42 };
  const body = layOut(graph, node.name);
  return {
    ...node,
    body,
    top: TITLE,
    width: Math.max(width + 70, body.width + 2 * PAD),
    height: body.height + TITLE + PAD - 4,
  };
}

/** An edge that closes a cycle points up. One that spans layers gets a waypoint in each. */
function intoLayers(boxes, routes) {
  const [open, order] = [new Set(), []];
  const visit = (box) => {
    box.layer = 0;
    open.add(box);
    for (const route of routes.filter(({ from }) => from === box)) {
      route.back = open.has(route.to);
      if (route.to.layer === undefined) visit(route.to);
    }
    open.delete(box);
    order.unshift(box);
  };
  for (const box of boxes) if (box.layer === undefined) visit(box);
  for (const box of order) {
    for (const { from, to, back } of routes)
      if (from === box && !back) to.layer = Math.max(to.layer, box.layer + 1);
  }
  const end = boxes.find((box) => box.dot === "END");
  if (end) end.layer = 1 + Math.max(...boxes.filter((box) => box !== end).map((box) => box.layer));
  const layers = [];
  for (const box of boxes) (layers[box.layer] ??= []).push(Object.assign(box, { above: [] }));
  for (const route of routes) {
    if (route.from === route.to) {
      route.from.margin = 14;
      continue;
    }
    const [upper, lower] = route.back ? [route.to, route.from] : [route.from, route.to];
    route.stops = [upper];
    for (let layer = upper.layer + 1; layer < lower.layer; layer++) {
      route.stops.push({ width: 4, height: 0, waypoint: true, above: [route.stops.at(-1)] });
      layers[layer].push(route.stops.at(-1));
    }
    lower.above.push(route.stops.at(-1));
    route.stops.push(lower);
  }
  return layers;
}

/** Each thing goes under the mean of what leads to it, as near as its neighbours allow. */
function place(layers, routes) {
  const room = (item) => item.width / 2 + (item.margin ?? 0);
  const mean = (numbers) => numbers.reduce((sum, n) => sum + n, 0) / (numbers.length || 1);
  const solid = (items) =>
    items.some((item) => !item.waypoint) ? items.filter((item) => !item.waypoint) : items;
  let top = 0;
  for (const layer of layers) {
    const depth = Math.max(...layer.map((item) => item.height));
    for (const item of layer) item.wish = mean(solid(item.above).map((each) => each.x));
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
  for (const waypoints of routes.map((route) => route.stops?.slice(1, -1) ?? [])) {
    const x = Math.max(...waypoints.map((each) => each.x));
    if (waypoints.every((each) => layers.some((layer) => layer.at(-1) === each)))
      for (const each of waypoints) each.x = x;
  }
  const all = layers.flat();
  const left = Math.min(...all.map((item) => item.x - room(item)));
  for (const item of all) item.x -= left;
  return { width: Math.max(...all.map((item) => item.x + room(item))), height: top - GAP_Y };
}
