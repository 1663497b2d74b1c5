"""Image preprocessing layers that also apply at inference."""

from collections.abc import Callable
from typing import Any

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.resampling import (
    RESIZE_METHODS,
    crop_center,
    crop_to_aspect,
    pad_to_aspect,
    resize,
)
from layerserve.layers.registry import layer, register_unsupported
from layerserve.layers.spatial import is_channels_first

# Keys for bounding boxes and segmentation masks, which a layer receives only in a dict with the images.
LABEL_KEYS = ("bounding_box_format",)

register_unsupported(
    "ContrastLimitedAdaptiveHistogramEqualization",
    reason="its tiled histograms are not implemented. Equalize the images beforehand, and save the model without it",
)


def transform_images(layer: Layer, x: Value, transform: Callable[[Value], Value]) -> Value:
    """Apply `transform`, a function of float32 [..., height, width, channels], to `x` in the layer's data_format."""
    if x.rank not in (3, 4):
        layer.raise_error(f"expected images of rank 3 or 4, got shape {list(x.shape)}")
    x = g.cast(x, "float32")
    if not is_channels_first(layer):
        return transform(x)
    return g.move_axis(transform(g.move_axis(x, -3, -1)), -1, -3)


def read_target_size(layer: Layer) -> tuple[int, int]:
    return layer.integer("height"), layer.integer("width")


@layer("Resizing", "keras.ops.Resize", ignores=LABEL_KEYS)
def resizing(layer: Layer, x: Value) -> Value:
    size = layer.integers("size", count=2) if layer.has_value("size") else read_target_size(layer)
    method = layer.choice("interpolation", RESIZE_METHODS, "bilinear")
    alignment: Any = layer.choice("alignment", ("centres", "corners", "origin"), "centres")
    layer.choice("fill_mode", ["constant"], "constant")
    fill_value = layer.number("fill_value", 0.0)
    pads_to_aspect_ratio = layer.flag("pad_to_aspect_ratio")

    def resize_images(x: Value) -> Value:
        if layer.flag("crop_to_aspect_ratio"):
            x = crop_to_aspect(x, size)
        elif pads_to_aspect_ratio:
            x = pad_to_aspect(x, size, fill_value)
        return resize(x, size, method, antialias=layer.flag("antialias"), alignment=alignment)

    return transform_images(layer, x, resize_images)


@layer("CenterCrop", ignores=LABEL_KEYS)
def center_crop(layer: Layer, x: Value) -> Value:
    size = read_target_size(layer)

    def crop_images(x: Value) -> Value:
        is_large_enough = x.shape[-3] >= size[0] and x.shape[-2] >= size[1]
        return crop_center(x, *size) if is_large_enough else resize(crop_to_aspect(x, size), size)

    return transform_images(layer, x, crop_images)


@layer("AutoContrast", ignores=(*LABEL_KEYS, "data_format"))
def auto_contrast(layer: Layer, x: Value) -> Value:
    """Rescale to value_range. Keras takes the minimum and maximum over axes 1 and 2 in either data_format."""
    min_value, max_value = map(float, layer.get("value_range", (0, 255)))
    low = g.reduce(x, "min", (1, 2), keep_dims=True)
    high = g.reduce_max(x, (1, 2), keep_dims=True)
    return g.where(high > low, (x - low) / (high - low) * (max_value - min_value) + min_value, x)
