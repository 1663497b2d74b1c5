"""Random image augmentation layers. At inference they return their input; the common ones also support training."""

import math
from collections.abc import Callable

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.images import read_target_size, transform_images
from layerserve.layers.preprocessing.resampling import crop_to_aspect, resize
from layerserve.layers.registry import layer

Augmentation = Callable[[Layer, Value], Value]

INFERENCE_ONLY_CLASSES = (
    *("AugMix", "CutMix", "Equalization", "MixUp", "Mosaic", "RandAugment", "RandomColorDegeneration"),
    *("RandomColorJitter", "RandomElasticTransform", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale"),
    *("RandomHeight", "RandomHue", "RandomInvert", "RandomPerspective", "RandomPosterization", "RandomSaturation"),
    *("RandomSharpness", "RandomShear", "RandomWidth", "Solarization"),
)


@layer(*INFERENCE_ONLY_CLASSES)
def inference_only_augmentation(layer: Layer, x: Value) -> Value:
    layer.ignore_keys(*layer.config)
    if layer.training:
        layer.raise_unsupported("training through this augmentation (remove the layer, or augment the data beforehand)")
    return g.cast(x, "float32")


@layer("MaxNumBoundingBoxes")
def max_num_bounding_boxes(layer: Layer, x: Value) -> Value:
    layer.ignore_keys(*layer.config)
    return x


def register_augmentation(class_name: str) -> Callable[[Augmentation], Augmentation]:
    """Register `class_name` from its training-mode transform of [batch, height, width, channels]."""

    def register_transform(transform: Augmentation) -> Augmentation:
        @layer(class_name)
        def augment_images(layer: Layer, x: Value) -> Value:
            layer.ignore_keys(*layer.config)
            if not layer.training:
                return g.cast(x, "float32")
            if x.rank != 4:
                layer.raise_unsupported(f"training on images of shape {list(x.shape)}")
            return transform_images(layer, x, lambda pixels: transform(layer, pixels))

        return transform

    return register_transform


def _read_factor_range(layer: Layer, key: str) -> tuple[float, float]:
    factor = layer.get(key)
    low, high = factor if isinstance(factor, list | tuple) else (-factor, factor)
    return float(low), float(high)


def _sample_per_image(layer: Layer, row_count: int, low: float, high: float) -> Value:
    return low + (high - low) * layer.uniform((row_count, 1, 1, 1))


@register_augmentation("RandomFlip")
def random_flip(layer: Layer, x: Value) -> Value:
    both_axes = "horizontal_and_vertical"
    mode = layer.choice("mode", ("horizontal", "vertical", both_axes), both_axes)
    is_flipped = _sample_per_image(layer, x.shape[0], 0, 1) < 0.5
    if mode != "vertical":
        x = g.where(is_flipped, g.flip(x, 2), x)
    if layer.flag("flips_apart"):
        is_flipped = _sample_per_image(layer, x.shape[0], 0, 1) < 0.5
    return x if mode == "horizontal" else g.where(is_flipped, g.flip(x, 1), x)


@register_augmentation("RandomBrightness")
def random_brightness(layer: Layer, x: Value) -> Value:
    min_value, max_value = map(float, layer.get("value_range", (0, 255)))
    factor = _sample_per_image(layer, x.shape[0], *_read_factor_range(layer, "factor"))
    return g.clip(x + factor * (max_value - min_value), min_value, max_value)


@register_augmentation("RandomContrast")
def random_contrast(layer: Layer, x: Value) -> Value:
    max_decrease, max_increase = _read_factor_range(layer, "factor")
    factor_count = 1 if layer.flag("one_factor_per_batch") else x.shape[0]
    factor = _sample_per_image(layer, factor_count, 1 - max_decrease, 1 + max_increase)
    mean = g.reduce_mean(x, (1, 2), keep_dims=True)
    return g.clip((x - mean) * factor + mean, *layer.get("value_range", (0, 255)))


@register_augmentation("RandomRotation")
def random_rotation(layer: Layer, x: Value) -> Value:
    angle = _sample_per_image(layer, x.shape[0], *_read_factor_range(layer, "factor")) * (2 * math.pi)
    cos = g.elementwise("cos", angle)
    sin = g.elementwise("sin", angle)
    y_offsets, x_offsets = _build_center_offsets(x)
    return _warp_images(layer, x, sin * x_offsets + cos * y_offsets, cos * x_offsets - sin * y_offsets)


@register_augmentation("RandomZoom")
def random_zoom(layer: Layer, x: Value) -> Value:
    height_scale = 1 + _sample_per_image(layer, x.shape[0], *_read_factor_range(layer, "height_factor"))
    width_scale = height_scale
    if layer.has_value("width_factor"):
        width_scale = 1 + _sample_per_image(layer, x.shape[0], *_read_factor_range(layer, "width_factor"))
    y_offsets, x_offsets = _build_center_offsets(x)
    return _warp_images(layer, x, y_offsets * height_scale, x_offsets * width_scale)


@register_augmentation("RandomTranslation")
def random_translation(layer: Layer, x: Value) -> Value:
    row_count, height, width, _ = x.shape
    y_offsets, x_offsets = _build_center_offsets(x)
    y_offsets -= height * _sample_per_image(layer, row_count, *_read_factor_range(layer, "height_factor"))
    x_offsets -= width * _sample_per_image(layer, row_count, *_read_factor_range(layer, "width_factor"))
    return _warp_images(layer, x, y_offsets, x_offsets)


@layer("RandomCrop")
def random_crop(layer: Layer, x: Value) -> Value:
    layer.ignore_keys(*layer.config)
    size = read_target_size(layer)

    def crop_images(x: Value) -> Value:
        if not layer.training and not layer.flag("resizes_at_inference"):
            return x
        if not layer.training or x.shape[-3] < size[0] or x.shape[-2] < size[1]:
            return resize(crop_to_aspect(x, size), size)
        for axis, length in zip((-3, -2), size, strict=True):
            max_start = x.shape[axis] - length
            start = g.minimum(g.cast(layer.uniform(()) * (max_start + 1), "int32"), max_start)
            x = g.gather(x, start + np.arange(length, dtype=np.int32), axis)
        return x

    return transform_images(layer, x, crop_images)


def _build_center_offsets(x: Value) -> tuple[Value, Value]:
    y_offsets, x_offsets = (np.arange(size) - (size - 1) / 2 for size in x.shape[1:3])
    return g.constant(y_offsets[:, None, None]), g.constant(x_offsets[:, None])


def _warp_images(layer: Layer, x: Value, y_offsets: Value, x_offsets: Value) -> Value:
    """Sample each output pixel at `y_offsets` and `x_offsets` from the center of its image."""
    row_count, height, width, channel_count = x.shape
    if (mode := layer.text("fill_mode", "reflect")) not in ("reflect", "nearest", "constant"):
        layer.raise_unsupported(f"training with the fill_mode {mode!r}")
    ys = _map_coordinate(y_offsets + (height - 1) / 2, height, mode)
    xs = _map_coordinate(x_offsets + (width - 1) / 2, width, mode)
    pixels = g.reshape(x, (-1, channel_count))
    image_offsets = (g.cumulative_reduce(g.full((row_count, 1, 1, 1), 1, "int32"), "sum", 0) - 1) * (height * width)

    def sample_pixels(y: Value, x: Value) -> Value:
        clipped_y = g.clip(y, 0, height - 1)
        clipped_x = g.clip(x, 0, width - 1)
        indices = image_offsets + g.cast(clipped_y, "int32") * width + g.cast(clipped_x, "int32")
        values = g.gather(pixels, indices[..., 0])
        return g.where(g.equal(y, clipped_y) & g.equal(x, clipped_x), values, layer.number("fill_value", 0.0))

    if layer.choice("interpolation", ("nearest", "bilinear"), "bilinear") == "nearest":
        return sample_pixels(g.floor(ys + 0.5), g.floor(xs + 0.5))
    top = g.floor(ys)
    left = g.floor(xs)
    upper, lower = (
        sample_pixels(y, left) * (left + 1 - xs) + sample_pixels(y, left + 1) * (xs - left) for y in (top, top + 1)
    )
    return upper * (top + 1 - ys) + lower * (ys - top)


def _map_coordinate(position: Value, size: int, mode: str) -> Value:
    """Map `position` into an axis of `size` according to the fill `mode`."""
    if mode == "reflect":
        position = g.elementwise("mod", position, 2.0 * size)
        position = g.where(position >= size, 2 * size - 1 - position, position)
    return position if mode == "constant" else g.clip(position, 0, size - 1)
