"""NodeBuilder, which lowers calls of tf and keras.ops functions as op nodes, and records the nodes for export."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from layerserve.errors import LimitError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import OP_DEFINITIONS
from layerserve.layers.framework_ops.static import evaluate_static
from layerserve.layers.layer_context import MAX_ELEMENTS, MAX_RANK, MAX_VALUES, Layer
from layerserve.layers.registry import LAYER_DEFINITIONS
from layerserve.spec import Config, LayerSpec
from layerserve.utils.nest import flatten_structure

# By function name: its op and its parameters, or the name of the same function elsewhere in the table. An entry of
# keras.ops also has the defaults, and the parameter for each config key. tests/fixtures/generators/lambda_tables.py
# writes it.
SIGNATURES_PATH = Path(__file__).with_name("signatures.json")


@dataclass(frozen=True)
class Node:
    """One call of an op or of a layer without weights. The arguments contain Values."""

    class_name: str
    config: Config
    args: tuple[Any, ...]
    kwargs: Config
    outputs: list[Value]


@dataclass
class LambdaCall:
    """The record of one call of a Lambda layer. `inputs` and `outputs` are Values, or lists or dicts of them."""

    inputs: Any
    outputs: Any = None
    nodes: list[Node] = field(default_factory=list)
    has_output_mask: bool = False


@cache
def _read_signatures() -> Config:
    signatures: Config = json.loads(SIGNATURES_PATH.read_text())
    return signatures


def get_canonical_name(name: str) -> str | None:
    """Return the name under which the function `name` has a signature, or None if it is not the function of an op."""
    entry = _read_signatures().get(name)
    return entry if isinstance(entry, str) else (name if entry else None)


class NodeBuilder:
    """Builds the graph of one function of `layer`. `origin` is that function's config, with the framework versions."""

    def __init__(self, layer: Layer, origin: Config, inputs: Any) -> None:
        self.layer = layer
        self.origin = origin
        self.record = LambdaCall(inputs)

    def count_values(self, count: int) -> None:
        """Count work against the limit on the size of the model's graph."""
        self.layer.lowered.value_count += count
        if self.layer.lowered.value_count > MAX_VALUES:
            raise LimitError(
                f"{self.layer.error_context}: the model is too large: its layers use more than {MAX_VALUES:,} values"
            )

    def add_node(self, class_name: str, config: Config, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of the op or layer `class_name`. The keyword argument `training` sets a layer's mode."""
        if class_name not in OP_DEFINITIONS:
            config = {key: evaluate_static(value) for key, value in config.items()}
        definition = LAYER_DEFINITIONS[class_name]
        context = self.layer.create_sublayer(LayerSpec(class_name, self.layer.spec.name, config))
        arguments = dict(kwargs)
        context.training = arguments.pop("training", False)
        result = definition.function(context, *args, **arguments)
        context.reject_unread_keys(*definition.ignores)
        outputs = flatten_structure(result)
        self.count_values(sum(1 + len(y.inputs) for y in outputs))
        if any(y.rank > MAX_RANK or y.size > MAX_ELEMENTS for y in outputs):
            raise LimitError(f"{self.layer.error_context}: a result of {class_name} is too large")
        if any(isinstance(size, bool) for y in outputs for size in y.shape):
            raise TypeError("expected integer sizes, got a boolean")
        self.record.nodes.append(Node(class_name, config, args, kwargs, outputs))
        return result

    def call_op(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the op of the function `name`, with arguments as that function takes them."""
        entry = _read_signatures()[get_canonical_name(name) or name]
        parameters = [parameter for parameter in entry["parameters"].split() if not parameter.startswith("*")]
        extra_args = args[len(parameters) :]
        arguments = dict(zip(parameters, args, strict=False))
        if (extra_args and "*operands" not in entry["parameters"]) or arguments.keys() & kwargs.keys():
            raise TypeError(f"expected the arguments ({', '.join(parameters)}), each at most once")
        arguments = entry.get("defaults", {}) | arguments | kwargs
        if entry["op"].startswith("tf."):
            return self.add_node(entry["op"], {}, arguments.pop(parameters[0]), **arguments)
        config = {key: arguments.pop(parameter) for key, parameter in entry.get("config", {}).items()}
        operands = [arguments.pop(parameter) for parameter in parameters if parameter in arguments]
        while operands and operands[-1] is None:
            operands.pop()
        return self.add_node(entry["op"], config, *operands, *extra_args, **arguments)
