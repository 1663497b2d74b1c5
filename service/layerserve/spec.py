"""Picklable data classes that describe a model, independently of the framework that saved it.

The snapshot format stores the class and field names of everything in a ModelSpec, so they must not change.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeAlias

from numpy.typing import NDArray

from layerserve.graph_spec import GraphSpec
from layerserve.utils.nest import flatten_structure

Array: TypeAlias = NDArray[Any]
Config: TypeAlias = dict[str, Any]
DType: TypeAlias = Literal["float32", "float64", "int32", "int64", "bool", "string"]
Dialect: TypeAlias = Literal["tfjs", "keras2", "keras3"]
Structure: TypeAlias = Literal["single", "list", "dict"]

# Text is stored as Python strings: a fixed-width array would pad every element to the longest.
NUMPY_TYPES: dict[DType, str] = {
    "float32": "float32",
    "float64": "float64",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
    "string": "object",
}
FLOAT_DTYPES = ("float32", "float64")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. The shape includes the batch axis; None is an axis of any size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: DType
    accepts_binary: ClassVar[bool] = False

    @property
    def storage_dtype(self) -> DType:
        """The dtype of the arrays that hold this tensor at run time."""
        return self.dtype

    @property
    def declared_dtype(self) -> str:
        """NumPy's name for the dtype in the model file, which HTTP metadata reports."""
        return self.dtype


class RoundedInputSpec(TensorSpec):
    """A float64 input that every consumer rounds to float32, so that it can be decoded directly to float32."""

    @property
    def storage_dtype(self) -> DType:
        return "float32"


@dataclass(frozen=True)
class NarrowInputSpec(TensorSpec):
    """An input such as uint8 or float16, which is held in the wider `dtype`. Validation restricts its values."""

    narrow_dtype: str

    @property
    def declared_dtype(self) -> str:
        return self.narrow_dtype


class BinaryInputSpec(TensorSpec):
    """A string input that takes any bytes, such as a tf.Example. Those that are not UTF-8 are surrogate escapes."""

    accepts_binary: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Weight:
    """One stored array. Identity matters: a shared layer uses the same Weight in every call.

    `trainable` is False for a weight that has no gradient, such as a moving mean. Freezing sets the layer's flag.
    """

    name: str
    array: Array
    trainable: bool = True


@dataclass(frozen=True)
class TensorRef:
    """Output `index` of `calls[call]` of a layer of the same model."""

    layer: str
    call: int = 0
    index: int = 0


