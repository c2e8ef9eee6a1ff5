// Renders an alert's evidence graph with Cytoscape.js, and highlights the selected reason's edges.
// `createElement`, `loadPanel` and `queryAll` are defined in console.js.
"use strict";

const graphCard = document.querySelector("#ego-graph");
const nodeDetails = document.querySelector("#node-details");
const eventsPanel = document.querySelector("#events");
const placeholderText = nodeDetails.textContent;
const getColour = (name) => getComputedStyle(graphCard).getPropertyValue(`--${name}`);
const truncateName = (name) => (name.length > 14 ? `${name.slice(0, 6)}…${name.slice(-4)}` : name);
const FIT_PADDING = 16;
const MAX_FIT_ZOOM = 1.25;
const MAX_ADDED_NODES = 12;
const GOLDEN_ANGLE = 2.4; // in radians: any number of its multiples is spread evenly
const MIN_NODE_SPACING = { x: 84, y: 46 };

const egoGraph = cytoscape({
  container: document.querySelector("#canvas"),
  minZoom: 0.15,
  maxZoom: 4,
  boxSelectionEnabled: false,
  style: Object.entries({
    node: {
      width: "data(size)",
      height: "data(size)",
      label: "data(shortName)",
      color: getColour("muted"),
      "background-color": "#9aa7b8",
      "font-size": 12,
      "min-zoomed-font-size": 6,
      "text-valign": "bottom",
      "text-margin-y": 3,
      "text-outline-color": getColour("card-background"),
      "text-outline-width": 2,
    },
    "node[known_label = 0]": { "background-color": getColour("normal-label") },
    // The shape differs too, for users with red-green colour blindness.
    "node[known_label = 1]": { "background-color": getColour("danger"), shape: "diamond" },
    "node[?alerted]": { "border-color": getColour("warning"), "border-width": 3, color: getColour("text") },
    "node[?isCentre]": { "border-color": getColour("accent"), "border-width": 5, "font-weight": "bold" },
    edge: {
      width: 1,
      opacity: 0.6,
      "curve-style": "bezier",
      "line-color": "#9aa7b8",
      "target-arrow-color": "#9aa7b8",
      "target-arrow-shape": "triangle",
      "arrow-scale": 0.85,
    },
    "edge[?mattered]": {
      width: 2,
      opacity: 0.85,
      "line-color": getColour("accent"),
      "target-arrow-color": getColour("accent"),
    },
    "edge.selected": {
      width: 4,
      opacity: 1,
      "line-color": getColour("warning"),
      "target-arrow-color": getColour("warning"),
      "z-index": 1,
    },
    ".faded": { opacity: 0.15 },
  }).map(([selector, style]) => ({ selector, style })),
});

function fitViewport() {
  egoGraph.resize().fit(FIT_PADDING);
  if (egoGraph.zoom() > MAX_FIT_ZOOM) egoGraph.zoom(MAX_FIT_ZOOM).center();
}

// The force-directed layout packs a dense core so tightly that labels overlap. This moves apart
// each pair of positions that is closer than MIN_NODE_SPACING.
function resolveOverlaps(positions) {
  const spacing = MIN_NODE_SPACING;
  for (let iteration = 0; iteration < 40; iteration++) {
    positions.forEach((first, index) => {
      for (const second of positions.slice(index + 1)) {
        const [dx, dy] = [(second.x - first.x) / spacing.x, (second.y - first.y) / spacing.y || 0.01];
        const displacement = Math.max(0, 1 / Math.hypot(dx, dy) - 1) / 2;
        first.x -= displacement * dx * spacing.x;
        first.y -= displacement * dy * spacing.y;
        second.x += displacement * dx * spacing.x;
        second.y += displacement * dy * spacing.y;
      }
    });
  }
}

function runLayout() {
  const nodes = egoGraph.nodes();
  const scale = Math.min(1, Math.sqrt(nodes.length / 16));
  const boundingBox = { x1: 0, y1: 0, w: scale * (egoGraph.width() - 130), h: scale * (egoGraph.height() - 90) };
  // Initial positions in concentric rings by hop make an alert's layout nearly deterministic.
  const getRingLevel = (node) => (node.data("isCentre") ? 1 : -node.data("hop"));
  egoGraph.layout({ name: "concentric", concentric: getRingLevel, levelWidth: () => 1 }).run();
  egoGraph
    .layout({ name: "cose", animate: false, numIter: 400, nodeRepulsion: 400000, boundingBox })
    .run();
  const positions = nodes.map((node) => ({ ...node.position() }));
  resolveOverlaps(positions);
  nodes.positions((_, index) => positions[index]);
  fitViewport();
}

