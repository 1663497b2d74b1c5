"""Compares every gradient rule with central differences of the float64 reference ops."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.errors import UnsupportedError
from layerserve.graph.autodiff import compute_gradients
from layerserve.graph.autodiff.maps import ELEMENTWISE_GRADIENT_RULES, NON_DIFFERENTIABLE_FUNCTIONS
from layerserve.graph.autodiff.rules import GRADIENT_RULES, NON_DIFFERENTIABLE_OPS
from tests import reference_ops

IDS = np.array([[2, 0, 2], [1, 1, 3]], np.int32)
MASK = np.array([[1, 1, 0, 1], [0, 1, 1, 0]], bool)
SAME_WINDOW = g.Window.from_padding((5, 4), (3, 2), strides=(2, 1), padding="same")
DILATED_WINDOW = g.Window.from_padding((7,), (2,), dilations=(2,), padding="causal")
ZERO_PATTERN = np.array([[1, 0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]], np.float32)
# Added to inputs in (0.1, 0.9), to keep them in each function's domain.
DOMAIN_SHIFTS = {"arccosh": 1.0, "log": 0.0, "sqrt": 0.0, "power": 0.0, "mod": 0.0, "divide": 0.0}


def build_lstm(x, kernel, h, c, reverse=False):
    def build_step(states, items):
        i, f, candidate, o = g.split(items[0] + states[0] @ kernel, 4)
        cell_state = g.sigmoid(f) * states[1] + g.sigmoid(i) * g.tanh(candidate)
        next_states = [g.sigmoid(o) * g.tanh(cell_state), cell_state]
        masked_states = [g.where(items[1], a, b) for a, b in zip(next_states, states, strict=True)]
        return masked_states, masked_states[:1]

    (_, final_cell_state), (outputs,) = g.scan(build_step, [h, c], [x, g.constant(MASK[..., None])], reverse)
    return outputs + final_cell_state[:, None]


def build_gru(x, kernel, bias):
    def build_step(states, items):
        (h,) = states
        xz, xr, xh = g.split(items[0], 3)
        hz, hr, hh = g.split(h @ kernel + bias, 3)
        z = g.sigmoid(xz + hz)
        return [z * h + (1.0 - z) * g.tanh(xh + g.sigmoid(xr + hr) * hh)], []

    return g.scan(build_step, [g.full((2, 3))], [x])[0][0]


def build_conv_rnn(x, kernel, scale, offset):
    def build_step(states, items):
        h = g.tanh(items[0] + g.conv(states[0], kernel, DILATED_WINDOW)) * scale + offset * g.reduce_mean(items[0])
        return [h], [h]

    return g.scan(build_step, [g.full((2, 7, 2))], [x])[1][0]


def build_stacked_rnn(x, first, second):
    for kernel in (first, second, first):
        _, (x,) = g.scan(lambda h, item, k=kernel: ([g.tanh(item[0] + h[0] @ k)], h), [x[:, 0]], [x])
    return x


def create_case(name, function, *shapes):
    return pytest.param(function, shapes, id=name)


def create_elementwise_case(name):
    shift = DOMAIN_SHIFTS.get(name, -0.5)
    shapes = [(2, 1, 3), (4, 1)][: g.ELEMENTWISE_FUNCTIONS[name].arity]
    return create_case(name, lambda *xs: g.elementwise(name, *[x + shift for x in xs]), *shapes)


CASES = [
    *[create_elementwise_case(name) for name in ELEMENTWISE_GRADIENT_RULES if name not in ("where", "cast")],
    create_case("cast", lambda x: g.cast(g.cast(x, "float64") * x, "float32"), (3,)),
    create_case("where", lambda a, b: g.where(MASK, a, b), (2, 4), (4,)),
    create_case("square", lambda x: x * x, (3,)),
    create_case("power of zero", lambda x: (x * ZERO_PATTERN) ** 0.0 + x**2.5, (3, 4)),
    create_case(
        "piecewise constant functions",
        lambda x: x * g.floor(x * 3.0) + g.cast(g.cast(x * 3.0, "int32"), "float32"),
        (9,),
    ),
    create_case("relu", lambda x: g.relu(x - 0.5), (9,)),
    create_case("clip", lambda x: g.clip(x, 0.25, 0.75), (9,)),
    create_case("reshape and transpose", lambda x: g.transpose(g.reshape(x, (2, 3, 4)), (1, 2, 0)), (6, 4)),
    create_case("broadcast", lambda x: g.broadcast(x, (2, 3, 4)), (3, 1)),
    create_case("slices with steps", lambda x: x[::-2, 1:5:3] * x[1:4, :2], (5, 6)),
    create_case("overlapping slices", lambda x: x[:, :4] * x[:, 2:], (2, 6)),
    create_case("tiling slices", lambda x: x[:, :3] * x[:, 3:] + x[:, :3], (2, 6)),
    create_case("flip", lambda x: g.flip(x, 1), (2, 3)),
    create_case("concatenate", lambda a, b: g.concatenate([a, b, a], 1), (2, 3), (2, 1)),
    create_case("pad", lambda x: g.pad(x, [(1, 0), (2, 3)], 5.0, steps=(1, 3)), (2, 3)),
    create_case("gather with repeats", lambda x: g.gather(x, IDS, 1), (2, 4, 3)),
    create_case("scatter_add", lambda x: g.scatter_add(x, g.constant(IDS), 5, 1), (2, 2, 3, 2)),
    create_case("take_along_axis single id", lambda x: g.take_along_axis(x, g.constant(IDS[:, :1])), (2, 4)),
    create_case("take_along_axis with repeats", lambda x: g.take_along_axis(x, g.constant(IDS)), (2, 4)),
    create_case("resample", lambda x: g.resample(x, 1, IDS, np.array([[0.5, 0, 2], [1, 3, -1]])), (2, 5, 3)),
    *[
        create_case(f"reduce {reducer}", lambda x, reducer=reducer: g.reduce(x, reducer, (0, 2)), (2, 3, 4))
        for reducer in ("sum", "prod", "max", "min")
    ],
    *[
        create_case(
            f"cumulative_reduce {reducer}", lambda x, reducer=reducer: g.cumulative_reduce(x, reducer, 1), (2, 5, 2)
        )
        for reducer in ("sum", "prod", "max", "min")
    ],
    create_case("softmax", lambda x: g.softmax(x, 0), (3, 4)),
    create_case("log_softmax", g.log_softmax, (3, 4)),
    create_case("layer_norm", lambda x: g.layer_norm(x, 1e-2), (3, 5)),
    create_case("matmul by matrix", g.matmul, (2, 3, 4), (4, 5)),
    create_case("matmul broadcast", g.matmul, (2, 1, 3, 4), (3, 4, 2)),
    create_case("conv", lambda x, k: g.conv(x, k, SAME_WINDOW, 2), (2, 5, 4, 4), (3, 2, 2, 6)),
    create_case("conv dilated", lambda x, k: g.conv(x, k, DILATED_WINDOW), (2, 7, 2), (2, 2, 3)),
    create_case(
        "conv_transpose", lambda y, k: g.conv_transpose(y, k, SAME_WINDOW, (5, 4), 2), (2, 3, 4, 6), (3, 2, 2, 6)
    ),
    create_case(
        "conv_kernel_gradient", lambda x, dy: g.conv_kernel_gradient(x, dy, SAME_WINDOW, 2), (2, 5, 4, 4), (2, 3, 4, 6)
    ),
    *[
        create_case(f"pool {reducer}", lambda x, reducer=reducer: g.pool(x, reducer, SAME_WINDOW), (2, 5, 4, 2))
        for reducer in ("max", "mean")
    ],
    *[
        create_case(
            f"bias, relu and pool {reducer}",
            lambda x, b, reducer=reducer: g.pool(g.relu(x - b), reducer, SAME_WINDOW),
            (2, 5, 4, 2),
            (2,),
        )
        for reducer in ("max", "mean")
    ],
    create_case("bias and pool", lambda x, b: g.pool(x + b, "mean", SAME_WINDOW), (2, 5, 4, 2), (2, 1, 1, 2)),
    create_case("pool after relu", lambda x: g.pool(g.clip(x, 0.625, 0.875), "max", SAME_WINDOW), (2, 5, 4, 2)),
    *[
        create_case(
            f"pool_gradient {reducer}",
            lambda x, dy, reducer=reducer: g.pool_gradient(x, dy, reducer, SAME_WINDOW),
            (2, 5, 4, 2),
            (2, 3, 4, 2),
        )
        for reducer in ("max", "mean")
    ],
    create_case("masked lstm", build_lstm, (2, 4, 12), (3, 12), (2, 3), (2, 3)),
    create_case("masked lstm reversed", lambda *xs: build_lstm(*xs, reverse=True), (2, 4, 12), (3, 12), (2, 3), (2, 3)),
    create_case("gru", build_gru, (2, 4, 9), (3, 9), (9,)),
    create_case("convolution in scan", build_conv_rnn, (2, 3, 7, 2), (2, 2, 2), (2, 7, 2), ()),
    create_case("stacked scans with shared kernel", build_stacked_rnn, (2, 4, 3), (3, 3), (3, 3)),
    create_case(
        "cumulative sum as scan", lambda x: g.scan(lambda s, i: ([s[0] + i[0]], []), [x[:, 0]], [x])[0][0], (2, 3, 2)
    ),
]


def check_gradients(function, arrays):
    rng = np.random.default_rng(1)
    inputs = [g.placeholder(array.shape) for array in arrays]
    output = function(*inputs)
    loss = g.reduce_sum(output * rng.normal(size=output.shape).astype("float32"))
    gradients, _ = compute_gradients(loss, inputs)
    gradients = [
        g.full(x.shape) if gradient is None else gradient for x, gradient in zip(inputs, gradients, strict=True)
    ]
    gradient_arrays = reference_ops.evaluate_graph(g.Graph(inputs, gradients), arrays)
    forward_graph = g.Graph(inputs, [loss])
    for index, array in enumerate(arrays):
        for _ in range(3):
            perturbation = rng.normal(size=array.shape) * 1e-6
            loss_above, loss_below = (
                reference_ops.evaluate_graph(forward_graph, [*arrays[:index], array + step, *arrays[index + 1 :]])[0]
                for step in (perturbation, -perturbation)
            )
            assert np.sum(gradient_arrays[index] * perturbation) * 1e6 == pytest.approx(
                (loss_above - loss_below) / 2e-6, rel=1e-5, abs=1e-6
            )


@pytest.mark.parametrize(("function", "shapes"), CASES)
def test_compute_gradients_each_rule_matches_finite_differences(function, shapes):
    rng = np.random.default_rng(0)
    check_gradients(function, [np.asarray(rng.uniform(0.1, 0.9, shape)) for shape in shapes])


@pytest.mark.parametrize("product", [lambda x: g.reduce(x, "prod", 1), lambda x: g.cumulative_reduce(x, "prod", 1)])
def test_compute_gradients_product_with_zeros_matches_finite_differences(product):
    check_gradients(product, [np.random.default_rng(0).uniform(0.5, 2, ZERO_PATTERN.shape) * ZERO_PATTERN])


def test_gradient_rules_all_ops_and_functions_are_covered():
    ops = set(reference_ops.OPS)
    assert ops | {"placeholder"} == {*GRADIENT_RULES, *NON_DIFFERENTIABLE_OPS, "scan", "result"}
    assert {*g.ELEMENTWISE_FUNCTIONS, "where", "cast"} == {*ELEMENTWISE_GRADIENT_RULES, *NON_DIFFERENTIABLE_FUNCTIONS}


def test_gradient_cases_all_rules_are_exercised():
    outputs = [function(*map(g.placeholder, shapes)) for function, shapes in (case.values for case in CASES)]
    assert {value.op for value in g.topological_sort(outputs)} >= set(GRADIENT_RULES) - {"host"}


def test_compute_gradients_through_stop_gradient_returns_none():
    x = g.placeholder((2,))
    y = g.placeholder((2,))
    (x_gradient, y_gradient), _ = compute_gradients(g.stop_gradient(x) * y, [x, y])
    assert x_gradient is None
    assert y_gradient is not None


def test_compute_gradients_through_host_callback_raises_with_layer_name():
    x = g.placeholder((2,))
    with g.name_scope("bucket"):
        y = g.host_callback(np.sort, [x], (2,), "float32")
    with pytest.raises(UnsupportedError, match="bucket"):
        compute_gradients(y, [x])


def test_compute_gradients_lstm_has_one_scan_per_direction_with_one_matmul_each():
    inputs = [g.placeholder(shape) for shape in [(2, 4, 12), (3, 12), (2, 3), (2, 3)]]
    output = build_lstm(*inputs)
    gradients, auxiliary_outputs = compute_gradients(output, inputs, [output])
    scans = [value for value in g.topological_sort([*gradients, *auxiliary_outputs]) if value.op == "scan"]
    assert [sum(value.op == "matmul" for value in scan.attrs["body"].values) for scan in scans] == [1, 1]
