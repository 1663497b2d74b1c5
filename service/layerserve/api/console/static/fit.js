// The Fit tab: starts a fit job and plots its history. It also shows a job that another client started.

import { appendQuery, buildModelPath, callApi } from "./api.js";
import { createLineChart } from "./chart.js";
import { createDatasetControls } from "./datafile.js";
import {
  createAlert,
  createBadge,
  createCard,
  createColumns,
  createField,
  createHandler,
  createHtml,
  createLiveRegion,
  createNote,
  createRow,
  createStack,
  setChildren,
  startPolling,
} from "./dom.js";

const BADGE_VARIANTS = { running: "accent", succeeded: "success", failed: "failure" };
const POLL_INTERVAL_MS = 400;

function createHistoryCharts({ history, progress }) {
  const names = Object.keys(history ?? {});
  const getSeries = (name) => [name, history[name].map((value, epochIndex) => [epochIndex + 1, value])];

  function createMetricChart(name) {
    const seriesNames = [name, `val_${name}`].filter((candidate) => names.includes(candidate));
    const maxX = Math.max(2, progress?.epochs ?? history[name].length);
    return createLineChart(seriesNames.map(getSeries), { minX: 1, maxX, includeZero: false });
  }

  return names.filter((name) => !name.startsWith("val_")).map(createMetricChart);
}

/** Return a card that polls job `jobId`. Its buttons are created once, so that they keep the keyboard focus. */
function createJobCard(jobId, { signal, openModel }) {
  const statusRow = createRow();
  const resultContainer = createLiveRegion();
  const charts = createColumns();
  const progressBar = createHtml("progress", { "aria-label": "Completed epochs" });
  const stopJob = createHandler(resultContainer, () => callApi("DELETE", `v1/jobs/${jobId}`));
  const stopButton = createHtml("button", { class: "small danger", onclick: stopJob }, "Stop");

  function createJobResult(job) {
    if (job.error) return createAlert(job.error);
    if (!job.version) return createNote("No version was created. The default version is unchanged.");
    const openEvaluateTab = createHandler(resultContainer, () => openModel(job.model, "Evaluate", job.version));
    const promoteVersion = createHandler(resultContainer, async () => {
      await callApi("POST", `${buildModelPath(job.model, job.version)}:promote`);
      await openModel(job.model);
    });
    return createRow(
      `The result is version ${job.version} of ${job.model}.`,
      createHtml("button", { onclick: openEvaluateTab }, "Evaluate it"),
      createHtml("button", { onclick: promoteVersion }, "Make it the default"),
    );
  }

  startPolling(POLL_INTERVAL_MS, signal, async () => {
    const job = await callApi("GET", `v1/jobs/${jobId}`).catch((error) => ({ state: "unknown", error }));
    const isRunning = job.state === "running";
    const completedEpochs = job.history?.loss?.length ?? 0;
    const { epochs, batch, batches } = job.progress ?? {};
    const epochNote = epochs ? createNote(`${completedEpochs} of ${epochs} epochs`) : null;
    setChildren(statusRow, createBadge(job.state, BADGE_VARIANTS[job.state]), epochNote);
    if (epochs) progressBar.value = (completedEpochs + (batches ? (batch / batches) % 1 : 0)) / epochs;
    setChildren(charts, createHistoryCharts(job));
    progressBar.hidden = !isRunning;
    stopButton.hidden = !isRunning;
    if (!isRunning) setChildren(resultContainer, createJobResult(job));
    return isRunning;
  });
  return createCard("Latest fit", createRow(statusRow, stopButton), progressBar, charts, resultContainer);
}

export function createFitTab(model) {
  const errorContainer = createStack();
  const jobContainer = createStack();
  const createNumberInput = (name, value, limits) => createHtml("input", { type: "number", name, value, ...limits });
  const controls = createDatasetControls(
    model,
    createField("Optimizer", createHtml("input", { name: "optimizer", placeholder: "model default" })),
    createField("Epochs", createNumberInput("epochs", 10, { min: 1 })),
    createField("Batch size", createNumberInput("batch_size", 32, { min: 1 })),
    createField("Validation split", createNumberInput("validation_split", 0.2, { min: 0, max: 0.9, step: "any" })),
    model.details.read_only &&
      createField("Save as", createHtml("input", { name: "save_as", value: `${model.name}-tuned` })),
  );
  const onsubmit = createHandler(errorContainer, async () => {
    const { job: jobId } = await controls.postDataset(`${model.path}:fit`);
    setChildren(errorContainer);
    setChildren(jobContainer, createJobCard(jobId, model));
  });
  callApi("GET", appendQuery("v1/jobs", { model: model.name }), { skipKeyPrompt: true }).then(
    ({ jobs }) => {
      const latestJob = jobs.find(({ kind }) => kind === "fit");
      if (latestJob && !jobContainer.hasChildNodes()) setChildren(jobContainer, createJobCard(latestJob.id, model));
    },
    () => {},
  );
  const explanation = createNote(
    "The result is a new version, which receives no traffic until you make it the default.",
  );
  const buttons = createRow(createHtml("button", { class: "primary" }, "Fit"), explanation);
  const form = createHtml("form", { onsubmit }, controls.elements, buttons, errorContainer);
  return [createCard("Fit on a file", form), jobContainer];
}
