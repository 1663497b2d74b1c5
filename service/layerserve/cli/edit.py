"""`layerserve convert`, `edit` and `weights`: commands that write a model or its weights to a new path."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerserve.cli.options import (
    EXISTING_PATH,
    OUTPUT_PATH,
    NameOrJsonType,
    add_model_options,
    check_destination,
    create_names_option,
    json_option,
    overwrite_option,
)
from layerserve.cli.terminal import print_json, print_text

if TYPE_CHECKING:
    from layerserve.model import Model
    from layerserve.spec import Array

MAX_WEIGHTS_BYTES = 1 << 40  # effectively unlimited, since local files are trusted

output_argument = click.argument("output", metavar="OUT", type=OUTPUT_PATH)


def print_saved_path(output: Path, as_json: bool) -> None:
    if as_json:
        print_json({"output": str(output)})
    else:
        print_text(f"saved {output}")


@click.command(short_help="Write a model as .keras or for tfjs.")
@add_model_options
@output_argument
@overwrite_option
@json_option
def convert(model: "Model", output: Path, overwrite: bool, as_json: bool) -> None:
    """Write MODEL to OUT: a .keras file for Keras 3, or a directory for tfjs.

    The exported model computes the same outputs. If the target format does not support a layer, nothing is written.
    """
    check_destination(output, overwrite)
    model.save(output)
    print_saved_path(output, as_json)


@click.command(short_help="Pop, freeze and add layers, or set weights.")
@add_model_options
@output_argument
@click.option("--pop", type=click.IntRange(min=0), default=0, metavar="N", help="Remove the last N layers.")
@click.option("--freeze-all", is_flag=True, help="Freeze all remaining layers.")
@create_names_option("--freeze", "Freeze these layers.", metavar="LAYERS")
@create_names_option("--unfreeze", "Make these layers trainable.", metavar="LAYERS")
@click.option(
    "--add", type=NameOrJsonType(), multiple=True, metavar="JSON", help='Append a layer: {"class_name", "config"}.'
)
@click.option(
    "--set-weights", type=EXISTING_PATH, metavar="NPZ", help="Set weights by name, or all as `weights` writes them."
)
@create_names_option("--labels", "Set the class labels, in order.")
@overwrite_option
@json_option
def edit(
    model: "Model",
    output: Path,
    pop: int,
    freeze_all: bool,
    freeze: tuple[str, ...],
    unfreeze: tuple[str, ...],
    add: tuple[Any, ...],
    set_weights: Path | None,
    labels: tuple[str, ...],
    overwrite: bool,
    as_json: bool,
) -> None:
    """Edit MODEL and write it to OUT: a .keras file, or a directory for tfjs.

    Edits apply in the order in which they are listed here, so added layers are never frozen.
    """
    check_destination(output, overwrite)
    for _ in range(pop):
        model.pop()
    if freeze_all or freeze:
        model.freeze(None if freeze_all else list(freeze))
    if unfreeze:
        model.unfreeze(list(unfreeze))
    for layer in add:
        model.add(layer, seed=click.get_current_context().params["seed"])
    if set_weights:
        model.set_weights(_read_weights(set_weights))
    if labels:
        model.set_labels(labels)
    model.save(output)
    print_saved_path(output, as_json)


def _read_weights(path: Path) -> "list[Array] | dict[str, Array]":
    """Return the arrays of the npz file `path`: a list if they are named arr_0, arr_1 and so on, else a dict.

    The order of the members in the archive is never used, since it could swap weights of equal shapes.
    """
    from layerserve import data

    arrays = data.read_npz(path.read_bytes(), MAX_WEIGHTS_BYTES)
    positional_names = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[name] for name in positional_names] if arrays.keys() == set(positional_names) else arrays


@click.command(short_help="Write a model's weights as an npz file.")
@add_model_options
@output_argument
@overwrite_option
@json_option
def weights(model: "Model", output: Path, overwrite: bool, as_json: bool) -> None:
    """Write MODEL's weights to the npz file OUT, in the order of Keras's get_weights."""
    from layerserve import data

    check_destination(output, overwrite)
    output.write_bytes(data.write_npz({f"arr_{index}": array for index, array in enumerate(model.get_weights())}))
    print_saved_path(output, as_json)
