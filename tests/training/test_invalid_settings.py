"""Compile settings come from files and requests. Any value must give a result or raise a LayerserveError."""

import copy
import random
from contextlib import suppress

import pytest

import layerserve
from tests.training.reference import EVALUATE_SCENARIOS, FIT_SCENARIOS, generate_array, get_model_path

FUZZ_VALUES = [None, True, -1, 0, 1, 2, 0.5, 1e308, 10**400, float("nan"), "", "x", "mse", [], [[]], [0], [9, "x"], {}]
FUZZ_VALUES += [{"class_name": 1}, {"class_name": ""}, {"class_name": "AUC", "config": []}, {"a": "b"}]
MUTATION_COUNT = 60


def iter_entries(node):
    """Yield (container, key) for each entry of the nested lists and dicts in `node`."""
    if not isinstance(node, list | dict):
        return
    for key in range(len(node)) if isinstance(node, list) else node:
        yield node, key
        yield from iter_entries(node[key])


@pytest.mark.parametrize("seed", range(2))
def test_fit_mutated_setting_raises_only_layerserve_errors(seed):
    rng = random.Random(seed)
    for _ in range(MUTATION_COUNT):
        scenario = rng.choice(list((EVALUATE_SCENARIOS | FIT_SCENARIOS).values()))
        model = layerserve.load(get_model_path(rng.choice(scenario.dialects), scenario.model_type))
        options = copy.deepcopy(scenario.compile_settings | scenario.call_options | {"sample_weight": None})
        container, key = rng.choice(list(iter_entries(options)))
        container[key] = copy.deepcopy(rng.choice(FUZZ_VALUES))
        x = generate_array(scenario.model_type, "inputs")
        y = generate_array(scenario.model_type, scenario.target_type)
        with suppress(layerserve.LayerserveError):
            history = model.fit(x, y, **options)
            assert history["loss"], options
            model.export("keras")
