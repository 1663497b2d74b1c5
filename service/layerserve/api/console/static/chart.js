// A line chart of one or two series.

import { createSvg } from "./dom.js";
import { formatDecimal } from "./format.js";

const MARGIN = { left: 48, right: 22, top: 26, bottom: 24 };

/** Return about `targetCount` ticks that cover `min` to `max`, spaced by 1, 2 or 5 times a power of ten. */
function computeTicks(min, max, targetCount, minStep = 0) {
  const exactStep = (max - min || 1) / targetCount;
  const power = 10 ** Math.floor(Math.log10(exactStep));
  const step = Math.max(minStep, power * [1, 2, 5, 10].find((factor) => factor * power >= exactStep));
  const firstIndex = Math.floor(min / step);
  const stepCount = Math.max(1, Math.ceil(max / step - 1e-9) - firstIndex);
  return Array.from({ length: stepCount + 1 }, (_, index) => (firstIndex + index) * step);
}

/** Draw `series`, a list of [name, points] with [x, y] points. The x ticks are integers from `minX` to `maxX`. */
export function createLineChart(series, { minX, maxX, unit = "", width = 440, height = 230, includeZero = true }) {
  series = series.map(([name, points]) => [name, points.filter(([, y]) => Number.isFinite(y))]);
  const values = series.flatMap(([, points]) => points.map(([, y]) => y));
  if (includeZero || !values.length) values.push(0);
  const yTicks = computeTicks(Math.min(...values), Math.max(...values), 3);
  const plotWidth = width - MARGIN.left - MARGIN.right;
  const plotHeight = height - MARGIN.top - MARGIN.bottom;
  const scaleX = (x) => MARGIN.left + ((x - minX) / (maxX - minX || 1)) * plotWidth;
  const scaleY = (y) => height - MARGIN.bottom - ((y - yTicks[0]) / (yTicks.at(-1) - yTicks[0])) * plotHeight;

  function drawSeries([name, points], index) {
    const legendPosition =
      index === 0 ? { x: MARGIN.left, "text-anchor": "start" } : { x: width - MARGIN.right, "text-anchor": "end" };
    return createSvg(
      "g",
      { class: `series-${index}` },
      createSvg("text", { ...legendPosition, y: 12 }, name),
      createSvg("polyline", { points: points.map(([x, y]) => `${scaleX(x)},${scaleY(y)}`).join(" ") }),
      points.slice(-1).map(([x, y]) => createSvg("circle", { cx: scaleX(x), cy: scaleY(y), r: 3.5 })),
    );
  }

  const latestValues = series.map(([name, points]) => `${name}: ${formatDecimal(points.at(-1)?.[1] ?? "no data")}`);
  return createSvg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": latestValues.join(", ") },
    yTicks.map((tick) => [
      createSvg("line", {
        class: "grid",
        x1: MARGIN.left,
        x2: width - MARGIN.right,
        y1: scaleY(tick),
        y2: scaleY(tick),
      }),
      createSvg("text", { x: MARGIN.left - 8, y: scaleY(tick) + 4, "text-anchor": "end" }, formatDecimal(tick)),
    ]),
    computeTicks(minX, maxX, 6, 1)
      .filter((tick) => tick >= minX && tick <= maxX)
      .map((tick) => createSvg("text", { x: scaleX(tick), y: height - 4, "text-anchor": "middle" }, `${tick} ${unit}`)),
    series.map(drawSeries),
  );
}
