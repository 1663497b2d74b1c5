"""Replacement of each Lambda layer with a nested model of its op nodes, so that an export contains no Python code."""

from dataclasses import replace
from string import ascii_lowercase
from typing import Any, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.errors import LimitError, ShapeError
from layerserve.formats.keras.export.framework_ops import narrow_constant
from layerserve.formats.keras.export.rewriting import LayerRejection, UnsupportedExportError, raise_export_error
from layerserve.formats.keras.names import get_default_layer_name, reserve_name
from layerserve.graph import Value
from layerserve.layers.framework_ops.static import evaluate_static
from layerserve.layers.lambdas.nodes import LambdaCall, Node
from layerserve.layers.lowering import infer_shapes
from layerserve.spec import CallSpec, Config, LayerSpec, TensorRef
from layerserve.utils.nest import flatten_structure, map_structure

# The shape of each value of a call, with None for a size that differs in another call.
_Shapes: TypeAlias = dict[Value, list[int | None]]

_SHAPE_OPS = ("tf.shape", "tf.size", "tf.rank")
_VARIABLE_SIZE_REASON = "its function computes with a size that varies, and the target requires constant sizes"


def expand_lambdas(network: LayerSpec, target: str) -> LayerSpec:
    """Raises an UnsupportedError that names `target` and the Lambda layers that no model of op nodes can replace."""
    if not any(layer.class_name == "Lambda" for layer in network.iter_layers()):
        return network
    traces = infer_shapes(network)
    rejections: list[LayerRejection] = []

    def expand_layer(layer: LayerSpec) -> Config:
        calls = [call for trace in traces for call in trace.lambda_calls.get(layer, [])]
        try:
            return _build_model_fields(layer, calls, is_tfjs=target == "tfjs") if calls else {}
        except UnsupportedExportError as error:
            rejections.append((layer, str(error)))
            return {}

    expanded = network.map_layers(expand_layer)
    if rejections:
        raise_export_error(target, rejections)
    return expanded


def _build_model_fields(layer: LayerSpec, calls: list[LambdaCall], *, is_tfjs: bool) -> Config:
    """Return the fields of the Functional that replaces `layer`. Its `calls`, of any shapes, must give one model."""
    if any(call.has_output_mask for call in calls):
        raise UnsupportedExportError("it propagates a mask, which op nodes do not")
    values = [[*flatten_structure(call.inputs), *(y for node in call.nodes for y in node.outputs)] for call in calls]
    if len({tuple((x.rank, x.dtype) for x in call_values) for call_values in values}) > 1:
        raise UnsupportedExportError("its calls differ in their ops, ranks or dtypes")
    shapes = [
        [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in counterparts), strict=True)]
        for counterparts in zip(*values, strict=True)
    ]
    fields, *other_fields = [
        _ModelBuilder(layer.name, dict(zip(call_values, shapes, strict=True)), is_tfjs).build_fields(call)
        for call, call_values in zip(calls, values, strict=True)
    ]
    if any(_list_contents(other) != _list_contents(fields) for other in other_fields):
        raise UnsupportedExportError(_VARIABLE_SIZE_REASON)
    sources = [CallSpec(call.args[:1]).sources for call in layer.calls]
    return fields | {"calls": [CallSpec((refs if len(refs) > 1 else refs[0],)) for refs in sources]}


def _list_contents(fields: Config) -> Any:
    contents = [[layer.config, *([call.args, call.kwargs] for call in layer.calls)] for layer in fields["layers"]]
    return map_structure([contents, fields["outputs"]], np.ndarray, np.ndarray.tolist)


