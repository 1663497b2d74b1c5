"""Evaluation of shape arithmetic while a model is lowered."""

import pytest

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.layers.framework_ops.indexing import gather, take
from layerserve.layers.framework_ops.static import build_shape_value, evaluate_static

IMAGES = g.placeholder((2, 6, 4), "float32")


def test_evaluate_static_shape_arithmetic_returns_python_integers():
    assert evaluate_static([build_shape_value(IMAGES)[::-1] * 2, g.reduce(build_shape_value(IMAGES), "prod")]) == [
        [8, 12, 4],
        48,
    ]


def test_evaluate_static_size_of_scalar_returns_one():
    assert evaluate_static(g.reduce(build_shape_value(g.placeholder((), "float32")), "prod")) == 1


def test_evaluate_static_negative_take_index_counts_from_end():
    assert evaluate_static(take(build_shape_value(IMAGES), g.constant(-1, "int32"))) == 4


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (g.reduce_sum(IMAGES), "not from the data"),
        (g.softmax(g.cast(build_shape_value(IMAGES), "float32")), "softmax is not supported"),
        (g.gather(build_shape_value(IMAGES), g.constant([3], "int32")), "invalid index"),
        (gather(build_shape_value(IMAGES), g.constant(-1, "int32")), "invalid index"),
    ],
    ids=["data_dependent", "unsupported_op", "index_out_of_range", "negative_gather_index"],
)
def test_evaluate_static_invalid_value_raises_shape_error(value, message):
    with pytest.raises(ShapeError, match=message):
        evaluate_static(value)
