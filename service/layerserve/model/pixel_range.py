"""Detection of a graph that normalizes pixels itself, and so takes them from 0 to 255."""

from layerserve.graph import Graph, Value
from layerserve.graph.ops.traits import VIEW_OPS
from layerserve.layers.framework_ops.static import DataDependentError, evaluate_constants
from layerserve.spec import FLOAT_DTYPES

_RANGE_PRESERVING_OPS = VIEW_OPS | {"cast", "concatenate", "gather", "pad", "resample"}
# The constants of Rescaling, of Normalization, and of the applications' preprocess_input.
_CONSTANT_RANGES = {"multiply": (1 / 256.5, 1 / 50), "divide": (50, 256.5), "subtract": (10, 255), "add": (-124, -103)}
_MAX_CHANNEL_COUNT = 4


def rescales_pixels(graph: Graph) -> bool:
    """Return whether `graph` has float images as inputs, and normalizes them before any other arithmetic."""
    pending = [x for x in graph.inputs if x.rank > 2 and x.dtype in FLOAT_DTYPES]
    visited = set(pending)
    is_rescaled = False
    while pending:
        x = pending.pop()
        for user in graph.users[x]:
            if user is not None and user.attrs.get("function", user.op) in _RANGE_PRESERVING_OPS:
                pending += {user} - visited
                visited.add(user)
            elif user is not None and _is_rescaling(user, x):
                is_rescaled = True
            else:
                return False
    return is_rescaled


def _is_rescaling(y: Value, x: Value) -> bool:
    function = y.attrs.get("function", "")
    if function not in _CONSTANT_RANGES or (function in ("divide", "subtract") and y.inputs[0] is not x):
        return False
    operand = y.inputs[y.inputs[0] is x]
    if operand.size > _MAX_CHANNEL_COUNT:
        return False
    try:
        (array,) = evaluate_constants([operand])
    except DataDependentError:
        return False
    low, high = _CONSTANT_RANGES[function]
    return bool(((array >= low) & (array <= high)).all())
