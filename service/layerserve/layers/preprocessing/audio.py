"""The MelSpectrogram and STFTSpectrogram layers."""

import math

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.layers.regularizers import EPSILON
from layerserve.layers.spatial import is_channels_first
from layerserve.spec import Array

MAX_FFT_LENGTH = 2**14
MAX_MEL_BINS = 1024
# The mean of each raised-cosine window.
WINDOW_MEANS = {"hann": 0.5, "hamming": 0.54}
STFT_MODES = ("log", "magnitude", "psd", "real", "imag", "angle", "stft")


@layer("MelSpectrogram", ignores=("top_db", "min_power", "ref_power"))
def mel_spectrogram(layer: Layer, x: Value) -> Value:
    fft_length = layer.integer("fft_length", 2048, low=2, high=MAX_FFT_LENGTH)
    stride = layer.integer("sequence_stride", 512)
    window = _build_window(layer, fft_length)
    padding = fft_length // 2
    exponent = layer.number("mag_exp", 2.0)
    if x.shape[-1] <= padding:
        layer.raise_error(f"expected more than {padding} samples, got shape {list(x.shape)}")

    # A host callback, because an FFT costs far less than a multiplication by the DFT matrix.
    def compute_magnitudes(samples: Array) -> Array:
        padded = np.pad(samples, [*[(0, 0)] * (samples.ndim - 1), (padding, padding)], "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, fft_length, -1)[..., ::stride, :]
        return np.abs(np.fft.rfft(frames * window))

    shape = (*x.shape[:-1], (x.shape[-1] + 2 * padding - fft_length) // stride + 1, padding + 1)
    spectrum = g.host_callback(compute_magnitudes, [g.cast(x, "float32")], shape, "float32", rowwise=x.rank > 1)
    sampling_rate = layer.number("sampling_rate", 16000, low=1)
    band = layer.number("min_freq", 20.0, low=0), layer.number("max_freq", sampling_rate / 2, low=0)
    bin_count = layer.integer("num_mel_bins", 128, high=MAX_MEL_BINS)
    filters = layer.get_cached(
        "filters", lambda: _build_mel_filters(np.linspace(0, sampling_rate / 2, padding + 1), band, bin_count)
    )
    mels = (spectrum if exponent == 1 else spectrum**exponent) @ filters
    return g.swap_axes(_convert_to_decibels(layer, mels) if layer.flag("power_to_db", True) else mels)


def _build_window(layer: Layer, fft_length: int) -> Array:
    """Return tf.signal's window, centered in `fft_length` samples. For an odd length, the period is length - 1."""
    length = layer.integer("sequence_length", fft_length, low=2, high=fft_length)
    if layer.config.get("window", "hann") is None:
        return np.ones(fft_length, np.float32)
    mean = WINDOW_MEANS[layer.choice("window", WINDOW_MEANS, "hann")]
    window = mean - (1 - mean) * np.cos(2 * np.pi * np.arange(length) / (length - length % 2))
    before = (fft_length - length) // 2
    return np.pad(window, (before, fft_length - length - before)).astype(np.float32)


def _build_mel_filters(frequencies: Array, band: tuple[float, float], bin_count: int) -> Array:
    """Return triangular filters, evenly spaced on the mel scale, with shape [frequencies, bin_count]."""
    mels = np.log1p(frequencies / 700)[:, None]
    edges, width = np.linspace(math.log1p(band[0] / 700), math.log1p(band[1] / 700), bin_count + 2, retstep=True)
    return np.asarray(np.maximum(1 - abs(mels - edges[1:-1]) / width, 0), np.float32)


def _convert_to_decibels(layer: Layer, power: Value) -> Value:
    """Convert `power` to decibels. Keras clips at top_db below the batch maximum, so rows are not independent."""
    min_power = layer.number("min_power", 1e-10, low=1e-38)
    reference = 10 * math.log10(max(abs(layer.number("ref_power", 1.0)), min_power))
    levels = g.log(g.maximum(power, min_power)) * (10 / math.log(10)) - reference
    return g.maximum(levels, g.reduce_max(levels) - layer.number("top_db", 80.0))


@layer("STFTSpectrogram", ignores=("window", "periodic", "scaling"))
def stft_spectrogram(layer: Layer, x: Value) -> Value:
    """Convolve the signal with trainable kernels, which contain the window and the DFT matrix."""
    if x.rank != 3:
        layer.raise_error(f"expected a signal of rank 3, got shape {list(x.shape)}")
    channels_last = not is_channels_first(layer)
    signals = g.swap_axes(x) if channels_last else x
    row_count, channel_count, sample_count = signals.shape
    mode = layer.choice("mode", STFT_MODES, "log")
    length = layer.integer("frame_length", 256)
    bin_count = layer.integer("fft_length", 2 ** math.ceil(math.log2(length))) // 2 + 1
    step = layer.integer("frame_step", max(length // 2, 1))
    padding = layer.choice("padding", ("valid", "same"), "valid")
    window = g.Window.from_padding([sample_count], [length], [step], padding=padding)

    def apply_kernel(component: str) -> Value:
        kernel = layer.weight(f"{component}_kernel", (length, 1, bin_count), initializer="STFT")
        y = g.conv(g.reshape(signals, (row_count * channel_count, sample_count, 1)), kernel, window)
        return g.reshape(y, (row_count, channel_count, *y.shape[1:]))

    if mode in ("real", "imag"):
        y = apply_kernel(mode)
    else:
        y = _combine_components(apply_kernel("real"), apply_kernel("imag"), mode)
    if layer.flag("expand_dims"):
        return g.move_axis(y, 1, -1) if channels_last else y
    frames = g.reshape(g.swap_axes(y, 1, 2), (row_count, y.shape[2], channel_count * y.shape[3]))
    return frames if channels_last else g.swap_axes(frames)


def _combine_components(real: Value, imaginary: Value, mode: str) -> Value:
    if mode == "angle":
        return g.elementwise("arctan2", imaginary, real)
    if mode == "stft":
        return g.concatenate([real, imaginary])
    power = real * real + imaginary * imaginary
    if mode == "psd":  # one-sided spectrum: every bin except the first and the last is doubled
        return power + g.pad(power[..., 1:-1], [(0, 0), (0, 0), (0, 0), (1, 1)])
    magnitude = g.sqrt(g.maximum(power, EPSILON))
    return magnitude if mode == "magnitude" else g.log(magnitude)
