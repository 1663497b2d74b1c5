import sys

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.engine.workspaces import workspace_pool
from tests.kernels.harness import GraphCase


@pytest.fixture
def softmax_chain():
    """An engine, an executable whose workspace is too large for the stack, and its input arrays."""
    x = g.placeholder((200, 200))
    engine = Engine(1)
    executable = engine.compile_graph(g.Graph([x], [g.softmax(g.softmax(x))]))
    return engine, executable, [np.ones(x.shape, np.float32)]


def test_profile_steps_pooled_workspace_is_released(softmax_chain):
    _, executable, arrays = softmax_chain
    workspace_pool.free_idle_workspaces(sys.maxsize)
    executable.profile_steps(arrays)
    assert workspace_pool.free_idle_workspaces(sys.maxsize) == 4 * executable.workspace_size


def test_profile_steps_plan_is_unchanged(softmax_chain):
    _, executable, arrays = softmax_chain
    encoded_arrays = list(executable.plan._encoder.arrays)
    executable.profile_steps(arrays)
    assert executable.plan._encoder.arrays == encoded_arrays


def test_profile_steps_named_layer_reports_name_time_and_multiply_adds():
    case = GraphCase()
    with g.name_scope("hidden"):
        y = g.tanh(case.add_random_input(8, 30) @ case.create_weight(30, 64))
    gemm, activation = Engine(1).compile_graph(g.Graph(case.inputs, [y])).profile_steps(case.arrays)
    assert (gemm.layer_name, gemm.multiply_adds, activation.multiply_adds) == ("hidden", 8 * 30 * 64, 0)
    assert gemm.seconds > 0
    assert gemm.compute_peak_fraction() > 0
