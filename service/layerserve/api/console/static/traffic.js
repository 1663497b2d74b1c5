// The live traffic of one model, computed from the differences between scrapes of /metrics.

import { callApi } from "./api.js";
import { createLineChart } from "./chart.js";
import { createCard, createNote, createStack, createStatsGrid, setChildren, startPolling } from "./dom.js";
import { formatBytes, formatCount, formatDecimal } from "./format.js";

const WINDOW_SECONDS = 60;
const POLL_INTERVAL_MS = 1000;
const INFERENCE_OPERATION = /predict|infer/;

/**
 * Parse the Prometheus `text` of one model, and return each metric summed over its versions, with the scrape's `time`
 * in seconds and the count of `failed` requests. Only predictions are counted.
 */
function sumModelMetrics(text) {
  const sums = { time: performance.now() / 1000 };
  for (const [, metric, labelText, value] of text.matchAll(/^layerserve_(\w+)\{(.*)\} (\S+)$/gm)) {
    const labels = Object.fromEntries(
      [...labelText.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((match) => match.slice(1)),
    );
    if (!INFERENCE_OPERATION.test(labels.operation ?? "predict")) continue;
    sums[metric] = (sums[metric] ?? 0) + Number(value);
    if (labels.code >= 400) sums.failed = (sums.failed ?? 0) + Number(value);
  }
  return sums;
}

const computeIncrease = (metric, earlier, later) => Math.max(0, (later[metric] ?? 0) - (earlier[metric] ?? 0));

export function createTrafficCard({ name, signal }) {
  const content = createStack();
  const scrapes = [];

  function renderTraffic() {
    const oldest = scrapes[0];
    const newest = scrapes.at(-1);
    const computeMean = (metric) =>
      computeIncrease(`${metric}_sum`, oldest, newest) / computeIncrease(`${metric}_count`, oldest, newest);
    const points = scrapes.slice(1).map((later, index) => {
      const earlier = scrapes[index];
      return [
        later.time - newest.time,
        computeIncrease("requests_total", earlier, later) / (later.time - earlier.time),
      ];
    });
    const latencySeconds = computeMean("request_seconds");
    const rowsPerBatch = computeMean("batch_rows");
    setChildren(
      content,
      createStatsGrid([
        ["Requests / s", formatCount(Math.round(points.at(-1)?.[1] ?? 0))],
        ["Mean latency", latencySeconds ? `${Number((latencySeconds * 1000).toPrecision(3))} ms` : "–"],
        ["Rows per batch", rowsPerBatch ? formatDecimal(rowsPerBatch) : "–"],
        ["Requests", formatCount(newest.requests_total ?? 0)],
        ["Failed", formatCount(newest.failed ?? 0)],
        ["Memory", formatBytes(newest.model_memory_bytes ?? 0)],
      ]),
      createLineChart([["requests per second", points]], {
        minX: -WINDOW_SECONDS,
        maxX: 0,
        unit: "s",
        width: 940,
        height: 150,
      }),
    );
  }

  startPolling(POLL_INTERVAL_MS, signal, async () => {
    try {
      const text = await callApi("GET", `metrics?${new URLSearchParams({ model: name })}`, { skipKeyPrompt: true });
      scrapes.push(sumModelMetrics(text));
      while (scrapes.at(-1).time - scrapes[0].time > WINDOW_SECONDS) scrapes.shift();
      renderTraffic();
    } catch (error) {
      setChildren(content, createNote(error.message));
    }
  });
  return createCard("Live traffic", content);
}
