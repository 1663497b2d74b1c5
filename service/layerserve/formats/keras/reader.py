"""Readers for the Keras and tfjs Layers formats. Each returns a ModelSpec whose weights are not yet bound.

In every reader, `files` is the full set of the model's files by name, in which shards and assets are looked up.
"""

import re
from dataclasses import replace
from typing import Any

from layerserve.errors import ModelError
from layerserve.formats.containers.documents import (
    check_json_depth,
    convert_parsing_errors,
    parse_json,
    read_json_file,
    require_type,
)
from layerserve.formats.containers.files import ModelFile
from layerserve.formats.containers.hdf5 import Hdf5Reader, open_hdf5
from layerserve.formats.containers.limits import LimitTracker, LoadLimits
from layerserve.formats.keras.assets import attach_assets
from layerserve.formats.keras.composite_models import expand_composite_model
from layerserve.formats.keras.dialects import Producer, identify_producer
from layerserve.formats.keras.legacy import reject_theano_convolutions
from layerserve.formats.keras.topology import TopologyReader
from layerserve.formats.keras.weights.hdf5 import read_hdf5_weights
from layerserve.formats.keras.weights.tfjs import read_tfjs_weights
from layerserve.spec import Array, Config, Dialect, LayerSpec, ModelSpec, SavedWeights


def read_tfjs_model(
    json_file: ModelFile, document: Config, files: dict[str, ModelFile], tracker: LimitTracker
) -> ModelSpec:
    """Read a tfjs Layers model with sharded or inline weights. `document` is the parsed `json_file`."""
    spec = _read_model_document(document, tracker, "tfjs")
    saved_weights, optimizer_state = read_tfjs_weights(document, files, json_file.directory, tracker)
    _infer_depth_multipliers(spec.network, saved_weights.groups.get("", {}))
    spec = replace(spec, saved_weights=saved_weights, optimizer_state=optimizer_state)
    return attach_assets(spec, files, json_file.directory)


def read_architecture_model(
    json_file: ModelFile,
    document: Config,
    weight_files: list[ModelFile],
    files: dict[str, ModelFile],
    tracker: LimitTracker,
) -> ModelSpec:
    """Read an architecture JSON with zero or more HDF5 `weight_files`. The members of a .keras file have this form.

    `document` is the parsed `json_file`.
    """
    keras_version = ""
    if json_file.base_name == "config.json" and (metadata_file := files.get(f"{json_file.directory}metadata.json")):
        metadata = require_type(read_json_file(metadata_file, tracker.limits), dict, metadata_file.name)
        keras_version = str(metadata.get("keras_version", ""))
    spec = _read_model_document(document, tracker, "keras2" if weight_files else "tfjs", keras_version)
    if not weight_files:
        spec = replace(spec, saved_weights=SavedWeights("names", {"": {}}))
    weight_paths: list[str] = []
    for weight_file in weight_files:
        with open_hdf5(weight_file) as reader:
            spec = _attach_hdf5_weights(spec, reader)
            weight_paths += reader.paths
    return attach_assets(spec, files, json_file.directory, weight_paths)


def read_h5_model(h5_file: ModelFile, files: dict[str, ModelFile], tracker: LimitTracker) -> ModelSpec:
    """Read an .h5 file that contains both the architecture and the weights."""
    with open_hdf5(h5_file) as reader:
        model_config = reader.read_string_attribute("", "model_config")
        training_config = reader.read_string_attribute("", "training_config")
        if model_config is None:
            read_hdf5_weights(reader)  # raises a different error if the file has no Keras weights either
            raise ModelError(
                f'"{h5_file.name}" contains only weights, as written by save_weights. Send the architecture JSON from '
                'model.to_json() with it, or save the full model with model.save("model.keras")'
            )
        document = {"model_config": parse_json(model_config, f'the model_config of "{h5_file.name}"', tracker.limits)}
        if training_config:
            document["training_config"] = parse_json(training_config, "training_config", tracker.limits)
        keras_version = reader.read_string_attribute("", "keras_version") or ""
        spec = _attach_hdf5_weights(_read_model_document(document, tracker, "keras2", keras_version), reader)
    return attach_assets(spec, files, h5_file.directory)


