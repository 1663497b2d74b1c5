"""The pass that keeps ids in int32, which kernels support, where a graph only widens them to int64."""

from layerserve.graph.ops.elementwise import cast
from layerserve.graph.ops.traits import VIEW_OPS
from layerserve.graph.value import Graph, Value, name_scope


def narrow_ids(graph: Graph) -> Graph:
    """Make the users of a cast from int32 to int64 read its input instead, if they then give the same result."""
    if not any(map(_is_widened, graph.non_constant_values)):
        return graph
    return graph.rewrite_values(_narrow_inputs)


def _is_widened(x: Value) -> bool:
    return x.dtype == "int64" and x.op == "map" and x.attrs["function"] == "cast" and x.inputs[0].dtype == "int32"


def _is_int32_scalar(x: Value) -> bool:
    return x.op == "constant" and not x.rank and -(2**31) <= x.attrs["array"] < 2**31


def _narrow_inputs(original: Value, x: Value) -> Value:
    if not any(map(_is_widened, x.inputs)):
        return x
    inputs = [source.inputs[0] if _is_widened(source) else source for source in x.inputs]
    function = x.attrs.get("function")
    with name_scope(x.layer_name):
        if (x.op in VIEW_OPS or x.op == "concatenate") and all(map(_is_widened, x.inputs)):
            return cast(Value(x.op, inputs, x.shape, "int32", **x.attrs), "int64")
        if x.op in ("gather", "take_along_axis"):
            return x.replace_inputs([x.inputs[0], inputs[1]])
        if "is_one_hot" in x.attrs:
            return x.replace_inputs([inputs[0], *x.inputs[1:]])
        if function == "cast":
            return cast(inputs[0], x.dtype)
        if function in ("equal", "not_equal") and _is_int32_scalar(inputs[1]):
            return x.replace_inputs([inputs[0], cast(inputs[1], "int32")])
    return x
