"""Parameter types, and the arguments and options that several commands share."""

import csv
import functools
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from layerserve.cli.terminal import can_show_progress

if TYPE_CHECKING:
    from layerserve.data import Dataset
    from layerserve.model import Model

Command: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Command], Command]

EXISTING_PATH = click.Path(exists=True, path_type=Path)
OUTPUT_PATH = click.Path(path_type=Path)
DATA_PATH = click.Path(exists=True, allow_dash=True, path_type=Path)
POSITIVE_INTEGER = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)

_UNIT_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class ByteSizeType(click.ParamType[int]):
    """A size in bytes. As in Kubernetes, 500M and 500MB are decimal, and 2Gi and 2GiB are binary."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(
            r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[kmgt]?)(?P<binary>i?)b?", str(value).strip().lower()
        )
        if not match:
            self.fail(f"expected a size such as 500MB or 2GiB, got {value!r}", param, ctx)
        base: int = 1024 if match["binary"] else 1000
        size_bytes = int(float(match["number"]) * base ** _UNIT_EXPONENTS[match["unit"]])
        if size_bytes < 1:
            self.fail(f"expected at least one byte, got {value!r}", param, ctx)
        return size_bytes


class ListItemType(click.ParamType[str]):
    """One value of a repeatable option, whose environment variable is a comma-separated list."""

    name = "text"
    envvar_list_splitter = ","

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).strip()


class NameOrJsonType(click.ParamType[Any]):
    """A loss, metric, optimizer or layer: its name, its Keras JSON, or @FILE for a file with that JSON."""

    name = "name|json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value.lstrip().startswith(("{", "[", "@")):
            return value
        try:
            return json.loads(Path(value[1:]).read_bytes() if value.startswith("@") else value)
        except (ValueError, RecursionError) as error:
            self.fail(f"invalid JSON: {error}", param, ctx)


def format_size(size_bytes: int) -> str:
    """Return `size_bytes` in binary units, as ByteSizeType parses it."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):.4g}{unit}"
    return f"{size_bytes}B"


def create_names_option(flag: str, help_text: str, metavar: str = "NAMES") -> Decorator:
    """Return a repeatable option. Each of its values may list several names, as a CSV row."""
    return click.option(flag, multiple=True, callback=_split_names, metavar=metavar, help=help_text)


def _split_names(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for row in csv.reader(value.replace("\n", " ") for value in values) for name in row)


def group_parameters(name: str, factory: Callable[..., Any], *parameters: Decorator) -> Decorator:
    """Return a decorator that adds `parameters` to a command, and passes `factory(**their values)` as `name`."""

    def add_parameters(command: Command) -> Command:
        for add_parameter in reversed(parameters):
            command = add_parameter(command)
        return command

    parameter_names = [str(parameter.name) for parameter in click.command()(add_parameters(lambda: None)).params]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**values: Any) -> None:
            group_value = factory(**{key: values.pop(key) for key in parameter_names})
            command(**values, **{name: group_value})

        return add_parameters(run_command)

    return decorate_command


def load_model(
    model_path: Path,
    threads: int | None,
    plugins: tuple[str, ...],
    strict: bool,
    initialize: bool,
    seed: int,
    signature_name: str | None,
) -> "Model":
    """Import `plugins` and load the model. Without `strict`, print its missing and unused weights to standard error."""
    import layerserve

    if can_show_progress():
        enable_compilation_logging()
    import_plugins(plugins)
    model: Model = layerserve.load(
        model_path, threads=threads, strict=strict, initialize=initialize, seed=seed, signature_name=signature_name
    )
    if not strict:
        for category, names in (("missing", model.missing_weights), ("unused", model.extra_weights)):
            if names:
                click.echo(f"{category} weights: {', '.join(map(ascii, names))}", err=True)
    return model


def import_plugins(plugins: tuple[str, ...]) -> None:
    """Import `plugins`, adding the working directory to the module path of this process and its child processes."""
    if plugins:
        sys.path.append(str(Path.cwd()))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    for plugin in plugins:
        try:
            importlib.import_module(plugin)
        except (ImportError, ValueError, TypeError) as error:
            raise click.UsageError(f"--plugin {plugin}: {error}") from None


