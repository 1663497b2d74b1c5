// The upload form: loads a model from files that are selected, or dropped anywhere on the page.

import { buildModelPath, callApi } from "./api.js";
import { createHandler, createNote, getElement, setChildren, setProgress } from "./dom.js";

/** Return a list of [path, file] for a dropped file, or for every file below a dropped directory. */
async function collectFiles(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [[entry.fullPath.slice(1), file]];
  }
  const reader = entry.createReader();
  const files = [];
  while (true) {
    // readEntries returns the entries in batches, and an empty batch at the end.
    const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!children.length) return files;
    for (const child of children) files.push(...(await collectFiles(child)));
  }
}

function suggestModelName(paths) {
  const modelPath =
    paths.find((path) => /\.(keras|h5|hdf5|zip)$/i.test(path)) ?? paths.find((path) => /model\.json$/i.test(path));
  const stem = (modelPath ?? paths[0]).split("/")[0].replace(/\.[^.]*$/, "");
  return stem.replace(/[^\w.-]+/g, "-").replace(/^[^a-z0-9]+|-+$/gi, "") || "model";
}

// The tabs have their own drop zones, which handle the files that are dropped on them.
const isModelDrop = (event) => event.dataTransfer.types.includes("Files") && !event.target.closest?.("main .drop");

/** Attach the form's event handlers. `openModel(name)` is called after a successful upload. */
export function setUpUploadForm(openModel) {
  const form = getElement("upload");
  const fileInput = getElement("upload-files");
  const nameInput = getElement("upload-name");
  const selectionLabel = getElement("upload-selection");
  const progressBar = getElement("upload-progress");
  const status = getElement("upload-status");
  const placeholderText = selectionLabel.textContent;
  let selectedFiles = [];

  function selectFiles(files) {
    selectedFiles = files;
    const paths = files.map(([path]) => path);
    setChildren(selectionLabel, paths.length > 1 ? `${paths.length} files` : (paths[0] ?? placeholderText));
    if (!paths.length) return;
    setChildren(status);
    nameInput.value ||= suggestModelName(paths);
    nameInput.focus(); // an existing name gets a new version, so the upload waits for Enter
    nameInput.select();
  }

  function reportProgress(fraction) {
    setProgress(progressBar, fraction);
    setChildren(status, createNote(fraction < 1 ? "Uploading…" : "Compiling and warming up…"));
  }

  async function uploadModel() {
    if (!selectedFiles.length) throw new Error("Select the model's files first.");
    const body = new FormData();
    for (const [path, file] of selectedFiles) body.append("files", file, path);
    progressBar.hidden = false;
    reportProgress(0);
    const request = callApi("POST", buildModelPath(nameInput.value.trim()), { body, onProgress: reportProgress });
    const { name, version } = await request.finally(() => (progressBar.hidden = true));
    setChildren(status, createNote(`Loaded ${name}, version ${version}.`));
    form.reset();
    selectFiles([]);
    await openModel(name);
  }

  fileInput.onchange = () => selectFiles([...fileInput.files].map((file) => [file.name, file]));
  form.onsubmit = createHandler(status, uploadModel);

  addEventListener("dragover", (event) => {
    if (document.body.classList.toggle("dragging", isModelDrop(event))) event.preventDefault();
  });
  addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  addEventListener("drop", async (event) => {
    document.body.classList.remove("dragging");
    if (!isModelDrop(event)) return;
    event.preventDefault();
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const fileLists = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry ? collectFiles(entry) : [[item.getAsFile().name, item.getAsFile()]];
    });
    selectFiles((await Promise.all(fileLists)).flat());
  });
}
