import numpy as np
import pytest

from layerserve import graph as g
from layerserve.graph import interpreter


@pytest.mark.parametrize(("reducer", "identity"), [("sum", 0), ("prod", 1)])
def test_evaluate_op_empty_reduction_returns_identity(reducer, identity):
    x = g.reduce(g.placeholder((0,), "int32"), reducer, keep_dims=True)
    assert interpreter.can_evaluate(x)
    result = interpreter.evaluate_op(x, np.zeros(0, np.int32))
    np.testing.assert_array_equal(result, np.array([identity], np.int32), strict=True)


def test_can_evaluate_op_missing_from_numpy_returns_false():
    assert not interpreter.can_evaluate(g.sigmoid(g.placeholder((2,))))
