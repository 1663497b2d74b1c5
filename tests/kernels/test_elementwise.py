"""Elementwise functions, their fusion, and random numbers."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from tests import reference_ops
from tests.kernels.harness import GraphCase

SPECIAL_VALUES = [0.0, 1.0, -1.0, 0.5, 2.0, -3.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30, 88.6, -86.0, 1e5]
FLOAT_FUNCTIONS = [
    name for name in g.ELEMENTWISE_FUNCTIONS if not name.startswith("bitwise") and not name.endswith("shift")
]
INTEGER_FUNCTIONS = [name for name, signature in g.ELEMENTWISE_FUNCTIONS.items() if signature.min_dtype != "float32"]
# The error is relative to the result, even near a zero of sin or cos. Functions that are not listed allow 4 ULPs.
MAX_ULPS = {"gelu": 8}


def run_with_reference(function, *arrays):
    case = GraphCase()
    graph = g.Graph([case.add_input(x) for x in arrays], [g.elementwise(function, *case.inputs)])
    return Engine(1).compile_graph(graph).run(arrays)[0], reference_ops.evaluate_graph(graph, arrays)[0]


@pytest.mark.parametrize("function", FLOAT_FUNCTIONS)
def test_float_function_full_range_is_within_max_ulps(function):
    rng = np.random.default_rng(0)
    wide_range = rng.choice([-1, 1], 3000) * np.exp(rng.uniform(-25, 6, 3000))
    special_values = np.repeat(SPECIAL_VALUES, len(SPECIAL_VALUES))
    operands = [np.concatenate([wide_range, rng.uniform(-12, 12, 3000), special_values])]
    if g.ELEMENTWISE_FUNCTIONS[function].arity == 2:
        operands.append(np.concatenate([rng.uniform(-4, 4, 6000), np.tile(SPECIAL_VALUES, len(SPECIAL_VALUES))]))
    operands = [x.astype(np.float32) for x in operands]
    if function == "floor_divide":  # TensorFlow floors the rounded quotient, whereas NumPy is exact
        operands = [np.round(x[:6000] * 8) / 8 + 1 / 16 for x in operands]
    actual, expected = run_with_reference(function, *operands)
    with np.errstate(over="ignore"):
        expected = np.where(np.isinf(expected.astype("f")), expected.astype("f"), expected)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=MAX_ULPS.get(function, 4) * 2.0**-23, atol=1e-36)


@pytest.mark.parametrize("function", INTEGER_FUNCTIONS)
def test_integer_function_random_operands_is_exact(function):
    rng = np.random.default_rng(0)
    first = np.append(rng.integers(-(2**31), 2**31, 200), rng.integers(-3, 4, 203)).astype(np.int32)
    second = rng.integers(0 if "shift" in function else -4, 9, 403).astype(np.int32)
    operands = [first, second][: g.ELEMENTWISE_FUNCTIONS[function].arity]
    np.testing.assert_array_equal(*run_with_reference(function, *operands))


def test_cast_between_dtypes_matches_reference():
    case = GraphCase()
    x = case.add_random_input(3, 11) * 5.0
    ids = case.add_id_input(2**30, 3, 11)
    flags = g.cast(x > 0, "int32")
    case.check_outputs(g.cast(x, "int32"), g.cast(ids, "float32"), g.cast(flags, "bool"), g.where(x > 1, ids, flags))


def create_random_view(case, shape):
    """Return a value with a random memory layout that broadcasts to `shape`."""
    match case.choose_option("dense", "weight", "transpose", "slice", "broadcast", "per_channel", "scalar"):
        case "transpose":
            order = case.rng.permutation(len(shape)).tolist()
            return g.transpose(case.add_random_input(*[shape[order.index(axis)] for axis in range(len(shape))]), order)
        case "slice":
            x = case.add_random_input(*[2 * size for size in shape])
            return x[tuple(slice(None, None, case.choose_option(2, -2)) for _ in shape)]
        case "broadcast":
            return case.add_random_input(*[case.choose_option(size, 1) for size in shape])
        case "per_channel":
            return case.create_weight(shape[-1])
        case "scalar":
            return case.add_random_input()
        case "weight":
            return case.create_weight(*shape)
        case "dense":
            return case.add_random_input(*shape)


@pytest.mark.parametrize("seed", range(80))
def test_fused_chain_random_layouts_matches_reference(seed):
    case = GraphCase(seed)
    shape = [case.choose_option(1, 2, 3, 8, 17, 40) for _ in range(case.choose_option(1, 2, 3))]
    shape.append(case.choose_option(1, 3, 16, 35))
    values = [case.add_random_input(*shape)]
    for _ in range(case.choose_option(1, 3, 9, 40)):
        other = case.choose_option(*values[-3:]) if case.choose_option(True, False) else create_random_view(case, shape)
        y = g.elementwise(case.choose_option("add", "multiply", "maximum", "subtract"), values[-1], other)
        values.append(g.clip(y, -2, 2) if case.choose_option(True, False) else g.tanh(y))
    case.check_outputs(values[-1], case.choose_option(*values), create_random_view(case, shape), tolerance=2e-4)


def test_elementwise_row_longer_than_block_matches_reference():
    case = GraphCase()
    x = case.add_random_input(2, 20011)
    case.check_outputs(g.sigmoid(x * case.add_random_input()) * x, g.swap_axes(case.add_random_input(70, 131)))


def test_random_uniform_each_seed_and_salt_gives_independent_reproducible_samples():
    seed = g.placeholder((), "int32")
    executable = Engine(2).compile_graph(g.Graph([seed], [g.random_uniform((100_003,), seed, salt) for salt in (0, 1)]))
    samples = np.array([*executable.run([np.array(1, np.int32)]), *executable.run([np.array(2, np.int32)])])
    assert 0 <= samples.min() <= samples.max() < 1
    assert np.abs(np.histogram(samples, 20, (0, 1))[0] / (samples.size / 20) - 1).max() < 0.03
    assert np.abs(np.corrcoef([*samples[:, 1:], samples[0, :-1]]) - np.eye(5)).max() < 0.015
    np.testing.assert_array_equal(executable.run([np.array(1, np.int32)]), samples[:2])
