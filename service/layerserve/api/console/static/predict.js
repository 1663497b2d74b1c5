// The Predict tab: a prediction from typed values or from an image file.

import { appendQuery, callApi, hasApiKey } from "./api.js";
import { createScalingField, hasImageInput } from "./datafile.js";
import {
  createCard,
  createColumns,
  createDropZone,
  createField,
  createHandler,
  createHtml,
  createLiveRegion,
  createNote,
  createRow,
  createStack,
  setChildren,
} from "./dom.js";
import { formatDecimal, formatShape, truncateText } from "./format.js";

const MAX_FIELDS = 16; // an example with more values is entered as JSON
const MAX_PREFILLED_VALUES = 5000;
const DEFAULT_DYNAMIC_SIZE = 4; // the initial size of a dynamic dimension
const TOP_CLASS_COUNT = 5;
const MAX_RESPONSE_CHARACTERS = 20000;

const quoteShellArgument = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const getZeroValue = (dtype) => ({ string: "", bool: false })[dtype] ?? 0;

/**
 * Return the `element` that edits one model input, and `readJson()`, which returns the example as JSON text.
 * Values stay text because a Number would round large integer ids.
 */
function createInputEditor({ name, shape, dtype }) {
  const sizes = shape.slice(1).map((size) => size ?? DEFAULT_DYNAMIC_SIZE);
  const valueCount = sizes.reduce((product, size) => product * size, 1);
  if (sizes.length <= 1 && valueCount <= MAX_FIELDS && !shape.includes(null, 1)) {
    const inputs = Array.from({ length: valueCount }, () =>
      createHtml("input", { value: String(getZeroValue(dtype)), autocomplete: "off" }),
    );
    const fields = inputs.map((input, index) => createField(valueCount > 1 ? `${name} [${index}]` : name, input));
    // JSON requires a digit before the decimal point.
    const readValue = ({ value }) =>
      dtype === "string" ? JSON.stringify(value) : value.trim().replace(/^(-?)\./, "$10.");
    return {
      element: createHtml("div", { class: valueCount > 1 ? "fields" : "stack" }, fields),
      readJson: () => (sizes.length ? `[${inputs.map(readValue).join(", ")}]` : readValue(inputs[0])),
    };
  }
  let initialText = "";
  if (valueCount <= MAX_PREFILLED_VALUES) {
    const zeros = sizes.reduceRight((item, size) => Array(size).fill(item), getZeroValue(dtype));
    initialText = JSON.stringify(zeros).replaceAll(",", ", ").replaceAll("], ", "],\n ");
  }
  const attributes = { rows: sizes.length > 1 ? 9 : 3, spellcheck: "false", placeholder: "One example, as JSON" };
  const textArea = createHtml("textarea", attributes, initialText);
  return {
    element: createField(`${name} ${formatShape(shape.slice(1))}`, textArea),
    readJson: () => textArea.value.trim().replace(/\n\s*/g, " "),
  };
}

function createRanking(scores, labels) {
  const topClasses = scores
    .map((score, index) => ({ score, index }))
    .sort((a, b) => b.score - a.score)
    .slice(0, TOP_CLASS_COUNT);
  const createClassRow = ({ score, index }) => [
    createHtml("span", { class: "name" }, labels?.length === scores.length ? labels[index] : `class ${index}`),
    createHtml("div", { class: "track" }, createHtml("div", { style: { width: `${score * 100}%` } })),
    createHtml("span", { class: "number" }, formatDecimal(score)),
  ];
  return createHtml("div", { class: "ranking" }, topClasses.map(createClassRow));
}

const isScoreVector = (row) =>
  Array.isArray(row) && row.length > 1 && row.every((value) => typeof value === "number" && value >= 0 && value <= 1);

function createPredictionView(response, { outputs, labels }) {
  const [prediction] = response.predictions;
  const hasMultipleOutputs = outputs.length > 1;
  const rankings = outputs
    .map(({ name }) => [name, hasMultipleOutputs ? prediction[name] : prediction])
    .filter(([, row]) => isScoreVector(row))
    .map(([name, row]) => [hasMultipleOutputs && createNote(name), createRanking(row, labels)]);
  const text = truncateText(JSON.stringify(response), MAX_RESPONSE_CHARACTERS);
  const body = createHtml("pre", { class: "wrapped", tabindex: 0 }, text);
  return [
    rankings,
    createHtml("details", { open: !rankings.length }, createHtml("summary", {}, "Response body"), body),
  ];
}

