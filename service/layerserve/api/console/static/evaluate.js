// The Evaluate tab: metrics on a data file and, for a classifier, the confusion matrix and per-class metrics.

import { createDatasetControls } from "./datafile.js";
import {
  createCard,
  createColumns,
  createHandler,
  createHtml,
  createLiveRegion,
  createNote,
  createRow,
  createScrollArea,
  createStatsGrid,
  createTable,
  setChildren,
} from "./dom.js";
import { formatCount, formatDecimal } from "./format.js";

const MAX_MATRIX_CLASSES = 100;

function getCellClass(count, isDiagonal) {
  if (count === 0) return "empty";
  return isDiagonal ? "correct" : null;
}

function createConfusionMatrix({ labels, matrix, nan_count: nanCount }) {
  if (labels.length > MAX_MATRIX_CLASSES) {
    return createNote(
      `At most ${MAX_MATRIX_CLASSES} classes are drawn, got ${labels.length}. The API returns the matrix.`,
    );
  }

  function createMatrixRow(counts, trueIndex) {
    const total = counts.reduce((sum, count) => sum + count, 0);
    const cells = counts.map((count, predictedIndex) => {
      const attributes = {
        class: getCellClass(count, trueIndex === predictedIndex),
        title: `${labels[trueIndex]}, predicted as ${labels[predictedIndex]}`,
        style: { "--intensity": `${count === 0 ? 0 : 14 + (34 * count) / total}%` },
      };
      return createHtml("td", attributes, count === 0 ? "·" : count);
    });
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, labels[trueIndex]), cells);
  }

  const headings = labels.map((label) => createHtml("th", { scope: "col" }, label));
  const table = createHtml(
    "table",
    { class: "matrix" },
    createHtml("thead", {}, createHtml("tr", {}, createHtml("th"), headings)),
    createHtml("tbody", {}, matrix.map(createMatrixRow)),
  );
  return [
    createNote("Rows are true classes, and columns are predicted classes."),
    nanCount > 0 && createNote(`Predictions that are NaN, and so are in no column: ${formatCount(nanCount)}.`),
    createScrollArea("Confusion matrix", table),
  ];
}

function createClassCards(confusion, titleSuffix) {
  const rows = confusion.classes.map(({ label, precision, recall, f1, support }) => [
    label,
    ...[precision, recall, f1].map((value) => value.toFixed(3)),
    formatCount(support),
  ]);
  const table = createTable(["Class", "#Precision", "#Recall", "#F1", "#Samples"], rows);
  return createColumns(
    createCard(`Confusion matrix${titleSuffix}`, createConfusionMatrix(confusion)),
    createCard(`Classes${titleSuffix}`, createScrollArea("Classes", table)),
  );
}

export function createEvaluateTab(model) {
  const resultContainer = createLiveRegion();
  const matrixCheckbox = createHtml("input", {
    type: "checkbox",
    name: "confusion_matrix",
    value: "true",
    checked: true,
  });
  const controls = createDatasetControls(model);
  const onsubmit = createHandler(resultContainer, async () => {
    const { results, samples, confusion } = await controls.postDataset(`${model.path}:evaluate`);
    const metrics = Object.entries(results).map(([name, value]) => [name, formatDecimal(value)]);
    const outputs = Object.entries(confusion ?? {});
    setChildren(
      resultContainer,
      createCard("Results", createStatsGrid([...metrics, ["samples", formatCount(samples)]])),
      outputs.map(([name, outputConfusion]) =>
        createClassCards(outputConfusion, outputs.length > 1 ? ` of ${name}` : ""),
      ),
    );
  });
  const buttons = createRow(
    createHtml("button", { class: "primary" }, "Evaluate"),
    createHtml("label", { class: "row" }, matrixCheckbox, "Confusion matrix"),
  );
  return [createCard("Evaluate a file", createHtml("form", { onsubmit }, controls.elements, buttons)), resultContainer];
}
