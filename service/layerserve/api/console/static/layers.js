// The Layers tab: the summary, the layer graph and the layer table.

import { callApi } from "./api.js";
import { createDiagram } from "./diagram.js";
import { createCard, createHtml, createScrollArea, createStatsGrid, createTable, setChildren } from "./dom.js";
import { formatCount, formatShape } from "./format.js";

const MAX_SIDE_BY_SIDE_WIDTH = 520; // a wider diagram is placed above the table

function createLayerCells(layer) {
  const inputNames = layer.inputs.length > 0 ? ` of ${layer.inputs.join(", ")}` : null;
  return [
    [layer.name, createHtml("div", { class: "muted" }, layer.class_name, inputNames)],
    createHtml("code", {}, formatShape(layer.output_shapes)),
    formatCount(layer.params),
  ];
}

export function createLayersTab({ path, summary }) {
  const { params, inputs, class_name: className } = summary;
  // The summary of a Sequential model does not list its input layer.
  const inputLayer = {
    name: summary.layers[0]?.inputs[0],
    class_name: "InputLayer",
    output_shapes: [inputs[0].shape],
    params: 0,
    inputs: [],
  };
  const layers = className === "Sequential" ? [inputLayer, ...summary.layers] : summary.layers;
  const table = createTable(["Layer", "Output", "#Params"], layers.map(createLayerCells));

  function selectLayer(layer) {
    table.querySelector(".selected")?.classList.remove("selected");
    const row = table.tBodies[0].rows[layers.indexOf(layer)];
    row.classList.add("selected");
    row.scrollIntoView({ block: "nearest" });
  }

  const summaryText = createHtml("pre", { tabindex: 0 });
  const loadSummaryText = async () =>
    setChildren(summaryText, await callApi("GET", `${path}/summary?format=text`).catch((error) => error.message));
  const totals = {
    Layers: summary.layers.length,
    Parameters: params.total,
    Trainable: params.trainable,
    "Non-trainable": params.non_trainable,
  };
  const diagram = createDiagram(layers, selectLayer);
  const diagramArea = createScrollArea("Graph", diagram);
  requestAnimationFrame(() => (diagramArea.scrollLeft = (diagramArea.scrollWidth - diagramArea.clientWidth) / 2));
  const layout = diagram.getAttribute("width") > MAX_SIDE_BY_SIDE_WIDTH ? "stack" : "columns";
  return [
    createCard(
      "Summary",
      createStatsGrid(Object.entries(totals).map(([name, value]) => [name, formatCount(value)])),
      createHtml("details", { ontoggle: loadSummaryText }, createHtml("summary", {}, "As text"), summaryText),
    ),
    createHtml(
      "div",
      { class: layout },
      createCard("Graph", diagramArea),
      createCard("Layers", createScrollArea("Layers", table)),
    ),
  ];
}
