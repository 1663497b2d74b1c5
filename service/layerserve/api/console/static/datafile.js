// Form controls for uploading a data file, shared by the Evaluate, Fit and Predict tabs.

import { appendQuery, callApi } from "./api.js";
import { createDropZone, createField, createHtml, createSelect, setProgress } from "./dom.js";

const MEDIA_TYPES = {
  csv: "text/csv",
  tsv: "text/csv",
  ndjson: "application/x-ndjson",
  jsonl: "application/x-ndjson",
  json: "application/json",
  npz: "application/x-npz",
  zip: "application/zip",
};
const SCALINGS = ["0..255", "0..1", "-1..1", "torch", "caffe"];

export function hasImageInput(inputs) {
  const [{ shape, dtype }] = inputs;
  const hasChannels = shape.length === 4 && [shape[1], shape[3]].some((size) => [1, 3, 4].includes(size));
  const isSquare = shape.length === 3 && shape[1] === shape[2];
  return inputs.length === 1 && dtype !== "string" && (hasChannels || isSquare);
}

export function createScalingField() {
  const options = [["", "model default"], ...SCALINGS.map((name) => [name, name])];
  return createField("Pixel scaling", createSelect({ name: "scaling" }, options));
}

/**
 * Return the `elements` of a form for a labeled dataset, and `postDataset(path)`, which uploads the file with every
 * named control of the form as a query parameter.
 */
export function createDatasetControls({ summary }, ...extraFields) {
  const extensions = Object.keys(MEDIA_TYPES).map((extension) => `.${extension}`);
  const dropZone = createDropZone(
    "Drop or choose a labeled dataset",
    "CSV, NDJSON, JSON, npz, or a zip with one directory of images per class",
    { accept: extensions.join(), required: true },
  );
  const fields = createHtml(
    "div",
    { class: "fields" },
    createField("Target column", createHtml("input", { name: "target", placeholder: "label" })),
    createField("Loss", createHtml("input", { name: "loss", placeholder: "model default" })),
    hasImageInput(summary.inputs) && createScalingField(),
    extraFields,
  );
  const progressBar = createHtml("progress", { "aria-label": "Upload", hidden: true });

  async function postDataset(path) {
    const [file] = dropZone.input.files;
    const contentType = MEDIA_TYPES[file.name.split(".").at(-1).toLowerCase()];
    if (!contentType) throw new Error(`Expected a file extension among ${extensions.join(", ")}, got ${file.name}.`);
    const query = Object.fromEntries(new FormData(dropZone.input.form));
    const onProgress = (fraction) => setProgress(progressBar, fraction);
    progressBar.hidden = false;
    try {
      return await callApi("POST", appendQuery(path, query), { body: file, contentType, onProgress });
    } finally {
      progressBar.hidden = true;
    }
  }

  return { elements: [dropZone.element, fields, progressBar], postDataset };
}