@dataclass(frozen=True)
class CallSpec:
    """One application of a layer. Arguments are JSON values, arrays, slices and TensorRefs, in lists and dicts."""

    args: tuple[Any, ...]
    kwargs: Config = field(default_factory=dict)

    @property
    def sources(self) -> list[TensorRef]:
        return [leaf for leaf in flatten_structure([self.args, self.kwargs]) if isinstance(leaf, TensorRef)]


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """A layer, a framework op or a model. `config` is normalized to Keras 3's keys and values."""

    class_name: str
    name: str
    config: Config = field(default_factory=dict)
    # For a layer of a Functional. In a Sequential, the order of the layers defines the calls.
    calls: list[CallSpec] = field(default_factory=list)
    trainable: bool = True
    # Equal and non-empty for the occurrences of one layer in several nested models. They share their weights, which
    # the file stores once, or several times with equal values.
    shared_id: str = ""
    # By name ("kernel", "query_dense/bias"), in the order in which Keras creates them.
    weights: dict[str, Weight] = field(default_factory=dict)
    # Wrapped layers, by Keras's attribute name: "cell", "layer", "forward_layer", "backward_layer", "activation".
    children: dict[str, "LayerSpec"] = field(default_factory=dict)
    # Saved state other than weights, such as a vocabulary.
    assets: dict[str, bytes | Array] = field(default_factory=dict)
    # The layers of a Sequential, Functional, Pipeline or StackedRNNCells.
    layers: list["LayerSpec"] = field(default_factory=list)
    # A Functional's inputs and outputs by public name, and the structure in which Keras groups them.
    inputs: dict[str, TensorRef] = field(default_factory=dict)
    outputs: dict[str, TensorRef] = field(default_factory=dict)
    input_structure: Structure = "single"
    output_structure: Structure = "single"

    @property
    def sublayers(self) -> list["LayerSpec"]:
        return [*self.children.values(), *self.layers]

    def iter_layers(self) -> Iterator["LayerSpec"]:
        """Yield this layer and every nested layer once, parents first."""
        seen: set[LayerSpec] = set()
        stack = [self]
        while stack:
            if (layer := stack.pop()) not in seen:
                seen.add(layer)
                yield layer
                stack.extend(reversed(layer.sublayers))

    def list_weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for layer in self.iter_layers() for weight in layer.weights.values()))

    def list_trainable_weights(self) -> list[Weight]:
        """Return the weights that fit updates: the trainable ones, except those of or inside a frozen layer."""
        if not self.trainable:
            return []
        weights = [weight for weight in self.weights.values() if weight.trainable]
        for sublayer in self.sublayers:
            weights += sublayer.list_trainable_weights()
        return list(dict.fromkeys(weights))

    def map_layers(self, get_changes: Callable[["LayerSpec"], Config]) -> "LayerSpec":
        """Return a copy of the tree with the fields `get_changes(layer)` set on each layer. Sharing is preserved."""
        return self._map_layers(get_changes, {})

    def _map_layers(
        self, get_changes: Callable[["LayerSpec"], Config], copies: dict["LayerSpec", "LayerSpec"]
    ) -> "LayerSpec":
        if self not in copies:
            nested_fields: Config = {
                "children": {key: child._map_layers(get_changes, copies) for key, child in self.children.items()},
                "layers": [layer._map_layers(get_changes, copies) for layer in self.layers],
            }
            copies[self] = replace(self, **nested_fields | get_changes(self))
        return copies[self]


@dataclass(frozen=True)
class Component:
    """A loss, metric, optimizer, regularizer, constraint or initializer: a class name with its settings."""

    class_name: str
    config: Config = field(default_factory=dict)


@dataclass(frozen=True)
class SavedWeights:
    """A file's arrays, not yet matched to layers. Each group keeps the file's order.

    names (tfjs)    one group, "", by weight name
    lists (.h5)     a group per top-level layer, by weight name
    tree  (.keras)  a group per path such as "layers/dense_1/cell", by index ("0", "1")
    """

    layout: Literal["names", "lists", "tree"]
    groups: dict[str, dict[str, Array]]


@dataclass(frozen=True)
class ModelSpec:
    dialect: Dialect
    network: LayerSpec
    # Set by the readers, and None once `formats.bind_weights` has moved the arrays into the layers.
    saved_weights: SavedWeights | None = None
    # The saved loss, metrics and optimizer, unchanged from the file.
    training_config: Config | None = None
    # In the file's order and under its names: "0", "1"... in a .keras, weight names elsewhere.
    optimizer_state: dict[str, Array] = field(default_factory=dict)
    labels: list[str] | None = None
    metadata: Config = field(default_factory=dict)
    # The producer's version as the file states it, such as "3.16.0" or "tfjs-layers 4.22.0".
    keras_version: str = ""
    # Set for a TensorFlow graph. `network` then has only a name, and `dialect` selects the losses and metrics.
    graph: GraphSpec | None = None

    def replace_weights(self, arrays: Mapping[Weight, Array]) -> "ModelSpec":
        """Return a copy in which the weights in `arrays` have new values. All other weights are shared."""
        replacements = {weight: replace(weight, array=array) for weight, array in arrays.items()}

        def replace_layer_weights(layer: LayerSpec) -> Config:
            return {"weights": {name: replacements.get(weight, weight) for name, weight in layer.weights.items()}}

        return replace(self, network=self.network.map_layers(replace_layer_weights))


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names`, with the suffix _1, _2 and so on added to each duplicate."""
    unique_names: dict[str, None] = {}
    duplicate_counts = Counter[str]()
    for name in names:
        candidate = name
        while candidate in unique_names:
            duplicate_counts[name] += 1
            candidate = f"{name}_{duplicate_counts[name]}"
        unique_names[candidate] = None
    return list(unique_names)
