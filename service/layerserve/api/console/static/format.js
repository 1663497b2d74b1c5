// Formatting of numbers, sizes, shapes and long strings for display.

export const formatCount = (value) => value.toLocaleString("en-US");

export function formatDecimal(value) {
  if (Array.isArray(value)) return value.map(formatDecimal).join(", ");
  if (typeof value !== "number" || !Number.isFinite(value)) return String(value);
  return value !== 0 && Math.abs(value) < 1e-3 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

export function formatBytes(byteCount) {
  const unitIndex = Math.min(3, Math.floor(Math.log10(Math.max(byteCount, 1)) / 3));
  return `${Number((byteCount / 1000 ** unitIndex).toPrecision(3))} ${["B", "kB", "MB", "GB"][unitIndex]}`;
}

/** Format a shape or a nested list of shapes. A dynamic dimension is written as "?". */
export function formatShape(shape) {
  if (!Array.isArray(shape)) return "";
  if (shape.some(Array.isArray)) return shape.map(formatShape).join(" ");
  return `[${shape.map((size) => size ?? "?").join(",\u00a0")}]`;
}

export function truncateText(text, maxLength) {
  return text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
}
