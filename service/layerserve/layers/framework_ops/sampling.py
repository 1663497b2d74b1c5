"""Random ops. They run on the host, and take a model input as an operand, so that they are never constant."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import INTEGER_DTYPES, get_storage_dtype, graph_op, require_dtype
from layerserve.layers.framework_ops.dynamic import NodeContext
from layerserve.spec import Array

_WORD_MASK = 2**32 - 1
# The key with which TensorFlow scrambles the seed of a stateless op.
_SEED_KEY = (0x3EC8F720, 0x02461E29)


def _build_sampler(
    context: NodeContext, sample: Callable[..., Array], shape: Sequence[int], dtype: str, *operands: Value
) -> Value:
    """Return `sample(generator, shape, *operands)`, with a new generator on each run, which is safe after a fork."""
    shape = tuple(shape)
    if not context.lowered.inputs:
        raise NotImplementedError("a random op in a graph without inputs")
    anchor = context.lowered.inputs[0]
    return g.host_callback(
        lambda _, *arrays: sample(np.random.default_rng(), shape, *arrays),
        [anchor, *operands],
        shape,
        get_storage_dtype(dtype),
        rowwise=shape[:1] == anchor.shape[:1],
    )


def _sample_truncated_normal(generator: np.random.Generator, shape: g.Shape) -> Array:
    samples = generator.standard_normal(shape)
    while (is_outlier := abs(samples) >= 2).any():
        samples[is_outlier] = generator.standard_normal(is_outlier.sum())
    return samples


def _register_distribution(name: str, sample: Callable[[np.random.Generator, g.Shape], Array]) -> None:
    # The seeds select one stream for the lifetime of a TensorFlow process, so they fix the result of no request.
    @graph_op(name)
    def sample_floats(shape: Sequence[int], context: NodeContext, dtype: str, seed: int = 0, seed2: int = 0) -> Value:
        return _build_sampler(context, sample, shape, dtype)


_register_distribution("RandomUniform", lambda generator, shape: generator.random(shape, np.float32))
_register_distribution("RandomStandardNormal", lambda generator, shape: generator.standard_normal(shape, np.float32))
_register_distribution("TruncatedNormal", _sample_truncated_normal)


@graph_op("RandomUniformInt")
def sample_integers(
    shape: Sequence[int], low: Value, high: Value, context: NodeContext, seed: int = 0, seed2: int = 0
) -> Value:
    def sample(generator: np.random.Generator, shape: g.Shape, low: Array, high: Array) -> Array:
        if low >= high:
            raise InputError(f"RandomUniformInt: expected minval < maxval, got {low} and {high}")
        return np.asarray(generator.integers(low, high, shape))

    require_dtype(INTEGER_DTYPES, low, high)
    return _build_sampler(context, sample, shape, low.dtype, g.reshape(low, ()), g.reshape(high, ()))


@graph_op("Multinomial")
def sample_classes(
    logits: Value, count: int, context: NodeContext, output_dtype: str = "int64", seed: int = 0, seed2: int = 0
) -> Value:
    row_count, class_count = logits.shape
    noise = _build_sampler(
        context, lambda generator, shape: generator.gumbel(size=shape), (row_count, count, class_count), "float32"
    )
    return g.cast(g.argmax(logits[:, None] + noise), get_storage_dtype(output_dtype))


def _compute_philox(key: Sequence[int], counter: Sequence[Any]) -> list[Any]:
    """Return the four 32-bit words of Philox4x32-10. Each word of `counter` is an integer or a uint64 array."""
    words = list(counter)
    for round_index in range(10):
        first_key = (key[0] + round_index * 0x9E3779B9) & _WORD_MASK
        second_key = (key[1] + round_index * 0xBB67AE85) & _WORD_MASK
        first = words[0] * 0xD2511F53
        second = words[2] * 0xCD9E8D57
        words = [
            (second >> 32) ^ words[1] ^ first_key,
            second & _WORD_MASK,
            (first >> 32) ^ words[3] ^ second_key,
            first & _WORD_MASK,
        ]
    return words


def _split_words(array: Array) -> list[int]:
    return list(np.ascontiguousarray(array, "<i8").view("<u4").tolist())


@graph_op("StatelessRandomGetKeyCounter")
def derive_key_counter(seed: Value, context: NodeContext) -> list[Value]:
    """Return the key and the counter for `seed`.

    A seed from a variable is a generator's state, which TensorFlow advances on each call. Here it is random instead.
    """
    require_dtype(INTEGER_DTYPES, seed)
    if any(x.op == "parameter" for x in g.topological_sort([seed])):
        seed = _build_sampler(context, lambda generator, shape: generator.integers(2**63, size=shape), (2,), "int64")

    def scramble_seed(seed: Array) -> Array:
        words = _compute_philox(_SEED_KEY, _split_words(seed))
        return np.array([*words[:2], 0, 0, *words[2:]], "<u4").view("<i8")

    state = g.host_callback(scramble_seed, [g.reshape(seed, (2,))], (3,), "int64", rowwise=False)
    return [state[:1], state[1:]]


def _convert_to_normal(uniform: Array) -> Array:
    radii = np.sqrt(-2 * np.log(np.maximum(uniform[::2], 1e-7)))
    angles = 2 * math.pi * uniform[1::2]
    return np.stack([radii * np.sin(angles), radii * np.cos(angles)], 1).ravel()


def _register_stateless_distribution(name: str, transform: Callable[[Array], Array]) -> None:
    @graph_op(f"{name}V2")
    def sample_with_key(shape: Sequence[int], key: Value, counter: Value, algorithm: int, dtype: str) -> Value:
        if algorithm not in (1, 3) or dtype != "float32":  # 1 is Philox, which 3 selects on a CPU
            raise NotImplementedError(f"alg={algorithm} with dtype={dtype}")
        require_dtype(INTEGER_DTYPES, key, counter)
        size = math.prod(shape)

        def sample(key: Array, counter: Array) -> Array:
            offsets = np.arange(-(-size // 4), dtype=np.uint64) + counter[:1].astype(np.uint64)
            high_words = [np.full_like(offsets, word) for word in _split_words(counter[1:])]
            words = np.stack(_compute_philox(_split_words(key), [offsets & _WORD_MASK, offsets >> 32, *high_words]), 1)
            return transform((words.ravel() & (2**23 - 1)) / 2**23)[:size].reshape(shape)

        operands = [g.reshape(key, (1,)), g.reshape(counter, (2,))]
        return g.host_callback(sample, operands, shape, "float32", rowwise=False)

    @graph_op(name)
    def sample_with_seed(shape: Sequence[int], seed: Value, context: NodeContext, dtype: str = "float32") -> Value:
        key, counter = derive_key_counter(seed, context)
        return sample_with_key(shape, key, counter, 1, dtype)


_register_stateless_distribution("StatelessRandomUniform", np.asarray)
_register_stateless_distribution("StatelessRandomNormal", _convert_to_normal)


@graph_op("StatelessRandomGetAlg")
def get_algorithm() -> Value:
    return g.constant(1, "int32")


@graph_op("StatelessRandomGetKeyCounterAlg")
def derive_key_counter_algorithm(seed: Value, context: NodeContext) -> list[Value]:
    return [*derive_key_counter(seed, context), get_algorithm()]