function selectNode(node) {
  egoGraph.elements().removeClass("faded");
  if (!node) return nodeDetails.replaceChildren(placeholderText);
  egoGraph.elements().not(node.closedNeighborhood()).addClass("faded");
  const { name, known_label, alert_id, isCentre } = node.data();
  const createLink = (text, href) => Object.assign(createElement("a", text), { href });
  const entityLink = createLink(name, `/entity?${new URLSearchParams({ id: name })}`);
  entityLink.className = "id";
  const labelText = ["labelled normal", "labelled anomalous"][known_label] ?? "no label";
  nodeDetails.replaceChildren(entityLink, ` · ${labelText} · ${node.indegree()} in, ${node.outdegree()} out here`);
  if (alert_id && !isCentre) nodeDetails.append(" · ", createLink("its alert", `/alerts/${alert_id}`));
}

function selectEdge(edge) {
  selectNode(null);
  const { event_count, ts, event_id, amount } = edge.data();
  const details = [`${edge.source().data("name")} → ${edge.target().data("name")}`];
  if (event_count) details.push(`${event_count} in the alert's slice`, `last at ${ts}`, `id ${event_id}`);
  if (amount !== undefined) details.push(`amount ${amount.toLocaleString("en", { maximumSignificantDigits: 15 })}`);
  nodeDetails.replaceChildren(details.join(" · "));
}

// The events panel states which reason is selected, and the edges of its transactions.
function highlightReason() {
  const { selectedReason, pairs = "[]" } = eventsPanel.querySelector("[data-pairs]")?.dataset ?? {};
  queryAll("[data-reason]").forEach((button, index) => (button.ariaPressed = `${index}` === selectedReason));
  egoGraph.remove(".added");
  egoGraph.edges().removeClass("selected");
  const nodesByName = new Map(egoGraph.nodes().map((node) => [node.data("name"), node]));
  // The ego-graph omits some counterparties, and an event alert's lacks those of its own slice.
  function addNode(name, neighbour) {
    const addedCount = egoGraph.nodes(".added").length;
    if (!neighbour || addedCount >= MAX_ADDED_NODES) return undefined;
    const [{ x, y }, angle] = [neighbour.position(), GOLDEN_ANGLE * addedCount];
    const position = { x: x + MIN_NODE_SPACING.x * Math.cos(angle), y: y + MIN_NODE_SPACING.x * Math.sin(angle) };
    const data = { name, shortName: truncateName(name), size: 14 };
    return nodesByName.set(name, egoGraph.add({ data, position, classes: "added" })).get(name);
  }
  for (const [src, dst] of JSON.parse(pairs)) {
    const source = nodesByName.get(src) ?? addNode(src, nodesByName.get(dst));
    const target = nodesByName.get(dst) ?? addNode(dst, source);
    if (!source || !target) continue;
    const data = { source: source.id(), target: target.id() };
    (source.edgesTo(target)[0] ?? egoGraph.add({ data, classes: "added" })).addClass("selected");
  }
}

async function renderGraph(scope) {
  document.querySelector("#graphml").search = `?scope=${scope}`;
  try {
    const response = await fetch(`${graphCard.dataset.graph}?scope=${scope}`);
    if (!response.ok) throw new Error(response.statusText);
    const { nodes, edges } = await response.json();
    // The node at index 0 is the alert's entity.
    const maxWeight = Math.max(1e-9, ...nodes.slice(1).map((node) => node.weight));
    const computeSize = (node, index) => (index ? 14 + 14 * Math.sqrt(Math.max(0, node.weight) / maxWeight) : 32);
    egoGraph.elements().remove();
    egoGraph.add({
      nodes: nodes.map((node, index) => ({
        data: {
          ...node,
          id: `${index}`,
          isCentre: !index,
          size: computeSize(node, index),
          shortName: truncateName(node.name),
        },
      })),
      edges: edges.map((data) => ({ data })),
    });
    runLayout();
    selectNode(null);
    highlightReason();
    graphCard.dataset.renderedScope = scope;
  } catch (error) {
    nodeDetails.replaceChildren(`The graph could not be drawn (${error.message}).`);
  }
}

egoGraph.on("tap", ({ target }) => {
  if (target.isEdge?.()) selectEdge(target);
  else selectNode(target.isNode?.() ? target : null);
});
eventsPanel.addEventListener("load", highlightReason);
for (const button of queryAll("[data-reason]")) {
  button.addEventListener("click", () => {
    loadPanel(eventsPanel, button.ariaPressed === "true" ? eventsPanel.dataset.panel : button.dataset.reason);
  });
}
document.querySelector("#fit-graph").addEventListener("click", fitViewport);
document.querySelector("#whole-case")?.addEventListener("click", ({ currentTarget: button }) => {
  button.ariaPressed = button.ariaPressed !== "true";
  renderGraph(button.ariaPressed === "true" ? "case" : "alert");
});
renderGraph("alert");
