"""Slow, simple NumPy implementations of the graph ops, as the reference for kernels and gradients.

`compute_<op>` takes the output shape, the input arrays and the op's attributes. This module must stay independent of
`layerserve.graph.interpreter`.
"""

import itertools
import math

import numpy as np

from layerserve.errors import InputError
from layerserve.spec import NUMPY_TYPES

erfc = np.vectorize(math.erfc, otypes=[float])
FUNCTIONS = {
    "cast": lambda x: x,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
IDENTITIES = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf}


def evaluate_graph(graph, arrays):
    """Return the outputs of `graph` for the input `arrays`, with floats in float64."""
    results = {x: convert_array(array, x) for x, array in zip(graph.inputs, arrays, strict=True)}
    with np.errstate(all="ignore"):
        for x in graph.values:
            if x not in results:
                operands = [results[source] for source in x.inputs]
                if x.op == "host":  # a callback depends on the exact dtypes of its inputs
                    operands = [results[source].astype(NUMPY_TYPES[source.dtype]) for source in x.inputs]
                result = OPS[x.op](x.shape, *operands, **x.attrs)
                results[x] = result if x.op == "scan" else convert_array(result, x)
    return [results[x] for x in graph.outputs]


def convert_array(array, value):
    """Convert `array` to the dtype of `value`, with float64 for float32, and check its shape."""
    array = np.asarray(array).astype("float64" if value.dtype == "float32" else NUMPY_TYPES[value.dtype], copy=False)
    assert array.shape == value.shape, f"{value}: expected shape {value.shape}, got {array.shape}"
    return array


def compute_constant(shape, array):
    return array


def compute_parameter(shape, weight):
    return weight.array


def compute_random_uniform(shape, seed, salt):
    """Return values that differ from the kernel's but have the same distribution."""
    return np.random.default_rng([int(seed.item()) % 2**32, salt]).random(shape)


def compute_host(shape, *arrays, run, rowwise, is_one_hot=False):
    return run(*arrays)


def compute_map(shape, *arrays, function):
    return (FUNCTIONS.get(function) or getattr(np, function))(*arrays)


def compute_clip(shape, x, low, high):
    return np.clip(x, low, high)


def compute_stop_gradient(shape, x):
    return x


def compute_reshape(shape, x):
    return x.reshape(shape)


def compute_transpose(shape, x, order):
    return x.transpose(order)


def compute_broadcast(shape, x):
    return np.broadcast_to(x, shape)


def compute_slice(shape, x, ranges):
    return x[np.ix_(*ranges)]


def compute_concatenate(shape, *parts, axis):
    return np.concatenate(parts, axis)


def compute_pad(shape, x, widths, fill, steps):
    out = np.full(shape, fill).astype(x.dtype)
    out[tuple(slice(a, size - b, step) for size, (a, b), step in zip(shape, widths, steps, strict=True))] = x
    return out


def validate_ids(ids, size):
    if ((ids < 0) | (ids >= size)).any():
        raise InputError(f"expected ids in [0, {size})")
    return ids


def compute_gather(shape, x, ids, axis):
    return np.take(x, validate_ids(ids, x.shape[axis]), axis)


def compute_scatter_add(shape, updates, ids, axis):
    out = np.zeros(shape)
    np.add.at(out, (*[slice(None)] * axis, validate_ids(ids, shape[axis])), updates)
    return out


def compute_take_along_axis(shape, x, ids):
    return np.take_along_axis(x, validate_ids(ids, x.shape[-1]), -1)


def compute_resample(shape, x, axis, source_indices, weights):
    return np.moveaxis((np.moveaxis(x, axis, -1)[..., source_indices] * weights).sum(-1), -1, axis)


def compute_reduce(shape, x, reducer, axes):
    options = {"initial": IDENTITIES[reducer]} if x.dtype.kind == "f" else {}
    return REDUCERS[reducer].reduce(x, axes, keepdims=True, **options)


def compute_cumulative_reduce(shape, x, reducer, axis):
    return REDUCERS[reducer].accumulate(x, axis)


def compute_argmax(shape, x):
    return x.argmax(-1)


def compute_argsort(shape, x):
    return x.argsort(-1, kind="stable")


def compute_softmax(shape, x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_layer_norm(shape, x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def compute_matmul(shape, a, b):
    return a @ b


def add_padding(x, window, fill=0.0):
    return np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=fill)


def remove_padding(x, window):
    return x[:, *[slice(a, size - b) for size, (a, b) in zip(x.shape[1:-1], window.pads, strict=True)]]


def iterate_taps(window, output_shape):
    """Yield each tap of `window` with the slices of the padded input that it reads."""
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilations, window.strides, output_shape[1:-1], strict=True)
        yield tap, (slice(None), *[slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes])


def split_groups(x, groups):
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def compute_conv(shape, x, kernel, window, groups):
    x = add_padding(x, window)
    taps = iterate_taps(window, shape)
    total = sum(split_groups(x[slices], groups) @ split_groups(kernel[tap], groups) for tap, slices in taps)
    return total.swapaxes(0, 1).reshape(shape)


def compute_conv_transpose(shape, y, kernel, window, groups):
    out = add_padding(np.zeros(shape), window)
    for tap, slices in iterate_taps(window, y.shape):
        part = split_groups(y, groups) @ split_groups(kernel[tap], groups).swapaxes(1, 2)
        out[slices] += part.swapaxes(0, 1).reshape(out[slices].shape)
    return remove_padding(out, window)


def compute_conv_kernel_gradient(shape, x, gradient, window, groups):
    x = add_padding(x, window)
    out = np.zeros(shape)
    for tap, slices in iterate_taps(window, gradient.shape):
        part = split_groups(x[slices], groups).swapaxes(1, 2) @ split_groups(gradient, groups)
        out[tap] = part.swapaxes(0, 1).reshape(shape[-2:])
    return out


def stack_window_elements(x, window, output_shape, fill):
    x = add_padding(x, window, fill)
    return np.stack([x[slices] for _, slices in iterate_taps(window, output_shape)])


def compute_pool(shape, x, reducer, window):
    if reducer == "max":
        return stack_window_elements(x, window, shape, -np.inf).max(0)
    counts = stack_window_elements(np.ones_like(x), window, shape, 0).sum(0)
    return stack_window_elements(x, window, shape, 0).sum(0) / counts


def compute_pool_gradient(shape, x, gradient, reducer, window):
    out = add_padding(np.zeros(shape), window)
    argmax_taps = stack_window_elements(x, window, gradient.shape, -np.inf).argmax(0)
    counts = stack_window_elements(np.ones(shape), window, gradient.shape, 0).sum(0)
    for tap_index, (_, slices) in enumerate(iterate_taps(window, gradient.shape)):
        out[slices] += gradient * (argmax_taps == tap_index) if reducer == "max" else gradient / counts
    return remove_padding(out, window)


def compute_scan(shape, *arrays, body, states, sequences, reverse):
    state_arrays = arrays[:states]
    sequence_arrays = arrays[states : states + sequences]
    outer_arrays = arrays[states + sequences :]
    outputs = [None] * sequence_arrays[0].shape[1]
    for step in range(len(outputs))[:: -1 if reverse else 1]:
        results = evaluate_graph(body, [*state_arrays, *[x[:, step] for x in sequence_arrays], *outer_arrays])
        state_arrays = results[:states]
        outputs[step] = results[states:]
    return [*state_arrays, *[np.stack(steps, 1) for steps in zip(*outputs, strict=True)]]


def compute_result(shape, results, position):
    return results[position]


OPS = {name.removeprefix("compute_"): function for name, function in globals().items() if name.startswith("compute_")}
