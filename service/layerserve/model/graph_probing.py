"""The properties of a graph's signature that its file does not state, found by lowering it for several shapes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from layerserve import graph as g
from layerserve.errors import LayerserveError, LimitError, ModelError, UnsupportedError
from layerserve.graph import Shape, Value
from layerserve.graph.batch_axis import has_independent_rows
from layerserve.graph_spec import SignatureTensor
from layerserve.input_specs import AnyRankInputSpec, ScalarInputSpec, UnbatchedInputSpec
from layerserve.layers import LoweredModel
from layerserve.layers.containers import STORAGE_DTYPES, create_input_spec
from layerserve.layers.graph_import.lowering import GraphLowering
from layerserve.layers.graph_import.program import GraphProgram
from layerserve.layers.graph_import.selection import MAX_NODE_COUNT
from layerserve.layers.graph_import.sources import convert_dtype
from layerserve.layers.layer_context import MAX_RANK
from layerserve.layers.lowering import TRIAL_BATCH_SIZES, TRIAL_SIZES
from layerserve.model.definition import infer_specs
from layerserve.spec import BinaryInputSpec, TensorSpec, deduplicate_names
from layerserve.utils.formatting import quote_value

_LARGE_BATCH_SIZE = 10007
_TRIAL_RANKS = (2, 4, 3, 1, 5)
_MAX_FEATURE_COUNT_TRIALS = 8
# The ops whose result can depend on the size of the batch axis other than through its elements.
_SIZE_READING_OPS = ("Shape", "ShapeN", "Size", "Squeeze", "TensorListFromTensor", "TensorArrayScatterV3")


def read_tensor_spec(name: str, tensor: SignatureTensor, rank: int = 1) -> TensorSpec:
    """Return the spec of an input. `rank` is assumed if the signature does not state it."""
    try:
        dtype = convert_dtype(tensor.dtype or "float32")
    except LayerserveError:
        raise UnsupportedError(f"input {quote_value(name)}: the dtype {tensor.dtype} is not supported") from None
    if tensor.shape is None:
        return AnyRankInputSpec(name, (None,) * rank, dtype)
    if len(tensor.shape) > MAX_RANK or any(size is not None and not 0 < size < 2**31 for size in tensor.shape):
        raise ModelError(
            f"input {quote_value(name)}: expected up to {MAX_RANK} sizes, each unknown or positive, "
            f"got {list(tensor.shape[: MAX_RANK + 1])}"
        )
    if not tensor.shape:
        return ScalarInputSpec(name, (1,), dtype)
    if dtype == "string":
        return BinaryInputSpec(name, tensor.shape, dtype)
    return create_input_spec(name, tensor.shape, tensor.dtype if tensor.dtype in STORAGE_DTYPES else dtype)


def _list_feature_counts(program: GraphProgram) -> list[int]:
    """Return the input sizes of the first kernels, one of which an unknown last axis may need to have."""
    variables = program.graph.spec.variables
    arrays = (
        variables[step.node.name].array if step.node.name in variables else step.node.attributes.get("value")
        for step in program.block.steps
    )
    sizes = dict.fromkeys(array.shape[-2] for array in arrays if getattr(array, "ndim", 0) > 1)  # type: ignore[union-attr]
    return list(islice(filter(None, sizes), _MAX_FEATURE_COUNT_TRIALS))


def _list_state_row_counts(program: GraphProgram) -> list[int]:
    """Return the batch size that a stateful RNN would need. Keras 3 exports it with an unknown one."""
    if "AssignVariableOp" not in program.ops:
        return []
    variables = (program.graph.spec.variables.get(step.node.name) for step in program.block.steps)
    return [len(x.array) for x in variables if x and not x.trainable and x.array.ndim > 1 and x.array.size][:1]


def _fill_shape(spec: TensorSpec, batch_size: int, size: int, feature_count: int | None) -> Shape:
    trial_shape = [batch_size, *[size] * (len(spec.shape) - 1)]
    if feature_count and len(trial_shape) > 1:
        trial_shape[-1] = feature_count
    return tuple(declared or trial for declared, trial in zip(spec.shape, trial_shape, strict=True))


def _iter_trials(program: GraphProgram) -> Iterator[tuple[list[TensorSpec], Sequence[int], int | None]]:
    """Yield the input specs, the sizes to try on their unknown axes, and another size for an unknown last axis."""
    tensors = program.signature.inputs
    has_unknown_rank = any(tensor.shape is None for tensor in tensors.values())
    for rank in _TRIAL_RANKS if has_unknown_rank else _TRIAL_RANKS[:1]:
        specs = [read_tensor_spec(name, tensor, rank) for name, tensor in tensors.items()]
        if any(len(spec.shape) > 1 and spec.shape[-1] is None for spec in specs):
            yield specs, TRIAL_SIZES[:2], None
            yield from ((specs, TRIAL_SIZES[:2], feature_count) for feature_count in _list_feature_counts(program))
        yield specs, TRIAL_SIZES if any(None in spec.shape[1:] for spec in specs) else TRIAL_SIZES[:2], None


def lower_with_trial_sizes(program: GraphProgram) -> tuple[list[TensorSpec], GraphLowering, GraphLowering]:
    """Return the input specs, and two lowerings that differ on each unknown axis, as far as the graph allows.

    Raises ModelError if the graph accepts none of the trial sizes.
    """
    if not program.signature.inputs or not program.signature.outputs:
        raise UnsupportedError(f"signature {quote_value(program.name)}: expected at least one input and one output")
    errors: list[LayerserveError] = []
    start_count = program.lowered_node_count

    def try_sizes(specs: list[TensorSpec], batch_size: int, size: int, features: int | None) -> GraphLowering | None:
        if errors and program.lowered_node_count - start_count > MAX_NODE_COUNT:
            return None  # the trials together are bounded too
        shapes = [_fill_shape(spec, batch_size, size, features) for spec in specs]
        try:
            return program.lower_signature(LoweredModel(trial_size=size), shapes)
        except UnsupportedError:
            raise
        except (ModelError, LimitError) as error:
            errors.append(error)
            return None

    for specs, sizes, feature_count in _iter_trials(program):
        # An input of unknown batch size can also have to match one whose size is declared, or to be a single row.
        declared_sizes = [spec.shape[0] for spec in specs if spec.shape[0]][:1]
        for batch_size in dict.fromkeys([*_list_state_row_counts(program), TRIAL_BATCH_SIZES[0], *declared_sizes, 1]):
            for index, size in enumerate(sizes):
                if (first := try_sizes(specs, batch_size, size, feature_count)) is None:
                    continue
                if all(None not in spec.shape for spec in specs) and not first.lowered.dynamic_dimensions:
                    return specs, first, first
                other_batch_size = batch_size if find_state_variables(first) else batch_size + 1
                others = [(other_batch_size, other, feature_count) for other in (*sizes[index + 1 :], size)]
                others += [(batch_size, other, feature_count) for other in sizes[index + 1 : index + 2]]
                if feature_count:  # it may have been only a maximum, such as that of a position embedding
                    others.insert(0, (other_batch_size, sizes[-1], max(feature_count - 1, 1)))
                second = next(filter(None, (try_sizes(specs, *other) for other in others)), first)
                return specs, first, second
    raise errors[0]


def infer_output_specs(program: GraphProgram, first: GraphLowering, second: GraphLowering) -> list[TensorSpec]:
    """Return the outputs, with the sizes that both lowerings agree on. The file often declares fewer of them."""
    tensors = program.signature.outputs
    specs = infer_specs(list(tensors), first.lowered.outputs, second.lowered.outputs)
    is_dynamic = bool(first.lowered.dynamic_dimensions)
    if not is_dynamic and all(
        x.shape is not None and None not in x.shape[1:] for x in program.signature.inputs.values()
    ):
        return specs
    # Two trials cannot rule out that an inner axis follows an input's, as in x[:, :100]. The last one has the classes.
    for index, (spec, tensor) in enumerate(zip(specs, tensors.values(), strict=True)):
        if tensor.shape and len(tensor.shape) == len(spec.shape):
            shape = [declared and size for declared, size in zip(tensor.shape[:-1], spec.shape, strict=False)]
            is_last_unknown = first.resolved_scalars and tensor.shape[-1] is None  # it may differ in another branch
            specs[index] = replace(spec, shape=(*shape, None if is_last_unknown else spec.shape[-1]))
    return specs


def _try_lower_rows(program: GraphProgram, template: GraphLowering, row_counts: Sequence[int]) -> GraphLowering | None:
    """Lower for the shapes of `template` with other sizes on axis 0, or return None if the graph rejects them."""
    lowered = template.lowered
    shapes = [(row_count, *x.shape[1:]) for x, row_count in zip(lowered.inputs, row_counts, strict=True)]
    try:
        return program.lower_signature(LoweredModel(trial_size=lowered.trial_size), shapes)
    except (ModelError, LimitError):
        return None


def _has_independent_rows(lowering: GraphLowering) -> bool:
    return has_independent_rows(g.Graph(lowering.lowered.inputs, lowering.lowered.outputs))


def has_dependent_rows(program: GraphProgram, specs: Sequence[TensorSpec], first: GraphLowering) -> bool:
    """Return whether the batch size changes a number, a branch or a shape, which folding hides from the engine.

    It is also true for a graph with data-dependent shapes, which is slow to lower for a large batch.
    """
    if first.lowered.dynamic_dimensions or first.context.has_deferred_nodes:
        return True
    if program.ops.isdisjoint(_SIZE_READING_OPS) or any(spec.shape[0] for spec in specs):
        return False
    single, large = (_try_lower_rows(program, first, [size] * len(specs)) for size in (1, _LARGE_BATCH_SIZE))
    if single is None or large is None or not first.branch_choices == single.branch_choices == large.branch_choices:
        return True
    for y, single_y in zip(first.lowered.outputs, single.lowered.outputs, strict=True):
        if y.rank and single_y.shape != (1, *y.shape[1:]):
            return True
    values = _list_values(first)
    large_values = _list_values(large)
    return len(values) != len(large_values) or not all(map(_differs_only_in_rows, values, large_values))


def _list_values(lowering: GraphLowering) -> list[Value]:
    values = g.topological_sort(lowering.lowered.outputs)
    for x in values:  # the list grows, to include nested loops
        if x.op == "scan":
            values += x.attrs["body"].values
    return values


def _differs_only_in_rows(x: Value, other: Value) -> bool:
    """Return whether `other` is the same op as `x`, with at most one axis of another size."""
    if (x.op, x.rank, len(x.inputs)) != (other.op, other.rank, len(other.inputs)):
        return False
    if x.op == "constant":
        return x is other or _get_contents(x) == _get_contents(other)
    if x.op == "slice" and any(
        a.start != b.start for a, b in zip(x.attrs["ranges"], other.attrs["ranges"], strict=True)
    ):
        return False
    if any(x.attrs.get(key) != other.attrs.get(key) for key in ("function", "low", "high", "widths", "fill")):
        return False
    changed_axis_count = sum(size != other_size for size, other_size in zip(x.shape, other.shape, strict=True))
    has_changed_input = any(a.shape != b.shape for a, b in zip(x.inputs, other.inputs, strict=True))
    return changed_axis_count == 1 or not (changed_axis_count or (has_changed_input and x.op != "scan"))


def _get_contents(constant: Value) -> Hashable:
    array = constant.attrs["array"]
    return array.shape, tuple(array.flat) if constant.dtype == "string" else array.tobytes()


def mark_unbatched_inputs(program: GraphProgram, specs: list[TensorSpec], first: GraphLowering) -> list[TensorSpec]:
    """Return `specs`, without a common batch axis if the inputs can differ on axis 0, as queries and candidates can."""
    if sum(spec.shape[0] is None for spec in specs) < 2 or _has_independent_rows(first):
        return specs
    row_counts = [spec.shape[0] or 2 + index for index, spec in enumerate(specs)]
    # Only some inputs may be free, so each is also tried alone.
    trials = [row_counts] + [
        [spec.shape[0] or 2 + (index == free_index) for index, spec in enumerate(specs)]
        for free_index in range(len(specs) if 2 < len(specs) <= _MAX_FEATURE_COUNT_TRIALS else 0)
        if specs[free_index].shape[0] is None
    ]
    if not any(_try_lower_rows(program, first, trial) for trial in trials):
        return specs
    return [
        UnbatchedInputSpec(x.name, x.shape, x.dtype)
        if x.shape[0] is None and not isinstance(x, AnyRankInputSpec)
        else x
        for x in specs
    ]


def find_state_variables(lowering: GraphLowering) -> dict[str, str]:
    """Return the nodes of the variables, by their names, that carry a stateful RNN from one call to the next."""
    resources = lowering.resources
    batch_sizes = {x.shape[0] for x in lowering.lowered.inputs}
    assigned = {
        node: x
        for node, x in resources.variables.items()
        if lowering.variables[node] is not x and node in resources.graph.variables
    }
    read_values = set(g.topological_sort(lowering.lowered.outputs)) if assigned else set()
    nodes = [
        node
        for node, x in assigned.items()
        if x in read_values and x.dtype == "float32" and x.rank > 1 and batch_sizes == {x.shape[0]}
        if lowering.variables[node].shape == x.shape
    ]
    return dict(zip(deduplicate_names(resources.graph.variables[node].name for node in nodes), nodes, strict=True))
