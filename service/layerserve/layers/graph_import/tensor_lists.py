"""Tensor lists, and the tensor arrays of TensorFlow 1. The length of a list is known while the model is lowered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Shape, Value
from layerserve.layers.framework_ops.static import evaluate_static
from layerserve.layers.graph_import.lowering import GraphLowering, Tensor, node_handler, try_evaluate_scalar
from layerserve.layers.graph_import.selection import MAX_NODE_COUNT, Step, check_node_count
from layerserve.layers.graph_import.sources import convert_dtype
from layerserve.spec import DType


@dataclass(frozen=True, eq=False)
class TensorList:
    """`length` elements: those in `items`, else the slices of `stacked` on axis 0, else zeros."""

    length: int
    dtype: DType
    element_shape: Shape | None = None  # None until it is known
    stacked: Value | None = None
    items: Mapping[int, Value] = field(default_factory=dict)
    is_resizable: bool = False

    @staticmethod
    def from_tensor(x: Value) -> "TensorList":
        return TensorList(x.shape[0], x.dtype, x.shape[1:], x)

    def get_item(self, index: Value) -> Value:
        if (position := try_evaluate_scalar(index)) is None:
            return g.gather(self.stack_items(), g.reshape(index, ()))
        self._check_index(position)
        return self._get_element(position)

    def set_item(self, index: Value, item: Value, *, resizes: bool) -> "TensorList":
        if (position := try_evaluate_scalar(index)) is None:
            raise NotImplementedError("a write at an index that depends on the data")
        result = replace(self, length=max(self.length, position + 1)) if resizes or self.is_resizable else self
        result._check_index(position)
        return replace(result, element_shape=item.shape, items={**self.items, position: item})

    def append_item(self, item: Value) -> "TensorList":
        return self.set_item(g.constant(self.length), item, resizes=True)

    def list_items(self) -> list[Value]:
        check_node_count(self.length)
        return list(map(self._get_element, range(self.length)))

    def stack_items(self) -> Value:
        if self.items:
            return g.stack(self.list_items())
        if self.stacked is None:
            return g.broadcast(self._get_element(0), (self.length, *(self.element_shape or ())))
        stacked = self.stacked[: self.length]
        if missing_count := self.length - stacked.shape[0]:
            return g.concatenate([stacked, g.full((missing_count, *stacked.shape[1:]), 0, self.dtype)], 0)
        return stacked

    def _get_element(self, index: int) -> Value:
        if index in self.items:
            return self.items[index]
        if self.stacked is not None and index < self.stacked.shape[0]:
            return self.stacked[index]
        if self.element_shape is None:
            raise ShapeError(f"element {index} of the list was never set, and its shape is unknown")
        return g.broadcast(g.constant("" if self.dtype == "string" else 0, self.dtype), self.element_shape)

    def _check_index(self, index: int) -> None:
        if not 0 <= index < self.length:
            raise ShapeError(f"expected an index from 0 to {self.length - 1}, got {index}")


@dataclass(frozen=True, eq=False)
class ListWrite:
    """A list that a loop's body writes to, while the body is lowered for all iterations at once.

    It has no other method of TensorList, so a body that also reads the list fails, and its loop is unrolled.
    """

    variable_index: int
    item: Value | None = None
    index: Value | None = None  # None to append
    resizes: bool = False

    def set_item(self, index: Value | None, item: Value, *, resizes: bool) -> "ListWrite":
        if self.item is not None:
            raise ShapeError("expected one write per iteration")
        return ListWrite(self.variable_index, item, index, resizes)

    def append_item(self, item: Value) -> "ListWrite":
        return self.set_item(None, item, resizes=True)


def _read_shape(shape: Value | Sequence[int | None] | None) -> Shape | None:
    sizes = evaluate_static(shape)
    is_known = isinstance(sizes, list | tuple) and all(size is not None and size >= 0 for size in sizes)
    return tuple(sizes) if is_known else None


def _read_length(lowering: GraphLowering, length: Tensor) -> int:
    if (count := lowering.resolve_scalar(length, lowering.lowered.trial_size)) < 0:
        raise ShapeError(f"expected a length of at least 0, got {count}")
    return count


def _gather_items(tensors: TensorList, indices: Value) -> Value:
    is_range = indices.is_constant and indices.size == tensors.length <= MAX_NODE_COUNT // 2
    if is_range and evaluate_static(indices) == list(range(tensors.length)):
        return tensors.stack_items()
    return g.gather(tensors.stack_items(), indices)


def _scatter_items(lowering: GraphLowering, tensors: TensorList, indices: Value, x: Value) -> TensorList:
    positions = evaluate_static(indices)
    if positions == list(range(x.shape[0])) and len(positions) >= tensors.length:
        return replace(TensorList.from_tensor(x), is_resizable=tensors.is_resizable)
    lowering.node_count += len(positions)
    if min(positions, default=0) < 0:
        raise ShapeError(f"expected indices of at least 0, got {min(positions)}")
    items = {**tensors.items, **{position: x[index] for index, position in enumerate(positions)}}
    return replace(tensors, length=max([tensors.length - 1, *positions]) + 1, element_shape=x.shape[1:], items=items)


@node_handler(
    *("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", "TensorListGetItem", "TensorListSetItem"),
    *("TensorListPushBack", "TensorListPopBack", "TensorListStack", "TensorListLength", "TensorListResize"),
    *("TensorListGather", "TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList"),
    *("TensorListConcat", "TensorListConcatV2", "TensorListElementShape"),
)
def lower_list_op(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> list[Tensor]:
    attributes = step.node.attributes
    first, *others = map(lowering.context.convert_to_static, inputs)
    match step.node.op.removeprefix("TensorList"):
        case "EmptyTensorList" | "Reserve" as name:
            length = _read_length(lowering, others[0]) if name == "Reserve" else 0
            return [TensorList(length, convert_dtype(attributes["element_dtype"]), _read_shape(first))]
        case "FromTensor":
            return [TensorList.from_tensor(first)]
        case "GetItem":
            return [_add_element_shape(first, others[1]).get_item(others[0])]
        case "SetItem":
            return [first.set_item(*others, resizes=attributes.get("resize_if_index_out_of_bounds", False))]
        case "PushBack":
            return [first.append_item(*others)]
        case "PopBack":
            return [_resize_list(first, first.length - 1), first.get_item(g.constant(first.length - 1))]
        case "Stack":
            return [_add_element_shape(first, others[0]).stack_items()]
        case "Length":
            return [g.constant(first.length, "int32")]
        case "Resize":
            return [_resize_list(first, _read_length(lowering, others[0]))]
        case "Gather":
            return [_gather_items(_add_element_shape(first, others[1]), others[0])]
        case "Scatter" | "ScatterV2":
            length = max(evaluate_static(others[2]), 0) if others[2:] else 0
            return [_scatter_items(lowering, TensorList(length, first.dtype), others[0], first)]
        case "ScatterIntoExistingList":
            return [_scatter_items(lowering, first, others[1], others[0])]
        case "ElementShape":
            shape = -1 if first.element_shape is None else first.element_shape
            return [g.constant(shape, convert_dtype(attributes["shape_type"]))]
    return _concatenate_items(first)


def _add_element_shape(tensors: TensorList, shape: Value) -> TensorList:
    return replace(tensors, element_shape=_read_shape(shape)) if tensors.element_shape is None else tensors


def _resize_list(tensors: TensorList, length: int) -> TensorList:
    stacked = None if tensors.stacked is None else tensors.stacked[:length]
    items = {index: item for index, item in tensors.items.items() if index < length}
    return replace(tensors, length=length, stacked=stacked, items=items)


def _concatenate_items(tensors: TensorList) -> list[Value]:
    items = tensors.list_items()
    return [g.concatenate(items, 0), g.constant([item.shape[0] for item in items], "int64")]


@node_handler(
    *("TensorArrayV3", "TensorArrayReadV3", "TensorArrayWriteV3", "TensorArrayGatherV3", "TensorArrayScatterV3"),
    *("TensorArraySizeV3", "TensorArrayConcatV3", "TensorArrayCloseV3"),
)
def lower_array_op(lowering: GraphLowering, step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
    """Lower an op on a tensor array. The list takes the place of the `flow` tensor, which orders the ops."""
    attributes = step.node.attributes
    first, *others = map(lowering.context.convert_to_static, inputs)
    match step.node.op.removeprefix("TensorArray").removesuffix("V3"), others:
        case "", []:
            dtype = convert_dtype(attributes["dtype"])
            element_shape = _read_shape(attributes.get("element_shape"))
            length = _read_length(lowering, first)
            return [None, TensorList(length, dtype, element_shape, is_resizable=attributes.get("dynamic_size", False))]
        case "Read", [index, tensors]:
            return [tensors.get_item(index)]
        case "Write", [index, item, tensors]:
            return [tensors.set_item(index, item, resizes=False)]
        case "Gather", [indices, tensors]:
            return [_gather_items(tensors, indices)]
        case "Scatter", [indices, x, tensors]:
            return [_scatter_items(lowering, tensors, indices, x)]
        case "Size", [tensors]:
            return [g.constant(tensors.length, "int32")]
        case "Concat", [tensors]:
            return _concatenate_items(tensors)
    return []
