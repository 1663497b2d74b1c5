// The entry module: the model list, the tabs, and routing by URL fragment (#model/tab/version).

import { buildModelPath, callApi, promptForApiKey } from "./api.js";
import {
  createAlert,
  createBadge,
  createCard,
  createHtml,
  createNote,
  createRow,
  createSelect,
  createStack,
  getElement,
  setChildren,
  startPolling,
} from "./dom.js";
import { createEvaluateTab } from "./evaluate.js";
import { createFitTab } from "./fit.js";
import { createLayersTab } from "./layers.js";
import { createOverviewTab } from "./overview.js";
import { createPredictTab } from "./predict.js";
import { setUpUploadForm } from "./upload.js";

const TABS = {
  Overview: createOverviewTab,
  Layers: createLayersTab,
  Predict: createPredictTab,
  Evaluate: createEvaluateTab,
  Fit: createFitTab,
};
const POLL_INTERVAL_MS = 3000;

let modelNames = [];
let pageController = new AbortController(); // aborted when the page is replaced, which stops its polling

function buildFragment(...parts) {
  const presentParts = parts.filter((part) => part != null);
  return `#${presentParts.map(encodeURIComponent).join("/")}`;
}

function getRoute() {
  const [name, tab, version] = location.hash.slice(1).split("/").map(decodeURIComponent);
  return {
    name: name || modelNames[0],
    tab: Object.hasOwn(TABS, tab) ? tab : "Overview",
    version: /^\d+$/.test(version) ? Number(version) : null,
  };
}

function renderModelList() {
  const items = modelNames.map((name) => {
    const attributes = { href: buildFragment(name), "aria-current": name === getRoute().name ? "page" : null };
    return createHtml("li", {}, createHtml("a", attributes, name));
  });
  setChildrenKeepingFocus(getElement("models"), items);
}

/** Replace the children of `element`. If that removes the focused control, focus its replacement. */
function setChildrenKeepingFocus(element, children) {
  const focused = document.activeElement;
  setChildren(element, children);
  if (focused.isConnected) return;
  const links = [...getElement("models").querySelectorAll("a")];
  const replacement = getElement(focused.id) ?? links.find((link) => link.href === focused.href) ?? getElement("panel");
  replacement?.focus({ preventScroll: true });
}

async function refreshModelList(options) {
  const { models } = await callApi("GET", "v1/models", options);
  if (JSON.stringify(models) === JSON.stringify(modelNames)) return;
  modelNames = models;
  renderModelList();
}

/** Fetch the current state of model `name` and show it. Without a name, show the first model. */
async function openModel(name, tab, version) {
  await refreshModelList();
  history.pushState(null, "", buildFragment(name, tab, version));
  await renderPage();
}

function createTabList({ name, tab, version }) {
  const titles = Object.keys(TABS);

  function selectTab(title) {
    getElement(`tab-${title}`).focus();
    location.hash = buildFragment(name, title, version);
  }

  function handleKeyDown(event) {
    const index = titles.indexOf(event.target.textContent);
    const nextIndex = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: -1 }[event.key];
    if (nextIndex !== undefined) selectTab(titles.at(nextIndex % titles.length));
  }

  function createTabButton(title) {
    const isSelected = title === tab;
    const state = { "aria-selected": String(isSelected), "aria-controls": "panel", tabindex: isSelected ? 0 : -1 };
    return createHtml("button", { role: "tab", id: `tab-${title}`, onclick: () => selectTab(title), ...state }, title);
  }

  return createHtml(
    "div",
    { role: "tablist", "aria-label": "Views", onkeydown: handleKeyDown },
    titles.map(createTabButton),
  );
}

function createHeading({ name, tab }, details, selectedVersion) {
  const options = details.versions.map(({ version }) => [
    version,
    `Version ${version}${version === details.default ? " (default)" : ""}`,
  ]);
  const selectVersion = (event) => (location.hash = buildFragment(name, tab, event.target.value));
  const versionSelect = createSelect({ id: "version", "aria-label": "Version", onchange: selectVersion }, options);
  versionSelect.value = selectedVersion;
  const spacer = createHtml("span", { class: "spacer" });
  return createRow(createHtml("h1", {}, name), details.read_only && createBadge("read-only"), spacer, versionSelect);
}

async function loadModelPage(route, signal) {
  const details = await callApi("GET", `${buildModelPath(route.name)}/versions`);
  const version = route.version ?? details.default ?? details.versions[0]?.version;
  const versionPath = buildModelPath(route.name, version);
  // A corrupt version has no summary, but its overview must still open so that the version can be deleted.
  const summary = await callApi("GET", `${versionPath}/summary`).catch((error) => ({ error }));
  const path = version === details.default ? buildModelPath(route.name) : versionPath;
  const model = { name: route.name, version, path, details, summary, signal, openModel };
  const content = summary.error && route.tab !== "Overview" ? createAlert(summary.error) : TABS[route.tab](model);
  const attributes = {
    id: "panel",
    class: "stack",
    role: "tabpanel",
    "aria-labelledby": `tab-${route.tab}`,
    tabindex: -1,
  };
  return createStack(
    createHeading(route, details, version),
    createTabList(route),
    createHtml("div", attributes, content),
  );
}

async function renderPage() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const route = getRoute();
  document.title = route.name ? `${route.name} · layerserve` : "layerserve";
  renderModelList();
  const emptyPage = createCard("No models yet", createNote("Drop a model's files anywhere on this page to serve it."));
  const page = route.name ? await loadModelPage(route, signal).catch(createAlert) : emptyPage;
  if (!signal.aborted) setChildrenKeepingFocus(getElement("main"), page);
}

async function fetchHealth() {
  const response = await fetch("v2/health/ready").catch(() => null);
  if (!response) return { status: "offline", variant: "failure" };
  return response.ok ? { status: "ready", variant: "success" } : { status: "starting", variant: "" };
}

async function pollServer() {
  const { status, variant } = await fetchHealth();
  const badge = getElement("health");
  const previousStatus = badge.textContent;
  if (previousStatus !== status) setChildren(badge, status).className = `badge ${variant}`;
  await refreshModelList({ skipKeyPrompt: true }).catch(() => {});
  if (previousStatus && previousStatus !== status && status === "ready") renderPage();
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  getElement("theme").value = theme;
  document.documentElement.dataset.theme = theme;
}

setTheme(localStorage.getItem("theme") ?? "");
getElement("theme").onchange = (event) => setTheme(event.target.value);
getElement("open-key").onclick = async () => {
  const reason = "The key is stored until this tab is closed. Submit an empty value to clear it.";
  if (await promptForApiKey(reason)) openModel(getRoute().name);
};
setUpUploadForm(openModel);
addEventListener("hashchange", renderPage);
refreshModelList().then(renderPage, (error) => setChildren(getElement("main"), createAlert(error)));
startPolling(POLL_INTERVAL_MS, null, pollServer);
