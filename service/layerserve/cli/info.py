"""`layerserve summary`, `config` and `profile`: commands that print information about a model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerserve.cli.options import (
    DATA_PATH,
    POSITIVE_INTEGER,
    DatasetReader,
    add_model_options,
    add_reader_options,
    json_option,
)
from layerserve.cli.terminal import print_json, print_table, print_text

if TYPE_CHECKING:
    from layerserve.model import Model
    from layerserve.spec import Array


@click.command(short_help="Print a model's layers, shapes and parameter counts.")
@add_model_options
@click.option(
    "--line-length", type=POSITIVE_INTEGER, metavar="N", help="The table's width. By default 65, or 98 for a graph."
)
@json_option
def summary(model: "Model", line_length: int | None, as_json: bool) -> None:
    """Print Keras's table of MODEL's layers."""
    if as_json:
        print_json(model.describe())
    else:
        print_text(model.summary_text(line_length).rstrip("\n"))


@click.command(short_help="Print a model's configuration as JSON.")
@add_model_options
def config(model: "Model") -> None:
    """Print MODEL's configuration as JSON."""
    click.echo(json.dumps(model.get_config(), indent=2))


@click.command(short_help="Print the run time of each compiled step.")
@add_model_options
@click.argument("path", metavar="[DATA]", type=DATA_PATH, required=False)
@click.option("--batch-size", type=POSITIVE_INTEGER, default=1, metavar="N", help="The row count of the batch.")
@click.option("--free-axis", type=POSITIVE_INTEGER, default=128, metavar="N", help="The size of variable input axes.")
@json_option
@add_reader_options
def profile(
    model: "Model", path: Path | None, batch_size: int, free_axis: int, as_json: bool, reader: DatasetReader
) -> None:
    """Print the time of each compiled step, and its fraction of the processor's peak throughput.

    The input is the first batch of DATA, or else random numbers.
    """
    if path:
        arrays = next(iter(reader.open_dataset(path, model, batch_size=batch_size))).inputs
    else:
        arrays = create_synthetic_inputs(model, batch_size, free_axis)
    steps = model.compiled.runner.profile_steps(arrays)
    row_count = len(arrays[0])
    thread_count = model.compiled.engine.thread_count
    total_seconds = sum(step.seconds for step in steps)
    if as_json:
        records = [
            {
                "layer": step.layer_name,
                "kernel": step.kernel_name,
                "seconds": step.seconds,
                "multiply_adds": step.multiply_adds,
                "share_of_peak": step.compute_peak_fraction(thread_count),
            }
            for step in steps
        ]
        print_json({"rows": row_count, "threads": thread_count, "seconds": total_seconds, "steps": records})
        return
    table = [["layer", "kernel", "us", "of time", "multiply-adds", "of peak"]]
    for step in steps:
        row = [step.layer_name, step.kernel_name, f"{step.seconds * 1e6:,.1f}", f"{step.seconds / total_seconds:.1%}"]
        if step.multiply_adds:
            row += [f"{step.multiply_adds:,}", f"{step.compute_peak_fraction(thread_count):.0%}"]
        else:
            row += ["", ""]
        table.append(row)
    total_label = f"total: batch {row_count}, threads {thread_count}"
    total_multiply_adds = sum(step.multiply_adds for step in steps)
    table.append([total_label, "", f"{total_seconds * 1e6:,.1f}", "", f"{total_multiply_adds:,}", ""])
    print_table(table, text_column_count=2)


def create_synthetic_inputs(model: "Model", row_count: int, variable_axis_size: int) -> list["Array"]:
    """Return random floats from 0 to 1, empty strings, or integers of 0, which is a valid id for every embedding."""
    import numpy as np

    from layerserve.spec import NUMPY_TYPES

    rng = np.random.default_rng(0)
    arrays = []
    for spec in model.inputs:
        shape = [spec.shape[0] or row_count, *(size or variable_axis_size for size in spec.shape[1:])]
        values = np.full(shape, "") if spec.dtype == "string" else rng.random(shape, np.float32)
        arrays.append(values.astype(NUMPY_TYPES[spec.dtype]))
    return arrays
