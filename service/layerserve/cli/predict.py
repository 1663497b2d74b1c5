"""`layerserve predict`: writes the predictions for data files as text or as NumPy arrays."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import click

from layerserve.cli.options import (
    DATA_PATH,
    OUTPUT_PATH,
    POSITIVE_INTEGER,
    DatasetReader,
    add_model_options,
    add_reader_options,
    json_option,
)
from layerserve.cli.terminal import create_progress_bar
from layerserve.errors import InputError

if TYPE_CHECKING:
    from layerserve.data import Batch
    from layerserve.data.kept_columns import KeptColumnQueue
    from layerserve.model import Model
    from layerserve.spec import Array

OUTPUT_FORMATS = {".csv": "csv", ".json": "json", ".ndjson": "ndjson", ".jsonl": "ndjson", ".npy": "npy", ".npz": "npz"}


@click.command(short_help="Predict for the rows of data files.")
@add_model_options
@click.argument("paths", metavar="DATA...", nargs=-1, required=True, type=DATA_PATH)
@click.option("--output", "-o", type=OUTPUT_PATH, help=f"Write to a file ending in {', '.join(OUTPUT_FORMATS)}.")
@click.option(
    "--top-k", type=POSITIVE_INTEGER, metavar="K", help="Return each row's K best classes, with their labels."
)
@click.option(
    "--layer", "layers", multiple=True, metavar="NAME", help="Return this layer's output, such as an embedding."
)
@click.option(
    "--batch-size",
    type=POSITIVE_INTEGER,
    metavar="N",
    help="Rows per batch, for a model whose rows interact. By default 32.",
)
@json_option
@add_reader_options
def predict(
    model: "Model",
    paths: tuple[Path, ...],
    output: Path | None,
    top_k: int | None,
    layers: tuple[str, ...],
    batch_size: int | None,
    as_json: bool,
    reader: DatasetReader,
) -> None:
    """Predict for each row of DATA, and print CSV.

    DATA is a CSV, NDJSON, JSON, npy or npz file, an image, a directory or zip of images, or - for standard input.
    """
    if output is None:
        output_format = "json" if as_json else "csv"
    elif (suffix := output.suffix.lower()) in OUTPUT_FORMATS:
        output_format = OUTPUT_FORMATS[suffix]
    else:
        raise click.UsageError(f"--output: expected a name ending in {', '.join(OUTPUT_FORMATS)}, got {output}")
    if output and output.exists() and any(path.exists() and output.samefile(path) for path in paths):
        raise click.UsageError(f"--output {output} is also an input")
    names = layers or model.signature.output_names
    is_numpy = output_format in ("npy", "npz")
    if (is_numpy and top_k) or (output_format == "npy" and len(names) > 1):
        raise click.UsageError("an npy file holds one output, and neither npy nor npz can hold --top-k")

    from layerserve.data.kept_columns import FILE_COLUMN, KeptColumnQueue
    from layerserve.data.writers import PredictionWriter

    keep = reader.options["keep"]
    if is_numpy and keep:
        raise click.UsageError(f"--keep: expected CSV, JSON or NDJSON output, got {output_format}")
    kept = KeptColumnQueue()
    if keep in ((), (FILE_COLUMN,)) and (file_names := _list_image_files(paths, includes_single_image=bool(keep))):
        kept.append_rows({FILE_COLUMN: file_names})
        reader = replace(reader, options=reader.options | {"keep": ()})

    show_progress = output is not None or not sys.stdout.isatty()
    results = _predict_files(model, paths, reader, layers or None, batch_size, show_progress, kept)
    with _open_output(output) as stream:
        if is_numpy:
            stream.write(_encode_numpy_file(results, names, output_format))
            return
        ranker = model.create_ranker(top_k, layers or None)
        writer = PredictionWriter(cast(Any, output_format), names, model.labels, ranker=ranker, kept=kept)
        stream.writelines(map(writer.encode_batch, results))
        kept.check_empty()
        stream.write(writer.encode_footer() + (b"\n" if output_format == "json" else b""))


def _predict_files(
    model: "Model",
    paths: Sequence[Path],
    reader: DatasetReader,
    output_names: tuple[str, ...] | None,
    batch_size: int | None,
    show_progress: bool,
    kept: "KeptColumnQueue",
) -> Iterator[list["Array"]]:
    """Yield the outputs for the rows of all `paths`, which form one data set. An error names the file last read."""
    current_path = paths[0]

    def read_batches() -> Iterator["Batch"]:
        nonlocal current_path
        for current_path in paths:
            dataset = reader.open_dataset(
                current_path, model, batch_size=model.compiled.get_stream_batch_size(batch_size), kept=kept
            )
            total_bytes = dataset.total_bytes
            with create_progress_bar(total_bytes, "B" if total_bytes else " rows", enabled=show_progress) as progress:
                for batch in dataset:
                    yield batch
                    if total_bytes:
                        progress.update(min(total_bytes, dataset.bytes_read) - progress.n)
                    else:
                        progress.update(batch.row_count)

    try:
        yield from model.compiled.run_stream(read_batches(), output_names, batch_size)
    except InputError as error:
        raise InputError(f"{current_path}: {error}") from None


def _list_image_files(paths: Sequence[Path], *, includes_single_image: bool) -> list[str] | None:
    """Return the file name of each row if the rows are images, so that the output can identify them."""
    from layerserve import data

    names_by_path = [data.list_image_names(path) for path in paths]
    is_single_image = names_by_path == [[str(paths[0])]]
    if None in names_by_path or (is_single_image and not includes_single_image):
        return None
    return [name for names in names_by_path for name in names or ()]


def _encode_numpy_file(results: Iterable[list["Array"]], names: Sequence[str], output_format: str) -> bytes:
    from layerserve import data

    arrays = data.concatenate_batches([data.Batch(outputs) for outputs in results]).inputs
    if output_format == "npy":
        return data.write_npy(arrays[0])
    return data.write_npz(dict(zip(names, arrays, strict=True)))


@contextmanager
def _open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Yield standard output, or a file that replaces `path` only on success, to preserve an earlier result."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.flush()
        return
    if not path.parent.is_dir():
        raise click.UsageError(f"--output: there is no directory {path.parent}")
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        with partial_path.open("wb") as stream:
            yield stream
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
