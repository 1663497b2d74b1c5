import pickle

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import ShapeError
from tests.engine.models import create_builder

LAYOUT_CONVERSIONS = {
    "fortran_order": np.asfortranarray,
    "float64": lambda x: x.astype(np.float64),
    "big_endian": lambda x: x.astype(">f4"),
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    "subclass": np.ma.array,
}


@pytest.fixture
def tabular_case():
    """A runner, an input and its output."""
    builder = create_builder("tabular")
    x = builder.generate_input(5)
    runner = Engine(1).create_runner(builder)
    return runner, x, runner.run([x])[0]


@pytest.mark.parametrize("convert_layout", LAYOUT_CONVERSIONS.values(), ids=LAYOUT_CONVERSIONS)
def test_run_any_input_layout_gives_same_output(tabular_case, convert_layout):
    runner, x, expected = tabular_case
    np.testing.assert_array_equal(runner.run([convert_layout(x)])[0], expected)


def test_run_wrong_array_shape_or_count_raises_shape_error(tabular_case):
    runner, x, expected = tabular_case
    executable = runner.get_executable((x.shape,))
    for arrays, out in (([x[:4]], None), ([x.ravel()], None), ([], None), ([x, x], None), ([x], [expected[:4]])):
        with pytest.raises(ShapeError):
            executable.run(arrays, out)


def test_run_outputs_share_no_memory_with_inputs_or_later_runs(tabular_case):
    runner, x, output = tabular_case
    expected = output.copy()
    runner.run([-x])
    np.testing.assert_array_equal(output, expected)
    source = g.placeholder((3,))
    (identity_output,) = Engine(1).compile_graph(g.Graph([source], [source])).run([x[0, :3]])
    assert not np.shares_memory(identity_output, x)
