"""Each way of storing a graph gives the outputs of TensorFlow or tfjs, and mutated files fail only with our errors."""

import numpy as np
import pytest

import layerserve
from tests.formats.tensorflow.graph_files import GRAPH_CASES
from tests.soak import model_fuzzing


@pytest.mark.parametrize("case", GRAPH_CASES, ids=lambda case: case.name)
def test_load_graph_directory_predicts_recorded_outputs(case):
    outputs = layerserve.load(case.directory).predict(dict(zip(case.metadata["inputs"], case.inputs, strict=True)))
    outputs = outputs if len(case.outputs) > 1 else [outputs]
    for actual, expected in zip(outputs, case.outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_load_mutated_models_raises_only_layerserve_errors(tmp_path):
    outcome_counts = model_fuzzing.run_soak_test(tmp_path, file_count=100)["outcome_counts"]
    assert min(outcome_counts[outcome] for outcome in ("unreadable", "rejected", "predicted")) > 0
