"""The lowering of one node of a TensorFlow graph, by the op definitions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.framework_ops.arithmetic import NARROW_INTEGER_DTYPES, cast
from layerserve.layers.framework_ops.definition import GRAPH_OPS, get_storage_dtype
from layerserve.layers.framework_ops.dynamic import SAMPLE_ERRORS, DynamicTensor, NodeContext, convert_array_to_value
from layerserve.layers.framework_ops.examples import OLD_PARSER_OPS, upgrade_parser
from layerserve.layers.framework_ops.spectra import COMPLEX_OPS
from layerserve.layers.framework_ops.static import DataDependentError, evaluate_constants
from layerserve.layers.framework_ops.unsupported import get_graph_op_reason
from layerserve.spec import Array, Config

__all__ = ["DynamicTensor", "NodeContext", "get_rejection_reason", "is_random_op", "lower_node"]

# The ops whose result can exceed the range of an 8-bit or 16-bit operand, which is stored in 32 bits.
_OVERFLOWING_OPS = frozenset(
    "Add AddV2 AddN Sub Mul Neg Abs Square SquaredDifference Pow Sum Prod Cumsum Cumprod Invert LeftShift".split()  # noqa: SIM905
)
# The ops that return float32 for an operand of any dtype T.
_FLOAT32_OPS = frozenset(("ResizeBilinear", "ResizeBicubic", "ResizeArea", "ScaleAndTranslate", *COMPLEX_OPS))


def get_rejection_reason(op: str) -> str | None:
    """Return why the raw op `op` cannot be served, or None if it has a definition."""
    return None if op in GRAPH_OPS or op in OLD_PARSER_OPS else get_graph_op_reason(op)


def is_random_op(op: str) -> bool:
    """Return whether `op` has a different result on every run, so that it must not be moved out of a loop."""
    return op in GRAPH_OPS and GRAPH_OPS[op].function.__module__.endswith(".sampling")


def lower_node(context: NodeContext, op: str, inputs: Sequence[Any], attributes: Config) -> list[Any]:
    """Return the outputs of a node. An input or output is a Value, a DynamicTensor, a LookupTable or a Spectrum.

    Raises ShapeError for invalid operands, and NotImplementedError, with its name, for an unsupported feature.
    """
    if op not in COMPLEX_OPS:
        _check_dtypes(attributes)
    if op in OLD_PARSER_OPS:
        return lower_node(context, "ParseExampleV2", *upgrade_parser(op, inputs, attributes))
    inputs = [x.static_value if isinstance(x, DynamicTensor) and x.static_value is not None else x for x in inputs]
    if op == "Shape" and isinstance(inputs[0], DynamicTensor) and inputs[0].is_sequence_batch:
        # A loop over the sequences needs their length while it is lowered.
        return [g.constant(context.convert_to_static(inputs[0]).shape, attributes.get("out_type", "int32"))]
    if not any(isinstance(x, DynamicTensor) for x in inputs):
        try:
            return _apply_definition(context, op, attributes, inputs)
        except DataDependentError:
            if all(x.is_constant for x in inputs if isinstance(x, Value)):  # such as a size that is in a variable
                inputs = [
                    convert_array_to_value(*evaluate_constants([x])) if isinstance(x, Value) else x for x in inputs
                ]
                return _apply_definition(context, op, attributes, inputs)

    create_sample = GRAPH_OPS[op].create_sample
    if op in ("Range", "RaggedRange") and any(map(context.has_arbitrary_samples, inputs)):
        create_sample = _sample_range
    try:
        return context.defer_node(
            partial(_apply_definition, None, op, attributes),
            inputs,
            create_sample and (lambda index, operands: create_sample(index, operands, attributes)),
        )
    except SAMPLE_ERRORS as sample_error:
        try:  # such as a convolution, which only a kernel computes
            return _apply_definition(context, op, attributes, list(map(context.convert_to_static, inputs)))
        except DataDependentError:
            raise sample_error from None


def _sample_range(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    """Return the start, limit and delta of ranges of length `index`."""
    return [np.full_like(operand, fill) for operand, fill in zip(operands, (0, index, 1), strict=True)]


def _check_dtypes(attributes: Config) -> None:
    for key in ("T", "SrcT", "DstT", "Tout"):
        dtype = attributes.get(key)
        if isinstance(dtype, str) and dtype.startswith(("complex", "qint", "quint")):
            raise NotImplementedError(f"{key}={dtype}")


def _apply_definition(context: NodeContext | None, op: str, attributes: Config, inputs: list[Any]) -> list[Any]:
    """Call the op's function. At run time there is no `context`."""
    result = GRAPH_OPS[op].lower_node(context, inputs, attributes)
    outputs = result if isinstance(result, list) else [result]
    for index, y in enumerate(outputs):
        if isinstance(y, np.ndarray | np.generic):
            outputs[index] = convert_array_to_value(np.asarray(y))
            if context is not None:
                context.count_retained_bytes(y.nbytes)
    # T is the dtype of the result, unless another attribute states that.
    dtype = None if "dtype" in attributes or "type" in attributes else attributes.get("T")
    if isinstance(dtype, str) and outputs and isinstance(outputs[0], Value):
        if op in _OVERFLOWING_OPS and dtype in NARROW_INTEGER_DTYPES:
            outputs[0] = cast(outputs[0], dtype)
        elif outputs[0].dtype == "float32" and op not in _FLOAT32_OPS:  # kernels compute any dtype in float32
            outputs[0] = g.cast(outputs[0], get_storage_dtype(dtype))
    return outputs
