// The graph, laid out by dagre, with the active nodes lit.

const NODE_HEIGHT = 30;
const SMALLEST_SCALE = 0.6;
const MOST_EDGES = 300; // Laying out more would hold the page up for seconds.
const MARGIN = 14;
const NO_GRAPH = { nodes: [START], edges: [] }; // for events before the first declaration

const isTerminal = (id) => [START, END].includes(id.split(":").at(-1));
const labelOf = (id) => nodeName(clip(id.split(":").at(-1), 28));

/** The nodes that an edge was declared between, though it may be drawn into their subgraphs. */
function declaredEnds({ source, target }) {
  const [from, to] = [source.split(":"), target.split(":")];
  const depth = from.findIndex((name, at) => name !== to[at]) + 1 || from.length;
  return [from, to].map((names) => names.slice(0, depth).join(":"));
}

function textWidth(text, size) {
  textWidth.context ??= h("canvas").getContext("2d");
  textWidth.context.font = `500 ${size}px ${getComputedStyle(document.body).fontFamily}`;
  return textWidth.context.measureText(text).width;
}

function layOut({ nodes, edges }) {
  const graph = new dagre.graphlib.Graph({ compound: true });
  graph.setGraph({ nodesep: 22, edgesep: 14, ranksep: 30, marginx: MARGIN, marginy: MARGIN });
  // dagre keeps ids as the keys of plain objects, so it gets numbered ones.
  const keys = new Map();
  const add = (id, shape) => {
    keys.set(id, `n${keys.size}`);
    graph.setNode(keys.get(id), { id, ...shape });
    const group = groupOf(id);
    if (group && !keys.has(group)) add(group, { isGroup: true });
    if (group) graph.setParent(keys.get(id), keys.get(group));
  };
  for (const id of nodes) {
    const width = textWidth(labelOf(id), 13) + 26;
    if (!isTerminal(id)) add(id, { width: Math.max(width, 84), height: NODE_HEIGHT });
    else add(id, groupOf(id) ? { width: 10, height: 10 } : { width, height: 22 });
  }
  for (const edge of edges) {
    if (!keys.has(edge.source) || !keys.has(edge.target)) continue;
    const ends = [keys.get(edge.source), keys.get(edge.target)];
    const text = edge.data === edge.target ? "" : isolate(clip(edge.data ?? "", 18));
    const label = text ? { width: textWidth(text, 11), height: 12, labelpos: "c" } : {};
    graph.setEdge(...ends, { ...edge, text, ...label });
  }
  dagre.layout(graph);
  return graph;
}

/** The nodes alone, one under another. */
function layOutInRows({ nodes }) {
  const graph = new dagre.graphlib.Graph();
  const tasks = nodes.filter((id) => !isTerminal(id));
  const pitch = NODE_HEIGHT + 16;
  tasks.forEach((id, index) => {
    graph.setNode(`n${index}`, {
      id,
      x: 120,
      y: (index + 0.75) * pitch,
      width: 220,
      height: NODE_HEIGHT,
    });
  });
  return graph.setGraph({ width: 240, height: (tasks.length + 0.5) * pitch });
}

