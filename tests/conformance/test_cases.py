"""Predict, evaluate and fit on every conformance case, compared with the framework that saved it."""

import pytest

from layerserve.errors import ModelError
from layerserve.formats import read_model
from layerserve.model import Model
from tests.conformance import (
    EXTERNAL_CASES,
    FIXTURE_CASES,
    TOLERANCES,
    assert_arrays_close,
    assert_predictions_close,
    get_tolerance,
    parametrize_cases,
)

CASES = FIXTURE_CASES + EXTERNAL_CASES


def unwrap_single_array(arrays):
    return arrays[0] if len(arrays) == 1 else arrays


def assert_tensor_names(specs, names):
    """Compare names only if they are distinct and there are several.

    The frameworks generate a name for a single tensor, and repeat a layer's name for each of its outputs.
    """
    assert len(specs) == len(names)
    if len(set(names)) == len(names) > 1:
        assert [spec.name for spec in specs] == names


@parametrize_cases([case for case in CASES if "refuse" not in case.metadata])
def test_model_supported_case_matches_framework(case):
    facts = case.metadata
    tolerance = get_tolerance(case)
    model = Model(read_model(case.files), threads=1)
    assert_tensor_names(model.inputs, facts["inputs"])
    assert_tensor_names(model.outputs, facts["outputs"])
    if "preprocessing" not in facts.get("tags", []):  # Keras counts lookup table state inconsistently
        assert model.describe()["params"] == facts["params"]
    for _ in range(2):  # the second call checks that the first retains no state
        assert_predictions_close(model, case.inputs, case.outputs, tolerance)

    data = unwrap_single_array(case.inputs), unwrap_single_array(case.targets), next(iter(case.load_arrays("w")), None)
    if "evaluate" in facts:
        options = dict(facts["evaluate"])
        expected = options.pop("expected")
        results = model.evaluate(*data, **options)
        for name, value in expected.items():
            assert_arrays_close(results[name], value, tolerance, name)
    if "fit" in facts:
        options = dict(facts["fit"])
        expected = options.pop("history")
        assert_arrays_close(
            model.fit(*data, **options)["loss"], expected["loss"], TOLERANCES["trained"], "loss history"
        )
        assert_predictions_close(model, case.inputs, case.load_arrays("f"), TOLERANCES["trained"])


@parametrize_cases([case for case in CASES if "refuse" in case.metadata])
def test_model_unsupported_case_raises_error_with_reason(case):
    with pytest.raises(ModelError) as error_info:
        Model(read_model(case.files))
    assert case.metadata["refuse"].lower() in str(error_info.value).lower()
