"""Evaluation of versions on a gate's data with one objective, whatever each was compiled with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from layerserve import data
from layerserve.data.images.image_sets import get_legacy_image_options
from layerserve.data.readers.csv_files import read_legacy_input_columns
from layerserve.formats.keras.training_config.objective import expand_metrics_per_output, expand_per_output
from layerserve.formats.keras.training_config.settings import METRIC_KEYS, OBJECTIVE_KEYS
from layerserve.model import Model
from layerserve.serving.storage.records import GateObjective, QualityGate
from layerserve.spec import Config, LayerSpec, ModelSpec, TensorSpec
from layerserve.training import Evaluation
from layerserve.training.data_adapter import resolve_batch_size


@dataclass(frozen=True)
class _ReaderModel:
    """The ModelInfo of a version, with the output names that select the gate's target columns."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    labels: Sequence[str] | None
    metadata: Config
    spec: ModelSpec


def create_objective(model: Model, gate: QualityGate) -> GateObjective:
    """Return the loss and metrics that the options of `gate` give, with those of `model` as the defaults."""
    settings = model.compile_settings | gate.evaluate_options
    return GateObjective(
        settings={key: settings[key] for key in OBJECTIVE_KEYS if key in settings},
        output_names=list(model.signature.output_names),
        dialect=model.spec.dialect,
        keras_version=model.spec.keras_version,
        batch_size=resolve_batch_size(gate.evaluate_options.get("batch_size"), model.inputs),
    )


def evaluate_model(
    model: Model, gate: QualityGate, objective: GateObjective, data_path: Path, *, regularize: bool = True
) -> Evaluation:
    """Evaluate `model` on the gate's data. Each call rereads it, as versions can differ in dtypes or image size.

    Unless `regularize` is set, the loss omits the model's regularization penalties.
    """
    outputs = model.outputs
    output_names = model.signature.output_names
    if len(output_names) == len(objective.output_names) and set(output_names) != set(objective.output_names):
        outputs = [replace(spec, name=name) for spec, name in zip(outputs, objective.output_names, strict=True)]
    reader_model = _ReaderModel(model.inputs, outputs, model.labels, model.metadata, model.spec)
    read_options = _load_read_options(gate, data_path, reader_model)
    dataset = data.Dataset(data_path, gate.data_format, reader_model, read_options, labelled=True)

    scored_model = model.copy()
    scored_model.spec = replace(
        model.spec,
        network=model.spec.network if regularize else model.spec.network.map_layers(_remove_regularizers),
        training_config=_map_settings_to_outputs(objective, output_names),
        dialect=objective.dialect,
        keras_version=objective.keras_version,
    )
    options = {key: value for key, value in gate.evaluate_options.items() if key not in OBJECTIVE_KEYS}
    if "steps" in options:  # the batch size then determines which rows are scored
        options["batch_size"] = objective.batch_size
    return scored_model.evaluate(dataset, **options)


def _load_read_options(gate: QualityGate, data_path: Path, model: _ReaderModel) -> data.ReadOptions:
    """Return the options of `gate`. One that release 0.1.0 stored gets the defaults that its rules were set with."""
    adapter = TypeAdapter(data.ReadOptions)
    if "interpolation" in gate.read_options:  # later releases store every option
        return adapter.validate_python(gate.read_options)
    options = adapter.validate_python(get_legacy_image_options(data_path, model) | gate.read_options)
    if gate.data_format != "csv":
        return options
    with data_path.open("rb") as stream:
        return replace(options, columns=read_legacy_input_columns(stream, model, options))


def list_regularizers(model: Model) -> list[str]:
    """Return a description of each regularizer of `model`, in an order that is independent of the layer names."""
    layers = model.spec.network.iter_layers()
    return sorted(repr((key, layer.config[key])) for layer in layers for key in _list_regularizer_keys(layer))


def _list_regularizer_keys(layer: LayerSpec) -> list[str]:
    factor_keys = ("l1", "l2") if layer.class_name == "ActivityRegularization" else ()
    return [
        key for key, value in layer.config.items() if value and (key.endswith("_regularizer") or key in factor_keys)
    ]


def _remove_regularizers(layer: LayerSpec) -> Config:
    regularizer_keys = _list_regularizer_keys(layer)
    return {"config": {key: value for key, value in layer.config.items() if key not in regularizer_keys}}


def _map_settings_to_outputs(objective: GateObjective, output_names: Sequence[str]) -> Config:
    """Return the compile settings for `output_names`: by name if they are the objective's, and otherwise by index."""
    names = objective.output_names
    if list(output_names) == names or len(output_names) != len(names):
        return objective.settings
    settings: Config = {}
    for key, value in objective.settings.items():
        items: list[Any]
        if key in METRIC_KEYS:
            items = expand_metrics_per_output(value, names, key, objective.dialect)
        else:
            items = expand_per_output(value or None, names, key)
        settings[key] = dict(zip(names, items, strict=True)) if set(output_names) == set(names) else items
    return settings
