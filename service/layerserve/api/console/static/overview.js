// The Overview tab: live traffic, versions and labels, inputs and outputs.

import { buildModelPath, callApi } from "./api.js";
import {
  createAlert,
  createBadge,
  createCard,
  createColumns,
  createField,
  createHandler,
  createHtml,
  createRow,
  createScrollArea,
  createSelect,
  createStack,
  createTable,
} from "./dom.js";
import { formatBytes, formatShape } from "./format.js";
import { createTrafficCard } from "./traffic.js";

function formatVersionState({ state, in_memory: isInMemory }) {
  if (state !== "AVAILABLE") return state.toLowerCase();
  return isInMemory ? "in memory" : "on disk";
}

function createVersionsCard({ name, details, openModel }) {
  const errorContainer = createStack();
  const createUpdateHandler = (sendUpdate) =>
    createHandler(errorContainer, async () => {
      await sendUpdate();
      await openModel(name);
    });
  const buildLabelPath = (label) => `${buildModelPath(name)}/labels/${encodeURIComponent(label)}`;

  function createLabelBadge(label) {
    const onclick = createUpdateHandler(() => callApi("DELETE", buildLabelPath(label)));
    return createBadge(
      [label, createHtml("button", { "aria-label": `Remove the label ${label}`, onclick }, "×")],
      "accent",
    );
  }

  function createActionButtons(version) {
    const promoteVersion = createUpdateHandler(() => callApi("POST", `${buildModelPath(name, version)}:promote`));
    const deleteVersion = createHandler(errorContainer, async () => {
      if (!confirm(`Delete version ${version} of ${name} from the store? This cannot be undone.`)) return;
      await callApi("DELETE", buildModelPath(name, version));
      await openModel(details.versions.length > 1 ? name : null);
    });
    return createRow(
      version !== details.default && createHtml("button", { class: "small", onclick: promoteVersion }, "Make default"),
      !details.read_only && createHtml("button", { class: "small danger", onclick: deleteVersion }, "Delete"),
    );
  }

  function createVersionCells(entry) {
    const labels = Object.keys(details.labels).filter((label) => details.labels[label] === entry.version);
    const badges = [
      entry.version === details.default && createBadge("default", "success"),
      entry.staged && createBadge("staged"),
    ];
    const created = typeof entry.created === "number" ? entry.created * 1000 : entry.created;
    return [
      entry.version,
      createRow(badges, labels.map(createLabelBadge)),
      entry.error ? createAlert(entry.error) : formatVersionState(entry),
      entry.origin,
      created ? new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "",
      entry.bytes ? formatBytes(entry.bytes) : "",
      createActionButtons(entry.version),
    ];
  }

  const labelInput = createHtml("input", { required: true, placeholder: "stable", autocomplete: "off" });
  const versionOptions = details.versions.map(({ version }) => [version, version]);
  const versionSelect = createSelect({}, versionOptions);
  const onsubmit = createUpdateHandler(() =>
    callApi("PUT", buildLabelPath(labelInput.value.trim()), { json: { version: Number(versionSelect.value) } }),
  );
  const headings = ["Version", "Labels", "State", "Origin", "Created", "#Size", "Actions"];
  return createCard(
    "Versions",
    createScrollArea("Versions", createTable(headings, details.versions.map(createVersionCells))),
    createHtml(
      "form",
      { class: "fields", onsubmit },
      createField("Label", labelInput),
      createField("For version", versionSelect),
      createHtml("button", { style: { "align-self": "end" } }, "Set label"),
    ),
    errorContainer,
  );
}

function createTensorsCard(title, tensorSpecs) {
  const rows = tensorSpecs.map(({ name, shape, dtype }) => [name, createHtml("code", {}, formatShape(shape)), dtype]);
  return createCard(title, createScrollArea(title, createTable(["Name", "Shape", "Type"], rows)));
}

export function createOverviewTab(model) {
  const { error, inputs, outputs } = model.summary;
  return [
    createTrafficCard(model),
    createVersionsCard(model),
    error
      ? createAlert(error)
      : createColumns(createTensorsCard("Inputs", inputs), createTensorsCard("Outputs", outputs)),
  ];
}
