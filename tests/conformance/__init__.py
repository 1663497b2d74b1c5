"""Conformance cases: models saved by Keras and tfjs, with the outputs that those frameworks compute.

The cases in tests/fixtures always run, as do those in each directory of the path list LAYERSERVE_CASES. That list
defaults to the subdirectories `generated` and `public` of LAYERSERVE_EXTERNAL_CASES, an optional directory of large and
published models.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures import list_fixture_cases

EXTERNAL_CASES_DIRECTORY = Path(os.environ.get("LAYERSERVE_EXTERNAL_CASES", Path(__file__).parent / "external"))
_CASE_DIRECTORIES = os.environ.get(
    "LAYERSERVE_CASES", f"{EXTERNAL_CASES_DIRECTORY / 'generated'}{os.pathsep}{EXTERNAL_CASES_DIRECTORY / 'public'}"
)

FIXTURE_CASES = list_fixture_cases()
EXTERNAL_CASES = [
    case for directory in _CASE_DIRECTORIES.split(os.pathsep) if directory for case in list_fixture_cases(directory)
]

# The maximum error, as a fraction of the largest expected magnitude. float32 rounding grows with depth and with each
# training step. The frameworks round the activations of a mixed-precision model to float16 (1e-3) after every layer.
TOLERANCES = {"small": 1e-4, "deep": 5e-4, "trained": 2e-3, "mixed precision": 5e-3}


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.directory.parent.name}/{case.name}")


def get_tolerance(case):
    if "mixed-precision" in case.name:
        return TOLERANCES["mixed precision"]
    return TOLERANCES["deep" if "source" in case.metadata else "small"]


def assert_arrays_close(actual, expected, tolerance, description=""):
    """Assert that floats differ by at most `tolerance` times the largest expected magnitude, and others not at all."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, description
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=description)
        return
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max_magnitude + 1e-6, err_msg=description)
    if ((expected > 0) & (expected <= 1)).all():  # small probabilities also need a small relative error
        np.testing.assert_allclose(actual, expected, rtol=0.05, atol=1e-6, err_msg=description)


def assert_predictions_close(model, inputs, expected_outputs, tolerance):
    outputs, _ = model.compiled.run_batches(model.compiled.validate_input_arrays(inputs))
    for output_spec, actual, expected in zip(model.outputs, outputs, expected_outputs, strict=True):
        assert_arrays_close(actual, expected, tolerance, f"output {output_spec.name}")
