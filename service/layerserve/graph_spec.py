"""Picklable data classes that describe a TensorFlow graph: a SavedModel, a frozen graph or a tfjs graph model.

The snapshot format stores their class and field names, so these must not change.

A dtype is NumPy's name for it ("float32", "uint8", "bool"), or "string", "bfloat16", "resource", "variant" and so on.
An array has the dtype in the file, except that bfloat16 is widened to float32, and strings are `str` objects in which
bytes that are not UTF-8 are surrogate escapes.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

GraphFormat: TypeAlias = Literal["saved_model", "frozen_graph", "tfjs_graph"]
# None is an unknown rank, or an axis of unknown size.
PartialShape: TypeAlias = tuple[int | None, ...] | None


@dataclass(frozen=True)
class NodeOutput:
    """Output `index` of a node, counted over all of its outputs. A parameter of a function has index 0."""

    node: str
    index: int = 0


@dataclass(frozen=True)
class FunctionRef:
    """An attribute that names one of `GraphSpec.functions`."""

    name: str


@dataclass(frozen=True, eq=False)
class NodeSpec:
    """One op. `attributes` includes TensorFlow's defaults, and no attribute whose name starts with an underscore.

    An attribute is a bool, int, float, str (also a dtype), PartialShape, array, FunctionRef, or a list of one of them.
    A node whose op is the name of a function is read as a PartitionedCall.
    """

    name: str
    op: str
    inputs: tuple[NodeOutput, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    # The nodes that must run before this one.
    control_inputs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class FunctionSpec:
    """A function. It captures nothing: variables, tables and constants of its caller are among its parameters."""

    name: str
    # The dtype of each parameter by name, in the order of the arguments.
    parameters: dict[str, str]
    # The nodes that `outputs` and `control_outputs` depend on, each after its inputs.
    nodes: dict[str, NodeSpec]
    outputs: tuple[NodeOutput, ...]
    # The nodes that run for their side effects.
    control_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class SignatureTensor:
    """An input or output of a signature. An input replaces `source`, which need not be a Placeholder."""

    source: NodeOutput
    # None only for an output whose dtype the file does not state.
    dtype: str | None
    shape: PartialShape


@dataclass(frozen=True)
class SignatureSpec:
    """A named entry point. Its inputs and outputs are sorted by key."""

    inputs: dict[str, SignatureTensor]
    outputs: dict[str, SignatureTensor]
    method_name: str = "tensorflow/serving/predict"


@dataclass(frozen=True, eq=False)
class VariableSpec:
    name: str
    array: NDArray[Any]
    trainable: bool = True


@dataclass(frozen=True, eq=False)
class GraphSpec:
    """A graph, reduced to what its signatures and initializers use. Every NodeOutput and FunctionRef in it resolves."""

    format: GraphFormat
    # Each node comes after its inputs, except for the back edge from a NextIteration node.
    nodes: dict[str, NodeSpec]
    # The first one is the default.
    signatures: dict[str, SignatureSpec]
    # Each function comes after those that it refers to, so none is recursive.
    functions: dict[str, FunctionSpec] = field(default_factory=dict)
    # The saved values, by the name of the VarHandleOp, VariableV2 or Variable node in `nodes`.
    variables: dict[str, VariableSpec] = field(default_factory=dict)
    # The nodes to run once, with their inputs and control inputs, before any signature. They fill the hash tables.
    initializers: tuple[str, ...] = ()
    # File contents by name. The graph refers to an asset by a string Const with this name, which is never a path.
    assets: dict[str, bytes] = field(default_factory=dict)
    # The reason why each other signature of the file cannot be served, such as a sparse input.
    unsupported_signatures: dict[str, str] = field(default_factory=dict)