class _ModelBuilder:
    """Converts the nodes of one call to layers. Values that are computed from constants and shapes become constants."""

    def __init__(self, name: str, shapes: _Shapes, is_tfjs: bool) -> None:
        self._name = name
        self._shapes = shapes
        self._is_tfjs = is_tfjs
        self._layers: dict[str, LayerSpec] = {}
        self._used_names = {name}
        self._refs: dict[Value, TensorRef] = {}
        self._static_values: set[Value] = set()

    def build_fields(self, call: LambdaCall) -> Config:
        inputs = {}
        for x in flatten_structure(call.inputs):
            ref = self._add_layer("InputLayer", {"batch_shape": [None, *self._shapes[x][1:]], "dtype": x.dtype})
            self._refs[x] = inputs[ref.layer] = ref
        for node in call.nodes:
            self._add_node(node)
        outputs: dict[str, TensorRef] = {}
        for ref in map(self._convert_value, flatten_structure(call.outputs)):
            if not isinstance(ref, TensorRef):
                raise UnsupportedExportError("an output of its function does not depend on the input values")
            # Each output needs a layer of its own. In Keras that must be an op, which drops the mask as a Lambda does.
            is_op = self._layers[ref.layer].class_name.startswith(("tf.", "keras.ops."))
            if ref.layer in inputs | outputs or not (is_op or self._is_tfjs):
                ref = self._add_layer("Identity" if self._is_tfjs else "keras.ops.Copy", {}, CallSpec((ref,)))
            outputs[ref.layer] = ref
        return {
            "class_name": "Functional",
            "config": {},
            "layers": list(self._layers.values()),
            "inputs": inputs,
            "outputs": outputs,
            "input_structure": "list" if len(inputs) > 1 else "single",
            "output_structure": "list" if len(outputs) > 1 else "single",
        }

    def _add_layer(self, class_name: str, config: Config, *calls: CallSpec) -> TensorRef:
        name = reserve_name(f"{self._name}_{get_default_layer_name(class_name.rpartition('.')[2])}", self._used_names)
        self._layers[name] = LayerSpec(class_name, name, config, list(calls))
        return TensorRef(name)

    def _is_static(self, x: Value) -> bool:
        return x not in self._refs and (x in self._static_values or x.is_constant)

    def _convert_value(self, x: Value) -> Any:
        if x in self._refs:
            return self._refs[x]
        if not self._is_static(x):
            raise UnsupportedExportError("its function uses a mask, a plugin or uniform random numbers")
        try:
            return np.array(evaluate_static(x), x.dtype) if x.rank else evaluate_static(x)
        except (LimitError, ShapeError) as error:
            raise UnsupportedExportError(f"a constant of its function cannot be computed: {error}") from None

    def _add_node(self, node: Node) -> None:
        operands = [x for x in flatten_structure([node.config, node.args, node.kwargs]) if isinstance(x, Value)]
        if node.class_name in _SHAPE_OPS or all(map(self._is_static, operands)):
            if node.kwargs.get("training"):
                raise UnsupportedExportError("its random numbers do not have the shape of an input")
            self._static_values.update(node.outputs)
            return
        shape = self._shapes[node.outputs[0]]
        if node.class_name in ("tf.reshape", "keras.ops.Reshape"):
            if shape.count(None) > 1:
                raise UnsupportedExportError(_VARIABLE_SIZE_REASON)
            config = {"newshape": [-1 if size is None else size for size in shape]}
            node = Node("keras.ops.Reshape", config, node.args[:1], {}, node.outputs)
        config, args, kwargs = map_structure([node.config, node.args, node.kwargs], Value, self._convert_value)
        if CallSpec((config,)).sources:
            raise UnsupportedExportError("the target requires constant sizes and bounds, got tensors")
        if node.class_name == "keras.ops.Einsum":  # Keras infers a shape only from lowercase labels
            labels = dict.fromkeys(filter(str.isalpha, config["subscripts"]))
            config["subscripts"] = config["subscripts"].translate(
                dict(zip(map(ord, labels), ascii_lowercase, strict=False))
            )
        if node.class_name.startswith("keras.ops.") and node.class_name != "keras.ops.GetItem":
            args = _narrow_arrays(args)
        ref = self._add_tfjs_layers(node, args, config | kwargs) if self._is_tfjs else None
        ref = ref or self._add_layer(node.class_name, config, CallSpec(args, kwargs))
        self._refs |= {y: replace(ref, index=index) for index, y in enumerate(node.outputs)}

    def _add_tfjs_layers(self, node: Node, args: tuple[Any, ...], options: Config) -> TensorRef | None:
        """Add the tfjs layers for an op that needs the output shape or several layers. Return None for other ops."""
        x = flatten_structure(node.args)[0]
        (y, *_) = node.outputs
        if not isinstance(x, Value) or x.dtype != y.dtype or min(x.rank, y.rank) < 2 or x.shape[0] != y.shape[0]:
            return None
        call = CallSpec(args[:1])
        name = node.class_name.rpartition(".")[2].lower().replace("_", "").removeprefix("reduce")
        sizes = self._shapes[y][1:]
        match name:
            case "reshape" | "expanddims" | "squeeze" | "cast" if sizes.count(None) < 2:
                return self._add_layer("Reshape", {"target_shape": sizes}, call)
            case "transpose" if y.op == "transpose" and y.inputs[0] is x and y.attrs["order"][0] == 0:
                return self._add_layer("Permute", {"dims": list(y.attrs["order"][1:])}, call)
            case "concatenate" | "concat" if len(call.sources) == len(args[0]) > 1:
                return self._add_layer("Concatenate", {"axis": options.get("axis", 0)}, call)
            case "softmax":
                return self._add_layer("Softmax", {"axis": options.get("axis", -1)}, call)
            case "abs" | "absolute":
                return self._add_layer("LeakyReLU", {"negative_slope": -1.0}, call)
            case "square":
                return self._add_layer("keras.ops.Multiply", {}, CallSpec(args[:1] * 2))
            case "negative":
                return self._add_layer("keras.ops.Multiply", {}, CallSpec((args[0], -1.0)))
            case "subtract" if len(CallSpec(args).sources) == 2:
                negated = self._add_layer("keras.ops.Multiply", {}, CallSpec((args[1], -1.0)))
                return self._add_layer("keras.ops.Add", {}, CallSpec((args[0], negated)))
            case "mean" | "max" if x.rank in (3, 4) and options.get("initial") is None:
                if sorted(g.normalize_axes(evaluate_static(options.get("axis")), x.rank)) == [1, 2][: x.rank - 2]:
                    class_name = f"Global{'Max' if name == 'max' else 'Average'}Pooling{x.rank - 2}D"
                    return self._add_layer(class_name, {"keepdims": y.rank > 2}, call)
        return None


def _narrow_arrays(argument: Any) -> Any:
    """Convert the arrays and the lists of numbers in `argument` to 32 bits."""
    if isinstance(argument, list | tuple) and CallSpec((argument,)).sources:
        return type(argument)(map(_narrow_arrays, argument))
    return narrow_constant(argument, np.float32)
