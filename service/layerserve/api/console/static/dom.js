// DOM construction and event helpers. Strings become text nodes or attribute values, and are never parsed as markup.

export const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const property in value) element.style.setProperty(property, value[property]);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace the children of `element` and return it. Arrays are flattened; false, null and undefined are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const createRow = (...children) => createHtml("div", { class: "row" }, children);
export const createStack = (...children) => createHtml("div", { class: "stack" }, children);
export const createColumns = (...children) => createHtml("div", { class: "columns" }, children);
export const createLiveRegion = (...children) => createHtml("div", { class: "stack", "aria-live": "polite" }, children);
export const createCard = (title, ...children) =>
  createHtml("section", { class: "card" }, createHtml("h2", {}, title), children);
export const createField = (label, control) => createHtml("label", { class: "field" }, label, control);
export const createBadge = (text, variant = "") => createHtml("span", { class: `badge ${variant}` }, text);
export const createAlert = (error) => createHtml("p", { class: "error", role: "alert" }, error.message ?? error);
export const createNote = (text) => createHtml("p", { class: "muted" }, text);
export const createScrollArea = (label, child) =>
  createHtml("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, child);

/** Return a select element for `options`, a list of [value, text]. */
export function createSelect(attributes, options) {
  const items = options.map(([value, text]) => createHtml("option", { value }, text));
  return createHtml("select", attributes, items);
}

/** Return a grid of statistics for `entries`, a list of [name, value]. */
export function createStatsGrid(entries) {
  const createItem = ([name, value]) => createHtml("div", {}, createHtml("dt", {}, name), createHtml("dd", {}, value));
  return createHtml("dl", { class: "stats" }, entries.map(createItem));
}

/** Return a table. A heading that starts with "#" marks a numeric column. */
export function createTable(headings, rows) {
  const createCell = (tag, content, columnIndex) =>
    createHtml(tag, { class: headings[columnIndex].startsWith("#") ? "number" : null }, content);
  const createTableRow = (tag, cells) =>
    createHtml(
      "tr",
      {},
      cells.map((cell, index) => createCell(tag, cell, index)),
    );
  const titles = headings.map((heading) => heading.replace("#", ""));
  const bodyRows = rows.map((cells) => createTableRow("td", cells));
  return createHtml(
    "table",
    {},
    createHtml("thead", {}, createTableRow("th", titles)),
    createHtml("tbody", {}, bodyRows),
  );
}

/** Return the `element` of a drop zone for one file, and its file `input`. */
export function createDropZone(label, hint, attributes = {}) {
  const title = createHtml("strong", {}, label);
  const input = createHtml("input", { type: "file", "aria-label": label, ...attributes });
  input.addEventListener("change", () => setChildren(title, input.files[0]?.name ?? label));
  return { input, element: createHtml("label", { class: "drop" }, input, title, createHtml("span", {}, hint)) };
}

/** Show an upload's progress. At `fraction` 1 the bar becomes indeterminate, while the server processes the body. */
export function setProgress(progressBar, fraction) {
  if (fraction < 1) progressBar.value = fraction;
  else progressBar.removeAttribute("value");
}

/** Return an event handler that awaits `callback`, ignores events meanwhile, and shows errors in `errorContainer`. */
export function createHandler(errorContainer, callback) {
  return async (event) => {
    event.preventDefault();
    const button = event.submitter ?? event.currentTarget;
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would remove the keyboard focus
    try {
      await callback();
    } catch (error) {
      setChildren(errorContainer, createAlert(error));
    } finally {
      button.ariaDisabled = null;
    }
  };
}

/** Call `callback` immediately and after each `intervalMs`, until it returns false or `signal` is aborted. */
export async function startPolling(intervalMs, signal, callback) {
  while (!signal?.aborted && (await callback()) !== false) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