function createCurlCard({ path, body, contentType }) {
  const lines = [
    `curl ${quoteShellArgument(new URL(path, location.href).href)}`,
    hasApiKey() ? '-H "Authorization: Bearer $LAYERSERVE_API_KEY"' : null,
    `-H ${quoteShellArgument(`Content-Type: ${contentType}`)}`,
    body instanceof File
      ? `--data-binary ${quoteShellArgument(`@./${body.name}`)}`
      : `--data-raw ${quoteShellArgument(body)}`,
  ];
  const command = createHtml("pre", { class: "wrapped", tabindex: 0 }, lines.filter(Boolean).join(" \\\n  "));
  const status = createHtml("span", { class: "muted", role: "status" });

  async function copyCommand() {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(command.textContent);
    } else {
      // The Clipboard API is unavailable on a page served over unencrypted HTTP from another host.
      getSelection().selectAllChildren(command);
      document.execCommand("copy");
    }
    setChildren(status, "Copied");
  }

  const copyButton = createHtml("button", { onclick: createHandler(status, copyCommand) }, "Copy as curl");
  return createCard("Equivalent request", command, createRow(copyButton, status));
}

export function createPredictTab(model) {
  const { inputs } = model.summary;
  const resultContainer = createLiveRegion(createNote("The prediction appears here."));
  const curlContainer = createStack();

  const createSubmitHandler = (buildRequest) =>
    createHandler(resultContainer, async () => {
      const { path, ...content } = buildRequest();
      setChildren(curlContainer, createCurlCard({ path, ...content }));
      setChildren(resultContainer, createPredictionView(await callApi("POST", path, content), model.summary));
    });
  const createSubmitRow = (text) => createHtml("div", {}, createHtml("button", { class: "primary" }, text));

  function createValuesForm() {
    const editors = inputs.map(createInputEditor);
    const onsubmit = createSubmitHandler(() => {
      const fields = editors.map((editor, index) => `${JSON.stringify(inputs[index].name)}: ${editor.readJson()}`);
      const example = editors.length > 1 ? `{${fields.join(", ")}}` : editors[0].readJson();
      return { path: `${model.path}:predict`, body: `{"instances": [${example}]}`, contentType: "application/json" };
    });
    const elements = editors.map((editor) => editor.element);
    return createHtml("form", { onsubmit }, elements, createSubmitRow("Predict"));
  }

  function createImageForm() {
    const dropZone = createDropZone("Drop an image, or choose one", "PNG or JPEG; it is resized to the input shape", {
      accept: ".png,.jpg,.jpeg",
      required: true,
    });
    const preview = createHtml("img", { alt: "Selected image", hidden: true });
    const scalingField = createScalingField();
    const onsubmit = createSubmitHandler(() => {
      const [file] = dropZone.input.files;
      const path = appendQuery(`${model.path}:predict`, { scaling: scalingField.control.value });
      return { path, body: file, contentType: /\.png$/i.test(file.name) ? "image/png" : "image/jpeg" };
    });
    const submitRow = createSubmitRow("Predict from the image");
    const form = createHtml("form", { onsubmit }, dropZone.element, scalingField, submitRow);
    dropZone.element.prepend(preview);
    dropZone.input.addEventListener("change", () => {
      URL.revokeObjectURL(preview.src);
      preview.hidden = !dropZone.input.files.length;
      if (preview.hidden) return;
      preview.src = URL.createObjectURL(dropZone.input.files[0]);
      form.requestSubmit(submitRow.firstChild);
    });
    return form;
  }

  return createColumns(
    createStack(
      hasImageInput(inputs) && createCard("From an image", createImageForm()),
      createCard("From values", createValuesForm()),
    ),
    createStack(createCard("Prediction", resultContainer), curlContainer),
  );
}
