"""An op node or a preprocessing layer with an invalid argument returns a result or raises a LayerserveError."""

import os
import random
from contextlib import suppress
from dataclasses import replace

import pytest

import layerserve
from layerserve.errors import LayerserveError
from layerserve.model import Model, editing
from layerserve.spec import CallSpec
from tests.conformance import FIXTURE_CASES

ITERATION_COUNT = int(os.environ.get("LAYERSERVE_FUZZ_ITERATIONS", "12"))
CASE_NAME_PATTERNS = ("-op-", "resizing", "numbers", "lookups", "hashing", "-text", "spectrograms")
INVALID_VALUES = [
    None,
    True,
    0,
    -1,
    7,
    2**31,
    1.5,
    float("nan"),
    "",
    "x",
    [],
    [0],
    [1.5],
    [-1, -1],
    [[1, 2]],
    ["x"],
    {},
]


def corrupt_one_argument(layer, rng):
    (call,) = layer.calls
    invalid_value = rng.choice(INVALID_VALUES)
    args = list(call.args)
    kwargs = dict(call.kwargs)
    config = dict(layer.config)
    locations = [(args, index) for index in range(1, len(args))]
    locations += [(options, key) for options in (kwargs, config) for key in options]
    container, key = rng.choice(locations or [(args, 0)])
    container[key] = invalid_value
    return replace(layer, config=config, calls=[CallSpec(tuple(args), kwargs)])


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in FIXTURE_CASES
        if any(pattern in case.name for pattern in CASE_NAME_PATTERNS) and "classifier" not in case.name
    ],
    ids=lambda case: case.name,
)
def test_layer_invalid_argument_returns_result_or_raises_layerserve_error(case):
    spec = layerserve.load(case.path, threads=1).spec
    rng = random.Random(case.name)
    inputs = dict(zip(spec.network.inputs, case.inputs, strict=True))
    for _ in range(ITERATION_COUNT):
        network = editing._prune_to_outputs(spec.network, [output := rng.choice(list(spec.network.outputs.values()))])
        layers = [corrupt_one_argument(layer, rng) if layer.name == output.layer else layer for layer in network.layers]
        with suppress(LayerserveError):
            model = Model(replace(spec, network=replace(network, layers=layers)), threads=1, max_workspace=2**26)
            y = model.predict({name: inputs[name] for name in network.inputs})
            assert y.ndim == len(model.outputs[0].shape)
