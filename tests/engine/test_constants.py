import weakref

import numpy as np

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.spec import Weight
from tests.kernels.harness import GraphCase


def test_constant_cache_several_plans_share_weights_until_engine_is_deleted():
    weight = Weight("kernel", np.ones((500, 500), np.float32))

    def build_graph(shapes):
        x = g.placeholder(shapes[0])
        return g.Graph([x], [x @ (g.parameter(weight) * 2.0)])

    engine = Engine(1)
    runner = engine.create_runner(build_graph)
    for row_count in range(1, 9):
        assert (runner.run([np.ones((row_count, 500), np.float32)])[0] == 1000).all()
    assert weight.array.nbytes <= engine.nbytes < 1.2 * weight.array.nbytes
    cache_reference = weakref.ref(engine._compiler.constants)
    del engine, runner
    assert cache_reference() is None


def test_constant_cache_ops_missing_from_interpreter_run_on_kernels():
    case = GraphCase()
    case.check_outputs(case.add_random_input(3, 20) * g.softmax(g.sigmoid(case.create_weight(3, 20))))
