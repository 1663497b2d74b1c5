"""Selection of a model's pixel scaling, resize mode and interpolation, and the scaling itself.

There is no default scaling, because a wrong one gives confident but wrong predictions and no error.
"""

import numpy as np

from layerserve.data.options import INTERPOLATION_MODES, RESIZE_MODES, SCALING_MODES, ModelInfo, ReadOptions
from layerserve.errors import InputError
from layerserve.spec import FLOAT_DTYPES, Array, LayerSpec, TensorRef, TensorSpec
from layerserve.utils.formatting import format_list, quote_value
from layerserve.utils.nest import flatten_structure

# The constants of Keras's imagenet_utils.preprocess_input.
TORCH_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
TORCH_STD = np.array([0.229, 0.224, 0.225], np.float32)
CAFFE_MEAN = np.array([103.939, 116.779, 123.68], np.float32)

# Layers and op nodes that preserve the range of the pixels, by the last component of their class name in lower case.
RANGE_PRESERVING_LAYERS = {
    *("inputlayer", "resizing", "centercrop", "cropping2d", "zeropadding2d", "reshape", "flatten", "permute"),
    *("identity", "cast", "getitem", "stack", "resize", "expanddims", "expand_dims"),
}


def resolve_scaling_mode(model: ModelInfo, spec: TensorSpec, options: ReadOptions) -> str:
    """Return the scaling from `options`, else the model's metadata, else its first layers, or raise InputError."""
    if scaling := options.scaling or _get_metadata_choice(model, "pixel_scaling", SCALING_MODES):
        return scaling
    if _is_teachable_machine_model(model):
        return "-1..1"
    if spec.dtype not in FLOAT_DTYPES or _detect_rescaling(model.spec.network, spec.name):
        return "0..255"
    raise InputError(
        f'the model does not specify the pixel scaling of input "{spec.name}"; set scaling to '
        '"0..255" (as stored), "0..1" (divided by 255), "-1..1" (MobileNet, Inception, Teachable Machine), '
        '"torch" (DenseNet) or "caffe" (ResNet50, VGG)'
    )


def resolve_resize_mode(model: ModelInfo, options: ReadOptions) -> str:
    """Return the resize mode from `options`, else the model's metadata, else the default."""
    default = "crop" if _is_teachable_machine_model(model) else "stretch"
    return options.resize or _get_metadata_choice(model, "image_resize", RESIZE_MODES) or default


def resolve_interpolation(model: ModelInfo, options: ReadOptions) -> str:
    """Return the interpolation from `options`, else the model's metadata, else Keras's default."""
    return options.interpolation or _get_metadata_choice(model, "interpolation", INTERPOLATION_MODES) or "bilinear"


def is_byte_range_expected(model: ModelInfo, spec: TensorSpec, scaling: str) -> bool:
    """Return whether `scaling`, the input's dtype or the first layers take 255 as white, whatever the file's depth."""
    return (
        scaling != "0..255" or spec.declared_dtype == "uint8" or bool(_detect_rescaling(model.spec.network, spec.name))
    )


def scale_pixels(pixels: Array, scaling: str, spec: TensorSpec) -> Array:
    """Apply `scaling` to channels-last float32 `pixels` from 0 to 255, in place where possible."""
    if scaling != "0..255" and spec.dtype not in FLOAT_DTYPES:
        raise InputError(f'scaling "{scaling}" requires a float32 input, but input "{spec.name}" is {spec.dtype}')
    if scaling in ("torch", "caffe") and pixels.shape[-1] != 3:
        raise InputError(f'scaling "{scaling}" requires 3 channels, but input "{spec.name}" has {pixels.shape[-1]}')
    if scaling == "caffe":
        return pixels[..., ::-1] - CAFFE_MEAN
    if scaling == "-1..1":
        pixels /= 127.5
        pixels -= 1
    elif scaling != "0..255":
        pixels /= 255
    return (pixels - TORCH_MEAN) / TORCH_STD if scaling == "torch" else pixels


def _get_metadata_choice(model: ModelInfo, key: str, choices: tuple[str, ...]) -> str | None:
    value = model.metadata.get(key)
    if value is not None and value not in choices:
        raise InputError(
            f"{key} in the model's metadata: expected one of {format_list(choices)}, got {quote_value(str(value))}"
        )
    return value


def _is_teachable_machine_model(model: ModelInfo) -> bool:
    return model.metadata.get("packageName") == "@teachablemachine/image"


def _detect_rescaling(layer: LayerSpec, input_name: str | None = None) -> bool | None:
    """Return whether the first arithmetic in `layer` normalizes values of 0..255, or None if it has no arithmetic."""
    if layer.inputs:
        source = layer.inputs.get(input_name or "") or next(iter(layer.inputs.values()))
        return _detect_graph_rescaling(layer, source)
    if layer.layers:
        return next((result for result in map(_detect_rescaling, layer.layers) if result is not None), None)
    class_name = layer.class_name.rpartition(".")[2].lower()
    if class_name in RANGE_PRESERVING_LAYERS or class_name.startswith("random"):
        return None
    if class_name == "rescaling":
        return _is_in_range(layer.config.get("scale"), 1 / 256.5, 1 / 50)
    if class_name == "normalization":
        adapted_mean = layer.weights.get("mean")
        return _is_in_range(adapted_mean.array if adapted_mean else layer.config.get("mean"), 10, 255)
    arguments = [leaf for call in layer.calls[:1] for leaf in flatten_structure([call.args, call.kwargs])]
    constants = [argument for argument in arguments if isinstance(argument, int | float | np.ndarray)]
    if class_name in ("truedivide", "divide", "truediv", "realdiv"):
        return _is_in_range(constants, 127, 256)
    if class_name in ("multiply", "mul"):
        return _is_in_range(constants, 1 / 256.5, 1 / 126.5)
    return class_name in ("add", "bias_add", "biasadd") and _is_in_range(constants, -124, -103)  # -CAFFE_MEAN


def _detect_graph_rescaling(network: LayerSpec, source: TensorRef) -> bool | None:
    """Return whether every path from `source` rescales first. `network.layers` is in topological order."""
    unscaled_layers = {source.layer}
    results = set()
    for sublayer in network.layers:
        if any(reference.layer in unscaled_layers for call in sublayer.calls for reference in call.sources):
            result = _detect_rescaling(sublayer)
            if result is None:
                unscaled_layers.add(sublayer.name)
            else:
                results.add(result)
    return all(results) if results else None


def _is_in_range(value: object, low: float, high: float) -> bool:
    """Return whether `value` is one or more numbers, all from `low` to `high`."""
    try:
        numbers = np.asarray(value, np.float64)
    except (ValueError, TypeError):
        return False
    return numbers.size > 0 and bool(((numbers >= low) & (numbers <= high)).all())
