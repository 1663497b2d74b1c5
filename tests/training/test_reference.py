"""Compares evaluate and fit with recorded Keras and tfjs results, for settings that the conformance cases omit."""

import json
from dataclasses import replace

import numpy as np
import pytest

import layerserve
from layerserve.utils.nest import flatten_structure
from tests.fixtures import get_fixture_case
from tests.training.reference import (
    EVALUATE_SCENARIOS,
    EXPECTED_RESULTS_PATH,
    FIT_SCENARIOS,
    LAYER_FAMILIES,
    MODELS_DIRECTORY,
    RESUMED_OPTIMIZERS,
    build_config,
    generate_array,
    generate_scenario_arguments,
    get_model_path,
)

EXPECTED_RESULTS = json.loads(EXPECTED_RESULTS_PATH.read_text())
SCENARIOS = EVALUATE_SCENARIOS | FIT_SCENARIOS


def assert_metrics_close(actual, expected):
    assert set(actual) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


def assert_fit_matches(model, x, y, expected, **options):
    assert_metrics_close(model.fit(x, y, **{"shuffle": False, "batch_size": 5} | options), expected["history"])
    np.testing.assert_allclose(model.predict(x[:3]), expected["predictions"], rtol=1e-4, atol=2e-5)


def assert_resumed_fit_matches(model, name):
    model_type = "deep" if "deep" in name else "linear"
    x = generate_array(model_type, "inputs")
    y = generate_array(model_type, "normal")
    assert_fit_matches(model, x, y, EXPECTED_RESULTS[name])


@pytest.mark.parametrize(
    ("dialect", "name"), [(dialect, name) for name, scenario in SCENARIOS.items() for dialect in scenario.dialects]
)
def test_evaluate_and_fit_scenario_matches_framework(dialect, name):
    scenario = SCENARIOS[name]
    expected = EXPECTED_RESULTS[f"{dialect} {name}"]
    model = layerserve.load(get_model_path(dialect, scenario.model_type))
    model.compile(**scenario.compile_settings)
    x, y, options = generate_scenario_arguments(scenario)
    if name in EVALUATE_SCENARIOS:
        assert_metrics_close(model.evaluate(x, y, **options), expected["results"])
    assert_fit_matches(model, x, y, expected, **options)


@pytest.mark.parametrize("name", RESUMED_OPTIMIZERS)
def test_fit_saved_optimizer_state_resumes(name):
    assert_resumed_fit_matches(layerserve.load(MODELS_DIRECTORY / name), name)


def test_fit_early_keras2_optimizer_state_resumes():
    """Early Keras 2 versions saved no iteration count, and sorted the slots by weight name."""
    name = "keras2-legacy-rmsprop.h5"
    spec = layerserve.load(MODELS_DIRECTORY / name).spec
    _, *slots = spec.optimizer_state.values()
    state = dict(sorted(zip([weight.name for weight in spec.network.list_weights()], slots, strict=True)))
    assert_resumed_fit_matches(layerserve.Model(replace(spec, optimizer_state=state)), name)


@pytest.mark.parametrize("name", LAYER_FAMILIES)
def test_fit_layer_family_matches_keras(name):
    case = get_fixture_case(name)
    model = layerserve.load(case.path)
    optimizer = build_config("SGD", learning_rate=0.1, global_clipnorm=1.0)
    history = model.fit(case.inputs, [0 * y for y in case.outputs], shuffle=False, loss="mse", optimizer=optimizer)
    last_values = np.concatenate([y.ravel()[-3:] for y in flatten_structure(model.predict(case.inputs))])
    np.testing.assert_allclose(history["loss"], EXPECTED_RESULTS[name]["loss"], rtol=1e-4)
    np.testing.assert_allclose(last_values, EXPECTED_RESULTS[name]["last_values"], rtol=1e-4, atol=2e-5)