/** A smooth path from the first point to the last, drawn towards those between. */
function curve(points) {
  const at = ({ x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const between = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const bends = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${at(point)} ${at(index === points.length - 3 ? next : between(point, next))}`;
  });
  return `M${at(points[0])}${bends.join("") || `L${at(points.at(-1))}`}`;
}

/** An edge from a node to itself, as an ear on its right side. */
function selfLoop({ x, y, width }) {
  const side = x + width / 2;
  return `M${side} ${y - 7}C${side + 28} ${y - 20} ${side + 28} ${y + 20} ${side + 1} ${y + 7}`;
}

function drawEdge(edge, source) {
  const d = edge.source === edge.target ? selfLoop(source) : curve(edge.points);
  return svg(
    "g",
    { class: `edge${edge.conditional ? " conditional" : ""}` },
    svg("path", { d }),
    edge.text && svg("text", { x: edge.x, y: edge.y }, edge.text),
  );
}

function drawNode({ id, x, y, width, height, isGroup }) {
  const kind = isGroup ? "group" : isTerminal(id) ? "terminal" : "task";
  const [left, top] = [x - width / 2, y - height / 2];
  const isDot = kind === "terminal" && groupOf(id);
  return svg(
    "g",
    { class: `node ${kind}`, "data-node": id },
    svg("title", {}, id.split(":").map(nodeName).join(" › ")),
    svg("rect", { x: left, y: top, width, height, rx: kind === "terminal" ? height / 2 : 7 }),
    !isDot && svg("text", isGroup ? { x: left + 6, y: top - 8 } : { x, y }, labelOf(id)),
    svg("text", { class: "badge", x: left + width + 12, y: top - 8 }),
  );
}

/** The left side and the width of the picture. dagre's own leave out the bends of edges. */
function extent(graph) {
  const bends = graph.edges().flatMap((ends) => (ends.v === ends.w ? [] : graph.edge(ends).points));
  const left = bends.reduce((least, { x }) => Math.min(least, x - MARGIN), 0);
  const right = bends.reduce((most, { x }) => Math.max(most, x + MARGIN), graph.graph().width);
  return { left, width: right - left };
}

function drawGraph(drawing) {
  const crowded = drawing.edges.length > MOST_EDGES;
  const graph = crowded ? layOutInRows(drawing) : layOut(drawing);
  const { left, width } = extent(graph);
  const { height } = graph.graph();
  const laid = graph.nodes().map((key) => graph.node(key));
  const byLayer = [
    ...laid.filter((node) => node.isGroup).sort((a, b) => a.id.length - b.id.length),
    ...laid.filter((node) => !node.isGroup),
  ];
  const nodes = new Map(byLayer.map((node) => [node.id, drawNode(node)]));
  const edges = graph
    .edges()
    .map((ends) => [graph.edge(ends), drawEdge(graph.edge(ends), graph.node(ends.v))]);
  const arrow = (id) =>
    svg(
      "marker",
      {
        id,
        viewBox: "0 0 8 8",
        refX: 7,
        refY: 4,
        markerWidth: 8,
        markerHeight: 8,
        markerUnits: "userSpaceOnUse",
        orient: "auto",
      },
      svg("path", { d: "M0 0.5L8 4L0 7.5z" }),
    );
  const picture = svg(
    "svg",
    { viewBox: `${left} 0 ${width} ${height}`, role: "img" },
    svg("defs", {}, arrow("arrow"), arrow("arrow-taken")),
    [...nodes.values()],
    edges.map(([, element]) => element),
  );
  const note = crowded && h("p.dim", "This graph has too many edges to draw.");
  return { picture, note, nodes, edges, width, height };
}

class GraphView {
  #drawn = new WeakMap();
  #element = byId("graph");

  constructor(chooseNode) {
    this.#element.onclick = ({ target }) => {
      const id = target.closest(".task, .group")?.dataset.node;
      if (id) chooseNode(id.split(":").at(-1));
    };
    byId("zoom").onclick = ({ target }) => {
      target.ariaPressed = String(byId("explorer").classList.toggle("zoomed"));
    };
    new ResizeObserver(() => this.#fit()).observe(this.#element);
  }

  show(event) {
    const drawing = event.log.data.drawings[event.drawing] ?? NO_GRAPH;
    if (!this.#drawn.has(drawing)) this.#drawn.set(drawing, drawGraph(drawing));
    const graph = this.#drawn.get(drawing);
    if (graph !== this.graph) {
      this.graph = graph;
      fill(this.#element, graph.note, graph.picture);
      this.#fit();
    }
    this.#light(activity(event));
  }

  #light({ nodes, edges }) {
    for (const [id, element] of this.graph.nodes) {
      const { phase = "", tasks = 0, done } = nodes.get(id) ?? {};
      element.dataset.phase = phase;
      element.lastChild.textContent = tasks > 1 ? `${done}/${tasks}` : "";
    }
    for (const [edge, element] of this.graph.edges) {
      const [source, target] = declaredEnds(edge);
      const joined = edges.has(edgeKey("", target)) && !edge.conditional;
      element.classList.toggle("taken", joined || edges.has(edgeKey(source, target)));
    }
    const active = [...nodes].map(([id, { phase }]) => `${id} ${phase}`);
    this.graph.picture.ariaLabel = `Active nodes: ${listed(active) || "none"}`;
    this.#follow();
  }

  /** Shrinks the picture to its pane, but not until its names cannot be read. */
  #fit() {
    if (!this.graph) return;
    const { picture, width, height } = this.graph;
    const fitting = Math.min(
      1.1,
      (this.#element.offsetWidth - 2) / width,
      (this.#element.offsetHeight - 2) / height,
    );
    const scale = Math.max(fitting, SMALLEST_SCALE);
    this.overflows = scale > fitting;
    styled(picture, { width: `${width * scale}px`, height: `${height * scale}px` });
    this.#follow();
  }

  #follow() {
    if (!this.overflows) return;
    const lit = this.graph.picture.querySelector('.task:not([data-phase=""])');
    if (!lit) return;
    // Not `scrollIntoView`, which would scroll the page as well.
    const [box, pane] = [lit, this.#element].map((each) => each.getBoundingClientRect());
    const beyond = (low, high) =>
      Math.min(box[low] - pane[low] - 40, 0) || Math.max(box[high] - pane[high] + 40, 0);
    this.#element.scrollBy(beyond("left", "right"), beyond("top", "bottom"));
  }
}
