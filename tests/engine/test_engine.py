import numpy as np
import pytest

from layerserve.engine import Engine
from layerserve.engine.emitters import elementwise
from layerserve.jit.compiler import CompiledFunction, EntryPoint
from tests.engine.models import MODEL_NAMES, create_builder, create_sequential_model


@pytest.fixture
def kernel_names(monkeypatch):
    """The sets of the names of the functions that were used, and of those that were precompiled."""
    used_names = set()
    precompiled_names = set()

    def record_calls(class_, method_name, names):
        method = getattr(class_, method_name)
        monkeypatch.setattr(class_, method_name, lambda self: names.add(self.name) or method(self))

    record_calls(CompiledFunction, "load_code", used_names)
    record_calls(EntryPoint, "__call__", used_names)
    record_calls(CompiledFunction, "precompile", precompiled_names)
    elementwise._plan_loop_nest.cache_clear()
    return used_names, precompiled_names


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_precompile_batch_kernels_any_row_count_needs_no_other_kernel(kernel_names, model_name):
    used_names, precompiled_names = kernel_names
    builder = create_builder(model_name)
    engine = Engine(2)
    runner = engine.create_runner(builder)
    runner.get_executable((builder.generate_input(1).shape,))
    engine.precompile_batch_kernels()
    available_names = used_names | precompiled_names
    for row_count in (1, 2, 3, 13, 64, 500):
        x = builder.generate_input(row_count)
        assert runner.get_native_call(x)(x) is not None
    assert used_names <= available_names


def test_model_warm_two_rows_need_no_other_kernel(kernel_names):
    used_names, precompiled_names = kernel_names
    model = create_sequential_model([5], "float32", ("Dense", {"units": 40}))
    model.warm()
    available_names = used_names | precompiled_names
    model.predict(np.ones((2, 5), np.float32))
    assert any(name.endswith("_tile") for name in used_names)
    assert used_names <= available_names
