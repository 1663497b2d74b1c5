"""The pass that computes large masks in each run, instead of storing one with the plan of every sequence length."""

from layerserve.graph import Graph, Value, interpreter
from layerserve.graph.ops.traits import VIEW_OPS, is_elementwise

MIN_DEFERRED_ITEMS = 2**18  # a smaller constant stays in the L2 cache, so reading it is faster than computing it
_MIN_GROWTH_FACTOR = 16
# These are cheap, and kernels give the same bits for them as NumPy, which evaluates the constants of smaller shapes.
_EXACT_FUNCTIONS = frozenset(
    (
        *("abs", "add", "cast", "multiply", "subtract", "where"),
        *("equal", "less", "less_equal", "logical_and", "logical_not", "logical_or", "not_equal"),
    )
)


def _count_stored_items(x: Value) -> int:
    item_count = x.size
    while x.op in VIEW_OPS:
        x = x.inputs[0]
        item_count = min(item_count, x.size)
    return item_count


def defer_large_constants(graph: Graph) -> Graph:
    """Make each constant operand of an elementwise op non-constant, if it is large only through broadcasting."""
    replacements: dict[Value, Value] = {}
    for x in graph.values:
        is_exact = x.op == "map" and x.attrs["function"] in _EXACT_FUNCTIONS
        if x.is_constant and (is_exact or x.op in VIEW_OPS) and x.size >= MIN_DEFERRED_ITEMS:
            is_expanding = is_exact and x.size > _MIN_GROWTH_FACTOR * sum(map(_count_stored_items, x.inputs))
            if (is_expanding or not replacements.keys().isdisjoint(x.inputs)) and not interpreter.is_host_only(x):
                replacements[x] = x.replace_inputs([replacements.get(source, source) for source in x.inputs])
                replacements[x].is_constant = False

    def replace_operands(original: Value, x: Value) -> Value:
        if not is_elementwise(x) or replacements.keys().isdisjoint(x.inputs):
            return x
        return x.replace_inputs([replacements.get(source, source) for source in x.inputs])

    return graph.rewrite_values(replace_operands) if replacements else graph
