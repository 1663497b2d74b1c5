// The HTTP client. The API key is kept in this tab's session storage, and is requested after a 401 response.

export const hasApiKey = () => Boolean(sessionStorage.getItem("key"));

export function buildModelPath(name, version) {
  return `v1/models/${encodeURIComponent(name)}${version == null ? "" : `/versions/${version}`}`;
}

/** Return `path` with a query string of the `parameters` that are not empty, null or undefined. */
export function appendQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== "" && value != null));
  return query.size ? `${path}?${query}` : path;
}

let pendingPrompt = null;

/** Show the key dialog, and resolve to whether a key was saved. Concurrent callers share one dialog. */
export function promptForApiKey(reason) {
  const dialog = document.getElementById("key-dialog");
  const input = document.getElementById("key");
  pendingPrompt ??= new Promise((resolve) => {
    document.getElementById("key-reason").textContent = reason;
    input.value = "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isSaved = dialog.returnValue === "save";
      if (isSaved) sessionStorage.setItem("key", input.value.trim());
      pendingPrompt = null;
      resolve(isSaved);
    };
    dialog.showModal();
  });
  return pendingPrompt;
}

// XMLHttpRequest is used because fetch cannot report upload progress.
function sendRequest(method, path, { body, contentType, onProgress }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    if (hasApiKey()) request.setRequestHeader("Authorization", `Bearer ${encodeApiKey(sessionStorage.getItem("key"))}`);
    if (contentType) request.setRequestHeader("Content-Type", contentType);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () => reject(new Error("The server did not respond."));
    request.send(body);
  });
}

const encodeApiKey = (key) => String.fromCharCode(...new TextEncoder().encode(key));

/** Parse JSON. NaN and Infinity, which the server writes unquoted as TensorFlow Serving does, become strings. */
function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    const quoteLiteral = (token) => (token[0] === '"' ? token : `"${token}"`);
    return JSON.parse(text.replace(/"(?:[^"\\]|\\.)*"|NaN|-?Infinity/g, quoteLiteral));
  }
}

/**
 * Send a request and return the parsed response body. Throw an Error with the server's message on failure.
 *
 * `options` may have `json`, or `body` and `contentType`; `onProgress(fraction)`; and `skipKeyPrompt`, which makes a
 * 401 response throw without showing the key dialog.
 */
export async function callApi(method, path, options = {}) {
  const content = options.json ? { body: JSON.stringify(options.json), contentType: "application/json" } : {};
  const response = await sendRequest(method, path, { ...options, ...content });
  const isJson = response.getResponseHeader("Content-Type")?.includes("json");
  const body = isJson ? parseJson(response.responseText) : response.responseText;
  if (response.status < 300) return body;
  if (response.status === 401 && !options.skipKeyPrompt) {
    const reason = hasApiKey()
      ? "The server rejected the API key for this request."
      : "This request requires an API key.";
    if (await promptForApiKey(reason)) return callApi(method, path, options);
  }
  throw new Error(body.error ?? `${response.status} ${response.statusText}`);
}
