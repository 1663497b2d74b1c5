"""The Lambda layer: the choice between a translated function and one that is defined by name, and the masks."""

from typing import Any

from layerserve import graph as g
from layerserve.errors import UnsupportedError
from layerserve.graph import Value
from layerserve.layers.lambdas.functions import call_function, is_function_defined
from layerserve.layers.lambdas.nodes import NodeBuilder
from layerserve.layers.lambdas.program import (
    UndefinedGlobalError,
    evaluate_program,
    resolve_function,
    resolve_saved_value,
)
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.spec import Config
from layerserve.utils.nest import flatten_structure, map_structure

_CAST_OPS = ("tf.cast", "tf.convert_to_tensor")
_PLUGIN_ADVICE = "and serve with --plugin MODULE"


@layer("Lambda")
def lambda_layer(layer: Layer, inputs: Any) -> Any:
    function = layer.get("function")
    masks = map_structure(inputs, Value, layer.mask_of)
    kwargs = layer.get("arguments", {})
    context = {"mask": masks, "training": layer.training}
    context = {key: value for key, value in context.items() if key in function.get("parameters", ())}
    builder = NodeBuilder(layer, function, inputs)
    outputs = _convert_result(layer, _apply_function(builder, [inputs], kwargs, context))

    # Keras stores a mask in the tensor, so an input that is returned keeps it. The multi-backend Keras 2 does not.
    # Any op but a cast returns a new tensor there, even if it returns its operand here.
    new_tensors = {y for node in builder.record.nodes if node.class_name not in _CAST_OPS for y in node.outputs}
    flat_outputs = flatten_structure(outputs)
    output_masks = [
        None if function["is_multi_backend"] or y in new_tensors else layer.mask_of(y) for y in flat_outputs
    ]
    if layer.has_value("mask") and any(mask is None for mask in output_masks):
        computed_masks = _apply_function(NodeBuilder(layer, layer.get("mask"), inputs), [inputs, masks], {}, {})
        for index, mask in enumerate(flatten_structure(computed_masks)[: len(output_masks)]):
            if mask is not None and (output_masks[index] is None or function["keras_version"] == 2):
                output_masks[index] = g.cast(_convert_result(layer, mask), "bool")
    for y, mask in zip(flat_outputs, output_masks, strict=True):
        layer.masked(y, mask)

    builder.record.outputs = outputs
    builder.record.has_output_mask = any(mask is not None for mask in output_masks)
    layer.lowered.lambda_calls.setdefault(layer.spec, []).append(builder.record)
    return outputs


def _apply_function(builder: NodeBuilder, args: list[Any], kwargs: Config, context: Config) -> Any:
    """Call the function of `builder`: its translated code if that is complete, and else the definition of its name.

    Only the code receives the keyword arguments in `context`. A plugin finds them in its `layer`.
    """
    function = builder.origin
    name = function["name"].rpartition(">")[2] or function["name"]  # a registered function is "package>name"
    reason = function.get("error", "the file contains only its name")
    advice = "Rebuild the layer from built-in layers or keras.ops, or as a custom layer"
    if name.isidentifier():
        advice = f"Define it with @layerserve.lambda_function({name!r}), {_PLUGIN_ADVICE}"
    try:
        kwargs = {key: resolve_saved_value(value) for key, value in kwargs.items()}
        if "steps" in function:
            return evaluate_program(builder, args, kwargs | context)
    except UndefinedGlobalError as error:
        reason = f"it uses the global name {str(error)!r}, whose value is not in the file"
        advice = f"Define that with layerserve.register_lambda_constants or lambda_function, {_PLUGIN_ADVICE}"
    except NotImplementedError as error:
        reason = f"{error} is not supported"
    try:
        for symbol in (resolve_function(function["module"], name), resolve_function("", name)):
            if is_function_defined(symbol.name):
                return call_function(builder, symbol, args, kwargs)
    except NotImplementedError as error:
        reason = f"{error} is not supported"
    raise UnsupportedError(f"{builder.layer.error_context}: cannot translate the function {name!r}: {reason}. {advice}")


def _convert_result(layer: Layer, result: Any) -> Any:
    """Return `result` as a Value, or as a list or a dict of them. A dict is sorted by key, as Keras flattens it."""
    if isinstance(result, dict):
        return {key: _convert_result(layer, result[key]) for key in sorted(result)}
    if isinstance(result, list | tuple):
        return [_convert_result(layer, item) for item in result]
    if not isinstance(result, Value):
        layer.raise_error(f"expected the function to return tensors, got {type(result).__name__}")
    return result