def enable_compilation_logging() -> None:
    """Log each kernel compilation to standard error. One takes a second or two, which could look like a hang."""
    logger = logging.getLogger("layerserve.kernels")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())


def check_destination(path: Path, overwrite: bool) -> None:
    """Raise UsageError if a model cannot be saved to `path`. Call this before any work that the error would discard."""
    if path.suffix.lower() in (".h5", ".hdf5", ".zip", ".onnx", ".tflite"):
        raise click.UsageError(f"cannot write {path.suffix} files; specify a .keras file, or a directory for tfjs")
    if not path.parent.is_dir() and path.suffix.lower() == ".keras":
        raise click.UsageError(f"directory {path.parent} does not exist")
    if not overwrite and (any(path.iterdir()) if path.is_dir() else path.exists()):
        raise click.UsageError(f"{path} exists; add --overwrite to replace it")


@dataclass(frozen=True)
class DatasetReader:
    """The --format and the ReadOptions fields that apply to every data file of a command."""

    format: str | None
    options: dict[str, Any]

    def open_dataset(
        self, path: Path, model: "Model", *, buffers_stdin: bool = False, **dataset_arguments: Any
    ) -> "Dataset":
        """Return a Dataset for a file, a directory of images, or "-" for standard input.

        With `buffers_stdin`, standard input is read into memory, so that the Dataset can be read more than once.
        """
        from layerserve import data

        is_stdin = str(path) == "-"
        if is_stdin and not self.format:
            raise click.UsageError("data from standard input needs --format")
        format: Any = "images" if path.is_dir() else self.format or data.get_format_by_filename(path.name)
        # Local files are trusted, so only the machine's memory limits their size.
        options = data.ReadOptions(**self.options, max_bytes=sys.maxsize // 2)
        source = (sys.stdin.buffer.read() if buffers_stdin else sys.stdin.buffer) if is_stdin else path
        return data.Dataset(source, format, model, options, **dataset_arguments)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
strict_option = click.option(
    "--strict/--no-strict", default=True, help="Reject a model with missing or unused weights."
)
initialize_option = click.option("--initialize", is_flag=True, help="Accept a topology with no weights.")

add_model_options = group_parameters(
    "model",
    load_model,
    click.argument("model_path", metavar="MODEL", type=EXISTING_PATH),
    click.option(
        "--threads",
        type=POSITIVE_INTEGER,
        metavar="N",
        envvar="LAYERSERVE_THREADS",
        help="Compute threads. By default, the CPU quota.",
    ),
    click.option(
        "--plugin",
        "plugins",
        type=ListItemType(),
        multiple=True,
        metavar="MODULE",
        envvar="LAYERSERVE_PLUGINS",
        help="Import a module that registers custom layers.",
    ),
    strict_option,
    initialize_option,
    click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N", help="The random seed."),
    click.option("--signature-name", metavar="NAME", help="The signature of a SavedModel, if not the default one."),
)

add_reader_options = group_parameters(
    "reader",
    lambda format, **options: DatasetReader(format, options),
    click.option(
        "--format",
        type=click.Choice(["csv", "ndjson", "json", "npy", "npz", "image"]),
        help="The data format. By default, inferred from the file name.",
    ),
    create_names_option(
        "--target", "The column, key or array with the targets, by name or position from 1. predict excludes it."
    ),
    create_names_option("--columns", "The input columns, in order. By default, those named after the inputs, or all."),
    create_names_option("--keep", "For predict: the columns or fields to copy to the front of each output row."),
    click.option("--weight", metavar="NAME", help="The column with the sample weights."),
    click.option("--header/--no-header", default=None, help="Whether a CSV file has a header. By default, detected."),
    click.option("--decimal", metavar="[.|,]", help="A CSV file's decimal mark. By default, detected."),
    click.option("--scaling", metavar="[0..255|0..1|-1..1|torch|caffe]", help="The model's pixel scaling."),
    click.option("--resize", metavar="[stretch|crop|pad]", help="How an image is resized to the model's input."),
    click.option(
        "--interpolation",
        metavar="[bilinear|nearest|bicubic|antialias]",
        help="The filter that resizes an image. By default, the model's, or else bilinear.",
    ),
    click.option(
        "--class-order", metavar="[alphabetical|numeric]", help="The class order of directories named by numbers."
    ),
)
