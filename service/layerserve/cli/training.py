"""The commands `layerserve evaluate` and `layerserve fit`. Their option flags come from training/options.py."""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from layerserve.cli.options import (
    DATA_PATH,
    EXISTING_PATH,
    OUTPUT_PATH,
    DatasetReader,
    NameOrJsonType,
    add_model_options,
    add_reader_options,
    check_destination,
    json_option,
    overwrite_option,
)
from layerserve.cli.terminal import can_show_progress, format_number, print_json, print_table, print_text
from layerserve.training.options import EvaluateOptions, FitOptions, ObjectiveOptions, OptionSpec, get_option_specs

if TYPE_CHECKING:
    from layerserve.data import Dataset
    from layerserve.model import Model

_CommandT = TypeVar("_CommandT", bound=Callable[..., None])

_PER_CLASS_METRICS = ("precision", "recall", "f1")


class _OptionValueType(NameOrJsonType):
    """A number, a name, JSON, or @FILE with JSON."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                return number_type(value)
        return super().convert(value, param, ctx)


def _create_flag(spec: OptionSpec) -> Callable[[_CommandT], _CommandT]:
    """Return the click option for `spec`. A repeatable option has a singular flag, as `--metric` for `metrics`."""
    flag = spec.name.replace("_", "-")
    settings: dict[str, Any] = {"default": spec.default, "help": f"{spec.description}."}
    if spec.scalar_type is bool:
        declaration = f"--{flag}/--no-{flag}" if spec.default else f"--{flag}"
        return click.option(declaration, is_flag=True, **settings)
    if spec.scalar_type is not None:
        range_type, metavar = (click.IntRange, "N") if spec.scalar_type is int else (click.FloatRange, "NUMBER")
        value_type = range_type(spec.minimum, spec.maximum, max_open=spec.is_maximum_exclusive)
        return click.option(f"--{flag}", type=value_type, metavar=metavar, **settings)
    if spec.is_repeatable:
        return click.option(
            f"--{flag.removesuffix('s')}",
            spec.name,
            type=NameOrJsonType(),
            multiple=True,
            callback=lambda context, parameter, values: list(values) or None,
            **settings,
        )
    return click.option(f"--{flag}", type=_OptionValueType(), metavar="VALUE|JSON", **settings)


def _add_option_flags(
    options_class: type[ObjectiveOptions], exclude: Collection[str] = ()
) -> Callable[[_CommandT], _CommandT]:
    """Return a decorator that adds a flag for each option of `options_class` that is not in `exclude`."""

    def add_flags(command: _CommandT) -> _CommandT:
        for spec in reversed(list(get_option_specs(options_class).values())):
            if spec.name not in exclude:
                command = _create_flag(spec)(command)
        return command

    return add_flags


_data_argument = click.argument("path", metavar="DATA", type=DATA_PATH)
_targets_option = click.option(
    "--targets", type=EXISTING_PATH, metavar="NPY", help="An npy file with the targets, if DATA has only inputs."
)


def _read_labeled_data(dataset: "Dataset", targets_path: Path | None) -> tuple[Any, Any]:
    """Return the arguments `x` and `y` of evaluate and fit: `dataset` and None, or arrays with `targets_path`."""
    if targets_path is None:
        return dataset, None
    from layerserve import data

    dataset.options.check_labelled()
    inputs = dataset.read_all_rows().inputs
    x = inputs if len(inputs) > 1 else inputs[0]
    return x, data.read_npy(targets_path.read_bytes())


@click.command(short_help="Evaluate a model on labeled data.")
@add_model_options
@_data_argument
@_targets_option
@_add_option_flags(EvaluateOptions)
@json_option
@add_reader_options
def evaluate(
    model: "Model", path: Path, targets: Path | None, as_json: bool, reader: DatasetReader, **options: Any
) -> None:
    """Print the loss and metrics of MODEL on DATA.

    DATA is a CSV, NDJSON, JSON or npz file, or a directory or zip of images with a subdirectory for each class.
    """
    x, y = _read_labeled_data(reader.open_dataset(path, model, labelled=targets is None), targets)
    evaluation = model.evaluate(x, y, **options, verbose=can_show_progress())
    if as_json:
        print_json(evaluation.build_report())
        return
    rows = [(name, format_number(value)) for name, value in evaluation.items()]
    print_table([*rows, ("samples", str(evaluation.samples))], 2)
    for output_name, report in (evaluation.confusion or {}).items():
        _print_confusion_report(output_name, report)


def _print_confusion_report(output_name: str, report: dict[str, Any]) -> None:
    print_text(f"\n{output_name}: a row for each true class, a column for each predicted one")
    rows = [["", *map(str, report["labels"]), *_PER_CLASS_METRICS]]
    for counts, class_metrics in zip(report["matrix"], report["classes"], strict=True):
        metric_values = [f"{class_metrics[name]:.3f}" for name in _PER_CLASS_METRICS]
        rows.append([str(class_metrics["label"]), *map(str, counts), *metric_values])
    print_table(rows)
    if nan_count := report.get("nan_count"):
        print_text(f"predictions that are NaN, and so are in no column: {nan_count}")


@click.command(short_help="Train a model, and save the result.")
@add_model_options
@_data_argument
@click.option("--output", "-o", type=OUTPUT_PATH, required=True, help="A .keras file, or a directory for tfjs.")
@overwrite_option
@_targets_option
@_add_option_flags(FitOptions, exclude=["seed"])  # --seed is one of the model options
@click.option(
    "--learning-rate", type=click.FloatRange(min=0), metavar="RATE", help="Requires a name as the --optimizer."
)
@click.option(
    "--validation-data", type=EXISTING_PATH, metavar="DATA", help="Labeled data to evaluate after each epoch."
)
@click.option("--one-batch", is_flag=True, help="Run a single step on all rows, instead of epochs.")
@json_option
@add_reader_options
def fit(
    model: "Model",
    path: Path,
    output: Path,
    overwrite: bool,
    targets: Path | None,
    learning_rate: float | None,
    validation_data: Path | None,
    one_batch: bool,
    as_json: bool,
    reader: DatasetReader,
    **options: Any,
) -> None:
    """Train MODEL on DATA, and save the result as --output. DATA has the same formats as for evaluate."""
    from layerserve.formats.labels import check_labels_file

    check_destination(output, overwrite)
    if learning_rate is not None:
        if not isinstance(options["optimizer"], str):
            raise click.UsageError("--learning-rate needs --optimizer with a name, such as adam")
        options["optimizer"] = {"class_name": options["optimizer"], "config": {"learning_rate": learning_rate}}
    if str(path) == "-" and not one_batch and not targets:
        raise click.UsageError("fit reads its data more than once, so it needs a file")
    fit_options = FitOptions(**options, seed=click.get_current_context().params["seed"])
    dataset = reader.open_dataset(path, model, buffers_stdin=True, labelled=targets is None)
    model = model.copy_with_metadata(dataset.apply_dataset_metadata(model.spec))
    check_labels_file(output, model.spec.labels)
    x, y = _read_labeled_data(dataset, targets)

    if one_batch:
        model, history = _train_on_all_rows(model, x, y, fit_options)
    else:
        validation = reader.open_dataset(validation_data, model, labelled=True) if validation_data else None
        history = model.fit(x, y, **vars(fit_options), validation_data=validation, verbose=can_show_progress())
    model.save(output)

    if as_json:
        print_json({"history": dict(history), "output": str(output)})
        return
    rows = [["epoch", *history]]
    for epoch, values in enumerate(zip(*history.values(), strict=True), start=1):
        rows.append([str(epoch), *map(format_number, values)])
    print_table(rows, 0)
    print_text(f"saved {output}")


def _train_on_all_rows(model: "Model", x: Any, y: Any, options: FitOptions) -> tuple["Model", dict[str, list[Any]]]:
    """Run one step, and return the trained model and a history of one epoch. If `y` is None, `x` is a Dataset."""
    model.compile(**options.get_compile_settings())
    sample_weight = None
    if y is None:
        x, y, sample_weight = x.read_all_rows()
    results = model.train_on_batch(x, y, sample_weight, options.class_weight, seed=options.seed)
    return model, {name: [value] for name, value in results.items()}
