"""Measures the throughput of the CSV and NDJSON readers, and of numpy.loadtxt for comparison."""

import io
import json
from collections.abc import Callable
from functools import partial

import numpy as np

import layerserve
from benchmarks.contenders import create_parser
from benchmarks.tables import format_rate, print_header, print_row
from benchmarks.timing import time_call
from layerserve.data import Dataset
from layerserve.examples import DIGITS_MODEL

BLOCK_SHAPE = (1000, 64)  # rows, and the input size of the digits model


def report_throughput(
    description: str, read: Callable[[bytes], object], block: str, size_bytes: float, header: str = ""
) -> None:
    """Time `read` on `header` followed by about `size_bytes` of repetitions of `block`."""
    content = (header + block * max(1, int(size_bytes / len(block)))).encode()
    read((header + block).encode())  # warm-up
    print_row(description, format_rate(len(content) / 1e6 / time_call(partial(read, content))))


def format_csv_rows(rows: list[list[float]], line_template: str = "{}\n") -> str:
    return "".join(line_template.format(",".join(map(str, row))) for row in rows)


def read_with_numpy(content: bytes) -> np.ndarray:
    return np.loadtxt(io.BytesIO(content), delimiter=",")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--megabytes", type=float, default=50, help="of each input; default: %(default)s")
    size_bytes = parser.parse_args().megabytes * 1e6
    model = layerserve.load(DIGITS_MODEL)

    def count_rows(content: bytes, data_format: str = "csv", labelled: bool = False) -> int:
        return sum(batch.row_count for batch in Dataset(content, data_format, model, labelled=labelled))

    rng = np.random.default_rng(0)
    float_rows = rng.normal(size=BLOCK_SHAPE).round(6).tolist()
    decimals = format_csv_rows(float_rows)
    integers = format_csv_rows(rng.integers(0, 256, BLOCK_SHAPE).tolist())
    labeled_rows = format_csv_rows(float_rows, '"a b",{},seven\r\n')
    header = ",".join(["id", *(f"c{index}" for index in range(BLOCK_SHAPE[1])), "label\r\n"])
    records = "".join(
        json.dumps({"inputs": np.reshape(row, (8, 8)).tolist(), "targets": 7}) + "\n" for row in float_rows
    )

    print_header("Input", "MB/s")
    report_throughput("Decimals", count_rows, decimals, size_bytes)
    report_throughput("Small integers", count_rows, integers, size_bytes)
    report_throughput("Ids, text labels, CRLF", partial(count_rows, labelled=True), labeled_rows, size_bytes, header)
    report_throughput("Decimal commas", count_rows, decimals.replace(",", ";").replace(".", ","), size_bytes)
    report_throughput("No leading zeros", count_rows, decimals.replace(",0.", ",."), size_bytes)
    report_throughput("Rows of only separators", count_rows, decimals + ",,\n", size_bytes / 10)
    report_throughput("NDJSON records", partial(count_rows, data_format="ndjson", labelled=True), records, size_bytes)
    report_throughput("Decimals, with numpy.loadtxt", read_with_numpy, decimals, size_bytes)


if __name__ == "__main__":
    main()
