import gc
import sys

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine, native_call
from tests.engine.models import MODEL_NAMES, create_builder


@pytest.mark.parametrize(
    ("constant_name", "wrong_value", "field"),
    [
        ("TUPLE_HEADER_BYTES", tuple.__basicsize__ + 8, "tuple items"),
        ("OBJECT_TYPE", 0, "ndarray type"),
        ("ARRAY_DATA", 1, "ndarray data"),
        ("ARRAY_RANK", 4, "ndarray rank"),
        ("ARRAY_SHAPE", 3, "ndarray shape"),
        ("ARRAY_DTYPE", 4, "ndarray dtype"),
        ("ARRAY_FLAGS", 1, "ndarray flags"),
        ("ARRAY_FLAGS", 1000, "ndarray"),
        ("WRITABLE_FLAG", 0x800, "ndarray flags"),
    ],
)
def test_compile_graph_unexpected_object_layout_raises_runtime_error(monkeypatch, constant_name, wrong_value, field):
    monkeypatch.setattr(native_call, constant_name, wrong_value)
    native_call.check_object_layouts.cache_clear()
    x = g.placeholder((3,))
    with pytest.raises(RuntimeError, match=f"unexpected memory layout of {field}$"):
        Engine(1).compile_graph(g.Graph([x], [x]))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_native_call_matching_array_returns_output_and_others_return_none(model_name):
    builder = create_builder(model_name)
    x = builder.generate_input(1)
    runner = Engine(1).create_runner(builder)
    call_model = runner.get_native_call(x)
    (expected,) = runner.run([x])
    del runner
    gc.collect()
    np.testing.assert_array_equal(call_model(x), expected)
    assert sys.getrefcount(result := call_model(x)) <= 3
    assert result.flags.owndata
    for argument in (x.tolist(), None, 1.5, x[0], builder.generate_input(2), x.astype(np.float16)):
        assert call_model(argument) is None
