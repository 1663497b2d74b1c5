"""Conversion of two kinds of model to functional models: a FeatureSpace, and a Sequential that starts with a Merge.

The conversion works on the JSON entries, before they are read as layers.
"""

from typing import Any

from layerserve.errors import ModelError
from layerserve.formats.containers.documents import require_type
from layerserve.spec import Config


def expand_composite_model(entry: Config) -> Config:
    """Return the entry of an equivalent Functional, or `entry` itself if it is another kind of model."""
    graph = _FunctionalBuilder()
    if entry.get("class_name") == "FeatureSpace":
        return graph.build_entry("feature_space", _add_feature_space(graph, entry["config"]))
    match _get_sequential_layers(entry):
        case [{"class_name": "Merge", "config": {"layers": list()}}, *_]:
            return graph.build_entry("sequential", _create_ref(_add_branch(graph, entry)))
    return entry


def _create_ref(name: str) -> list[Any]:
    return [name, 0, 0]


class _FunctionalBuilder:
    def __init__(self) -> None:
        self.entries: list[Config] = []
        self.input_refs: list[Any] = []

    def add_layer(self, entry: Config, *sources: str) -> str:
        """Add one call of the layer `entry` on the layers named `sources`, and return its name."""
        name = require_type(entry["config"].get("name"), str, "a layer's name")
        self.entries.append(entry | {"name": name, "inbound_nodes": [list(map(_create_ref, sources))]})
        return name

    def add_new_layer(self, class_name: str, name: str, *sources: str, **config: Any) -> str:
        return self.add_layer({"class_name": class_name, "config": {"name": name, **config}}, *sources)

    def add_input(self, name: str, batch_shape: Any, dtype: Any) -> str:
        self.input_refs.append(_create_ref(name))
        return self.add_new_layer("InputLayer", name, batch_shape=batch_shape, dtype=dtype)

    def build_entry(self, name: str, outputs: Any) -> Config:
        config = {"name": name, "layers": self.entries, "input_layers": self.input_refs, "output_layers": outputs}
        return {"class_name": "Functional", "config": config}


def _add_feature_space(graph: _FunctionalBuilder, config: Config) -> Any:
    """Add the layers that FeatureSpace creates, and return its `output_layers`."""
    features = {name: feature["config"] for name, feature in config["features"].items()}
    for name in sorted(features):
        graph.add_input(name, [None, 1], features[name]["dtype"])
    # The preprocessors keep their order, which determines the paths of their weights and vocabularies.
    sources = {name: graph.add_layer(feature["preprocessor"], name) for name, feature in features.items()}

    def encode_feature(name: str, source: str, output_mode: str, layer_config: Config) -> str:
        if output_mode != "one_hot":
            return source
        token_count = _get_token_count(name, layer_config)
        return graph.add_new_layer(
            "CategoryEncoding", f"{name}_encoder", source, num_tokens=token_count, output_mode="multi_hot"
        )

    outputs = {
        name: encode_feature(name, sources[name], feature["output_mode"], feature["preprocessor"]["config"])
        for name, feature in sorted(features.items())
    }
    crosses = {"_X_".join(cross["config"]["feature_names"]): cross["config"] for cross in config.get("crosses") or ()}
    for name, cross in sorted(crosses.items()):
        crossed_sources = map(sources.__getitem__, cross["feature_names"])
        source = graph.add_new_layer("HashedCrossing", name, *crossed_sources, num_bins=cross["crossing_dim"])
        outputs[name] = encode_feature(name, source, cross["output_mode"], {"num_bins": cross["crossing_dim"]})
    if config.get("output_mode") == "dict":
        return {name: _create_ref(source) for name, source in outputs.items()}
    if len(outputs) == 1:
        return _create_ref(*outputs.values())
    return _create_ref(graph.add_new_layer("Concatenate", "encoded_features", *outputs.values()))


def _get_token_count(feature_name: str, layer_config: Config) -> Any:
    for key in ("vocabulary_size", "num_tokens", "num_bins"):
        if layer_config.get(key):
            return layer_config[key]
    if isinstance(boundaries := layer_config.get("bin_boundaries"), list):
        return len(boundaries) + 1
    raise ModelError(f'feature "{feature_name}" has no vocabulary or bins; adapt the FeatureSpace before saving it')


def _get_sequential_layers(entry: Config) -> Any:
    config = entry.get("config") if entry.get("class_name") == "Sequential" else None
    return config.get("layers") if isinstance(config, dict) else config


def _add_branch(graph: _FunctionalBuilder, entry: Config) -> str:
    """Add the layers of the model `entry`, and return the name of the last. Keras saves their weights unnested too."""
    if (layers := _get_sequential_layers(entry)) is None:
        config = entry["config"]
        graph.entries += config["layers"]
        graph.input_refs += config["input_layers"]
        return require_type(config["output_layers"][0][0], str, "the output of a merged model")
    first_config = dict(layers[0]["config"])
    if layers[0]["class_name"] == "Merge":
        sources = [_add_branch(graph, branch) for branch in first_config.pop("layers")]
    else:
        dtype = first_config.get("dtype") or first_config.get("input_dtype")
        sources = [graph.add_input(f"{first_config['name']}_input", first_config["batch_input_shape"], dtype)]
    for layer in (layers[0] | {"config": first_config}, *layers[1:]):
        sources = [graph.add_layer(layer, *sources)]
    return sources[0]
