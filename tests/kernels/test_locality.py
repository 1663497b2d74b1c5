"""A NaN, an infinity or a no-data value must change only the outputs whose window contains it."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.engine.emitters import winograd
from layerserve.kernels.winograd import IDENTITY_TRANSFORM, WinogradTransform
from tests import reference_ops
from tests.kernels.harness import TOLERANCE, GraphCase, get_kernel_names

OUTLIERS = [np.nan, np.inf, -np.inf, 9.97e36, 1e9, -9999]
F43 = WinogradTransform(4, 3)
F23 = WinogradTransform(2, 3)
F45 = WinogradTransform(4, 5)
# (spatial shape, window size, dilation, padding, channel count, filter count, scheme, epilogue)
WINOGRAD_CASES = [
    ((41,), (3,), 1, "causal", 32, 32, (F43,), "none"),
    ((43,), (3,), 4, "causal", 19, 37, (F43,), "addend"),
    ((45,), (7,), 2, "causal", 16, 70, (F45,), "clip"),
    ((30,), (4,), 1, "valid", 21, 16, (F45,), "none"),
    ((13, 14), (3, 3), 1, "same", 32, 33, (F43, F43), "addend"),
    ((13, 14), (3, 3), 2, "same", 17, 24, (F43, F43), "clip"),
    ((14, 10), (3, 3), 1, "same", 16, 40, (F43, F43), "pool"),
    ((9, 8), (3, 3), 1, "valid", 24, 16, (F23, F23), "none"),
    ((8, 8), (3, 3), 1, "same", 16, 19, (F23, F23), "pool"),
    ((11, 13), (5, 5), 1, "same", 16, 16, (IDENTITY_TRANSFORM, F45), "none"),
    ((17, 5), (7, 1), 1, "same", 16, 16, (F45, IDENTITY_TRANSFORM), "addend"),
    ((5, 7, 9), (3, 3, 3), 1, "same", 16, 20, (IDENTITY_TRANSFORM, F43, F43), "none"),
]


def add_outliers(case, x, value):
    """Write `value` to one item of row 0, one pixel of row 1 and the end of row 2. Later rows are unchanged."""
    x[0][tuple(case.rng.integers(x.shape[1:]))] = value
    x[1][tuple(case.rng.integers(x.shape[1:-1]))] = value
    x[2, x.shape[1] * 3 // 4 :] = value
    return x


def check_locality(case, y, clean_arrays):
    """Compare `y` with the reference. Outputs that the outliers do not affect must keep their ordinary accuracy."""
    graph = g.Graph(case.inputs, [y])
    with np.errstate(all="ignore"):
        (actual,) = case.check_outputs(y)
        (expected,) = reference_ops.evaluate_graph(graph, case.arrays)
    (clean,) = reference_ops.evaluate_graph(graph, clean_arrays)
    is_unaffected = expected == clean
    assert is_unaffected[:3].any()
    assert not is_unaffected.all()
    tolerance = TOLERANCE * np.abs(clean).max()
    np.testing.assert_allclose(actual[is_unaffected], clean[is_unaffected], rtol=0, atol=tolerance)
    return actual


def build_conv(case, x, window, kernel, epilogue):
    y = g.conv(case.add_input(x), kernel, window) + case.create_weight(kernel.shape[-1])
    if epilogue == "addend":
        return y + case.create_weight(*y.shape[1:])
    if epilogue == "pool":
        return g.pool(y, "max", g.Window.from_padding(y.shape[1:-1], (2, 2), (2, 2)))
    return g.relu(y) if epilogue == "clip" else y


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize("case_index", range(len(WINOGRAD_CASES)))
def test_winograd_outlier_changes_only_its_windows_at_any_batch_size(monkeypatch, case_index, value):
    spatial_shape, size, dilation, padding, channel_count, filter_count, scheme, epilogue = WINOGRAD_CASES[case_index]
    monkeypatch.setattr(winograd, "choose_scheme", lambda x: scheme)
    window = g.Window.from_padding(spatial_shape, size, dilations=[dilation] * len(size), padding=padding)
    case = GraphCase(case_index)
    clean = case.sample_normal(4, *spatial_shape, channel_count)
    x = add_outliers(case, clean.copy(), value)
    kernel = case.create_weight(*size, channel_count, filter_count) * 0.1
    case = GraphCase()
    y = build_conv(case, x, window, kernel, epilogue)
    actual = check_locality(case, y, [clean])
    assert "winograd" in get_kernel_names(case, y)

    row_case = GraphCase()
    row_y = build_conv(row_case, x[:1], window, kernel, epilogue)
    executable = Engine(1).compile_graph(g.Graph(row_case.inputs, [row_y]))
    np.testing.assert_array_equal(np.concatenate([executable.run([row[None]])[0] for row in x]), actual)


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_winograd_outlier_with_trained_weights_changes_only_its_windows(monkeypatch, is_transposed, value):
    monkeypatch.setattr(winograd, "choose_scheme", lambda x: (F43, F43))
    case = GraphCase()
    window = g.Window.from_padding((12, 12), (3, 3), padding="same")
    clean = case.sample_normal(4, 12, 12, 19)
    x = case.add_input(add_outliers(case, clean.copy(), value))
    kernel = case.add_input(case.sample_normal(3, 3, 19, 19) / 10)
    y = g.conv_transpose(x, kernel, window, (12, 12)) if is_transposed else g.conv(x, kernel, window)
    check_locality(case, y, [clean, case.arrays[1]])
    assert "winograd" in get_kernel_names(case, y)


@pytest.mark.parametrize("value", OUTLIERS)
def test_winograd_outlier_in_causal_stack_leaves_earlier_steps_unchanged(monkeypatch, value):
    monkeypatch.setattr(winograd, "choose_scheme", lambda x: (F43,))
    case = GraphCase()
    clean = case.sample_normal(4, 150, 16)
    x = clean.copy()
    x[:, 101:] = value
    y = case.add_input(x)
    for dilation in (1, 2, 4, 8, 1, 2, 4, 8):
        window = g.Window.from_padding((150,), (3,), dilations=[dilation], padding="causal")
        y = g.conv(y, case.create_weight(3, 16, 16) / 7, window)
    graph = g.Graph(case.inputs, [y])
    (actual,) = Engine(1).compile_graph(graph).run([x])
    (expected,) = reference_ops.evaluate_graph(graph, [clean])
    np.testing.assert_allclose(actual[:, :101], expected[:, :101], rtol=0, atol=TOLERANCE * np.abs(expected).max())


def test_winograd_uniformly_large_inputs_keep_the_fast_algorithm(monkeypatch):
    monkeypatch.setattr(winograd, "choose_scheme", lambda x: (F43, F43))
    case = GraphCase()
    window = g.Window.from_padding((13, 14), (3, 3), padding="same")
    y = g.conv(case.add_random_input(2, 13, 14, 20), case.create_weight(3, 3, 20, 16) * 0.1, window)
    executable = Engine(1).compile_graph(g.Graph(case.inputs, [y]))
    scale = np.float32(2**30)  # exact, so only a change of algorithm could change the rounding
    np.testing.assert_array_equal(executable.run([case.arrays[0] * scale])[0], executable.run(case.arrays)[0] * scale)


WINDOW = g.Window.from_padding((9, 15), (3, 3), padding="same")
STRIDED_WINDOW = g.Window.from_padding((9, 15), (3, 3), (2, 2), padding="same")
UPSAMPLING_WINDOW = g.Window.from_padding((18, 30), (3, 3), (2, 2), padding="same")
OTHER_OPS = {
    "direct": lambda case, x: g.conv(x, case.create_weight(3, 3, 18, 21), STRIDED_WINDOW),
    "narrow": lambda case, x: g.conv(x, case.create_weight(3, 3, 18, 3), WINDOW),
    "grouped": lambda case, x: g.conv(x, case.create_weight(3, 3, 6, 15), WINDOW, 3),
    "depthwise": lambda case, x: g.conv(x, case.create_weight(3, 3, 1, 18), WINDOW, 18),
    "transposed": lambda case, x: g.conv_transpose(x, case.create_weight(3, 3, 5, 18), UPSAMPLING_WINDOW, (18, 30)),
    "dense": lambda case, x: x @ case.create_weight(18, 21),
    "mean_pool": lambda case, x: g.pool(x, "mean", WINDOW),
    "max_pool": lambda case, x: g.pool(x, "max", STRIDED_WINDOW),
    "cumulative_sum": lambda case, x: g.cumulative_reduce(x, "sum", 1),
    "column_sum": lambda case, x: g.reduce_sum(x, 2),
    "row_sum": lambda case, x: g.reduce_sum(x, 3),
    "softmax": lambda case, x: g.softmax(x),
}


@pytest.mark.parametrize("value", [np.nan, 1e9])
@pytest.mark.parametrize("name", OTHER_OPS)
def test_other_kernels_outlier_changes_only_its_windows(name, value):
    case = GraphCase()
    clean = case.sample_normal(4, 9, 15, 18)
    x = case.add_input(add_outliers(case, clean.copy(), value))
    check_locality(case, OTHER_OPS[name](case, x), [clean])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_resample_zero_weight_does_not_propagate_its_source(value):
    x = g.placeholder((1, 3), "float32")
    y = g.resample(x, 1, np.array([[0, 1], [1, 0], [1, 2], [0, 0]]), np.array([[1, 0], [1, 0], [0.5, 0.5], [0, 0]]))
    (actual,) = Engine(1).compile_graph(g.Graph([x], [y])).run([np.array([[value, 2, 4]], np.float32)])
    np.testing.assert_array_equal(actual, [[value, 2, 3, 0]])
