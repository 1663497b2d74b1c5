"""The pass that folds a dense layer into the embedding table before it."""

from layerserve.graph.ops.epilogue import Epilogue
from layerserve.graph.ops.linalg import matmul
from layerserve.graph.value import Graph, Value

_MAX_FOLDED_ITEMS = 16 * 2**20  # in all of a graph's new tables: 64 MB


def fold_embeddings(graph: Graph) -> Graph:
    """Replace gather(table, ids) @ weights + bias with a gather from table @ weights + bias, which is computed once."""
    if not any(x.op == "matmul" and x.inputs[0].op == "gather" for x in graph.non_constant_values):
        return graph
    remaining_item_count = _MAX_FOLDED_ITEMS

    def fold_matmul(original: Value, x: Value) -> Value:
        nonlocal remaining_item_count
        if x.op != "matmul" or original.inputs[0].op != "gather":
            return x
        lookup, weights = x.inputs[:2]
        table, ids = lookup.inputs
        if lookup.attrs["axis"] != 0 or table.rank != 2 or weights.rank != 2:
            return x
        epilogue = Epilogue.from_value(x)
        if epilogue.addend is not None or epilogue.has_bounds:
            return x
        folded_table = matmul(table, weights) if epilogue.bias is None else matmul(table, weights) + epilogue.bias
        if not folded_table.is_constant or folded_table.size > remaining_item_count:
            return x
        remaining_item_count -= folded_table.size
        result = Value("gather", (folded_table, ids), x.shape, "float32", axis=0)
        result.layer_name = lookup.layer_name  # the error for an invalid id names the embedding layer
        return result

    return graph.rewrite_values(fold_matmul)
