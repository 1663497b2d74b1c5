// The layer graph, drawn top to bottom: each layer is one row below the lowest of its input layers.

import { createSvg } from "./dom.js";
import { formatShape, truncateText } from "./format.js";

const BOX = { width: 184, height: 42 };
const GAP = { horizontal: 16, vertical: 24 };
const MIN_SCALE = 0.68; // a wide graph is scaled down to fit, and scrolls below this scale
const WAYPOINT_WIDTH = 12; // the width reserved for an edge in each row that it crosses

/** Return rows of nodes. An edge that skips rows gets a waypoint node in each, which routes it beside the boxes. */
function assignRows(layers) {
  const nodesByName = new Map();
  const rows = [];

  function addNode(node) {
    rows[node.rowIndex] ??= [];
    rows[node.rowIndex].push(node);
    return node;
  }

  // All long edges from a layer share one chain of waypoints, which keeps a DenseNet narrow.
  function extendChain(source, lastRowIndex) {
    source.chain ??= [source];
    for (let rowIndex = source.rowIndex + source.chain.length; rowIndex <= lastRowIndex; rowIndex++) {
      source.chain.push(addNode({ rowIndex, width: WAYPOINT_WIDTH, sources: [source.chain.at(-1)] }));
    }
    return source.chain[lastRowIndex - source.rowIndex];
  }

  for (const layer of layers) {
    // A shared layer may have an input from a later layer. That edge would form a cycle, so only the table lists it.
    const inputNodes = [...new Set(layer.inputs)].map((name) => nodesByName.get(name)).filter(Boolean);
    const rowIndex = Math.max(-1, ...inputNodes.map((node) => node.rowIndex)) + 1;
    const sources = inputNodes.map((node) => extendChain(node, rowIndex - 1));
    nodesByName.set(layer.name, addNode({ layer, rowIndex, width: BOX.width, sources }));
  }
  return rows;
}

/** Set each node's `x` as close to the mean `x` of its sources as is possible without overlap. */
function assignHorizontalPositions(rows) {
  for (const row of rows) {
    for (const node of row) {
      node.targetX = node.sources.reduce((sum, source) => sum + source.x, 0) / Math.max(1, node.sources.length);
    }
    row.sort((a, b) => a.targetX - b.targetX);
    let minLeft = -Infinity;
    for (const node of row) {
      node.x = Math.max(node.targetX, minLeft + node.width / 2);
      minLeft = node.x + node.width / 2 + GAP.horizontal;
    }
    // Boxes are weighted far above waypoints, so that the main path stays straight and skip connections bend.
    const computeWeightedSum = (getTerm) => row.reduce((sum, node) => sum + node.width ** 4 * getTerm(node), 0);
    const meanOffset = computeWeightedSum((node) => node.x - node.targetX) / computeWeightedSum(() => 1);
    for (const node of row) node.x -= meanOffset;
  }
}

const computeTop = (node) => node.rowIndex * (BOX.height + GAP.vertical);

function drawEdge(source, node) {
  const startY = computeTop(source) + BOX.height;
  const endY = computeTop(node);
  const curve = `M${source.x},${startY} C${source.x},${startY + 14} ${node.x},${endY - 18} ${node.x},${endY - 4}`;
  return createSvg("path", {
    d: `${curve} V${node.layer ? endY : endY + BOX.height}`,
    "marker-end": node.layer ? "url(#arrow)" : null,
  });
}

function getBoxClass(node) {
  if (!node.sources.length) return "source";
  return node.layer.params > 0 ? "weighted" : null;
}

function drawBox(node, onSelect) {
  const { name, class_name: className, output_shapes: outputShapes } = node.layer;
  const shapeText = formatShape(outputShapes);
  const detail = `${truncateText(className, 28 - Math.min(20, shapeText.length))} ${shapeText}`;
  return createSvg(
    "g",
    {
      class: getBoxClass(node),
      transform: `translate(${node.x} ${computeTop(node)})`,
      onclick: () => onSelect(node.layer),
    },
    createSvg("title", {}, `${name}\n${className} ${shapeText}`),
    createSvg("rect", { x: -BOX.width / 2, ...BOX, rx: 8 }),
    createSvg("text", { y: 18 }, truncateText(name, 22)),
    createSvg("text", { y: 33, class: "detail" }, truncateText(detail, 30)),
  );
}

/** Return an SVG diagram of `layers`. A click on a box calls `onSelect(layer)`. */
export function createDiagram(layers, onSelect) {
  const rows = assignRows(layers);
  assignHorizontalPositions(rows);
  const nodes = rows.flat();
  const left = nodes.reduce((min, node) => Math.min(min, node.x - node.width / 2), 0) - 4;
  const width = nodes.reduce((max, node) => Math.max(max, node.x + node.width / 2), 0) + 4 - left;
  const height = rows.length * (BOX.height + GAP.vertical) - GAP.vertical + 8;
  const style = { "min-width": `${width * MIN_SCALE}px` };
  const marker = { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto" };
  const edges = nodes.map((node) => node.sources.map((source) => drawEdge(source, node)));
  return createSvg(
    "svg",
    {
      class: "diagram",
      width,
      viewBox: `${left} -4 ${width} ${height}`,
      role: "img",
      "aria-label": "Layer graph",
      style,
    },
    createSvg("marker", marker, createSvg("path", { d: "M0,0 L6,3 L0,6 z" })),
    createSvg("g", {}, edges),
    nodes.filter((node) => node.layer).map((node) => drawBox(node, onSelect)),
  );
}
