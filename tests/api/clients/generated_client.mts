// Load, summarize, predict and evaluate with the types that openapi-typescript generated in this directory.
import { readFileSync } from "node:fs";
import createClient from "openapi-fetch";
import type { paths } from "./schema.js";

const clientInput: { file: string; inputs: number[][]; targets: number[][] } = JSON.parse(readFileSync(0, "utf8"));
const client = createClient<paths>({ baseUrl: process.argv[2] });
const params = { path: { name: "api-typescript" } };

const loadResponse = await client.POST("/v1/models/{name}", {
  params,
  body: { files: [clientInput.file] },
  bodySerializer() {
    const form = new FormData();
    form.append("files", new Blob([readFileSync(clientInput.file)]), "model.keras");
    return form;
  },
});
const summary = await client.GET("/v1/models/{name}/summary", { params });
const prediction = await client.POST("/v1/models/{name}:predict", { params, body: { instances: clientInput.inputs } });
const evaluation = await client.POST("/v1/models/{name}:evaluate", {
  params,
  body: { inputs: clientInput.inputs, targets: clientInput.targets },
});
const errorResponse = await client.POST("/v1/models/{name}:predict", { params, body: { instances: [[1]] } });

// The response types of some operations also include text or a file. This narrows them to JSON.
function getJsonData<Data>(response: { data?: Data; error?: { error: string } }): Exclude<Data, string | undefined> {
  if (typeof response.data !== "object") throw new Error(response.error?.error);
  return response.data as Exclude<Data, string | undefined>;
}

const loadResult = getJsonData(loadResponse);
console.log(
  JSON.stringify({
    version: "version" in loadResult && loadResult.version,
    inputs: getJsonData(summary).inputs.map((tensor) => tensor.name),
    params: getJsonData(summary).params.total,
    predictions: getJsonData(prediction).predictions,
    results: getJsonData(evaluation).results,
    error: errorResponse.error?.error,
  }),
);