def read_layer(entry: Any, dialect: Dialect, default_name: str = "") -> LayerSpec:
    """Read one `{"class_name", "config"}` entry, with the semantics of the latest release of `dialect`."""
    limits = LoadLimits()
    with convert_parsing_errors():
        check_json_depth(entry, "the layer", limits)
        return TopologyReader(Producer(dialect, (4,)), LimitTracker(limits)).read_layer(entry, default_name)


def reject_lost_call_indices(spec: ModelSpec) -> None:
    """Reject a file of Keras 3.2 in which a layer reads a shared layer. That release writes each call index as 0."""
    if not spec.keras_version.startswith("3.2."):
        return
    for network in spec.network.iter_layers():
        source_names = {source.layer for layer in network.layers for call in layer.calls for source in call.sources}
        for layer in network.layers:
            if len(layer.calls) > 1 and layer.name in source_names:
                raise ModelError(
                    f'layer "{layer.name}" is called {len(layer.calls)} times, and Keras {spec.keras_version} did not '
                    "save which call each other layer reads. Build the model in a later Keras, call load_weights() "
                    "with this file, and save it again"
                )


def _read_model_document(
    document: Config, tracker: LimitTracker, default_dialect: Dialect, keras_version: str = ""
) -> ModelSpec:
    """Return the topology, training config and metadata in `document`.

    `keras_version` takes precedence over the version in the document. `default_dialect` applies if there is neither.
    """
    topology = document.get("modelTopology", document)
    model_entry = require_type(topology.get("model_config", topology), dict, "model_config")
    converter_match = re.match(r"keras v(\S+)", str(document.get("generatedBy")))
    converter_version = converter_match[1] if converter_match else ""
    keras_version = str(
        keras_version or topology.get("keras_version") or model_entry.get("keras_version") or converter_version
    )
    producer = identify_producer(keras_version, model_entry, default_dialect)
    network = TopologyReader(producer, tracker).read_network(expand_composite_model(model_entry))
    if "theano" in (topology.get("backend"), model_entry.get("backend")):
        reject_theano_convolutions(network)
    training_config = (
        document.get("trainingConfig") or topology.get("training_config") or model_entry.get("compile_config")
    )
    metadata = document.get("userDefinedMetadata")
    return ModelSpec(
        producer.dialect,
        network,
        training_config=training_config if training_config and isinstance(training_config, dict) else None,
        metadata=metadata if isinstance(metadata, dict) else {},
        keras_version=keras_version,
    )


def _attach_hdf5_weights(spec: ModelSpec, reader: Hdf5Reader) -> ModelSpec:
    """Return `spec` with the weights and optimizer state in `reader`, merged with those of earlier shards."""
    saved_weights, optimizer_state = read_hdf5_weights(reader)
    # Keras 1 does not record its backend, but only TensorFlow ends weight names in ":0".
    is_keras1 = saved_weights.layout == "lists" and spec.keras_version.startswith("1.")
    has_tensorflow_names = any(name.endswith(":0") for arrays in saved_weights.groups.values() for name in arrays)
    if reader.read_string_attribute("", "backend") == "theano" or (is_keras1 and not has_tensorflow_names):
        reject_theano_convolutions(spec.network)
    if spec.saved_weights:
        for group, arrays in spec.saved_weights.groups.items():
            saved_weights.groups[group] = arrays | saved_weights.groups.get(group, {})
    return replace(spec, saved_weights=saved_weights, optimizer_state=spec.optimizer_state | optimizer_state)


def _infer_depth_multipliers(network: LayerSpec, arrays: dict[str, Array]) -> None:
    """Set each SeparableConv2D's `depth_multiplier` in place from its kernel shape, because tfjs does not save it."""
    for layer in network.iter_layers():
        kernel = arrays.get(f"{layer.name}/depthwise_kernel")
        if kernel is None or kernel.ndim != 4:
            continue
        for candidate in (layer, *layer.children.values()):
            if candidate.class_name == "SeparableConv2D":
                candidate.config.setdefault("depth_multiplier", kernel.shape[-1])
