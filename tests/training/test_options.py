"""The options of compile, evaluate and fit, and their agreement across Python, HTTP and the command line."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

from layerserve import InputError, Model
from layerserve.api.management.training import FitRequest, TrainOnBatchRequest
from layerserve.api.v1.evaluate import EvaluateRequest
from layerserve.cli import training as commands
from layerserve.training.options import (
    CompileOptions,
    EvaluateOptions,
    FitOptions,
    TrainOnBatchOptions,
    get_option_specs,
)

NON_OPTION_PARAMETERS = {"self", "x", "y", "sample_weight", "validation_data", "callbacks", "verbose"}


def get_defaults(options_class):
    return {name: spec.default for name, spec in get_option_specs(options_class).items()}


@pytest.mark.parametrize(
    ("method", "options_class"),
    [(Model.compile, CompileOptions), (Model.evaluate, EvaluateOptions), (Model.fit, FitOptions)],
)
def test_model_method_keywords_match_options(method, options_class):
    parameters = inspect.signature(method).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name not in NON_OPTION_PARAMETERS}
    assert defaults == get_defaults(options_class)


@pytest.mark.parametrize(
    ("schema", "options_class"),
    [(EvaluateRequest, EvaluateOptions), (FitRequest, FitOptions), (TrainOnBatchRequest, TrainOnBatchOptions)],
)
def test_request_schema_includes_every_option(schema, options_class):
    expected = get_defaults(options_class)
    assert {name: schema.model_fields[name].default for name in expected} == expected


@pytest.mark.parametrize(
    ("command", "options_class"), [(commands.evaluate, EvaluateOptions), (commands.fit, FitOptions)]
)
def test_command_has_flag_for_every_option(command, options_class):
    assert get_option_specs(options_class).keys() <= {parameter.name for parameter in command.params}


def test_options_import_excludes_numpy_and_pydantic():
    script = "import sys, layerserve.training.options; assert not {'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_numpy_scalars_become_builtin_types():
    options = FitOptions(epochs=np.int64(3), batch_size=8.0, validation_split=np.float32(0.5), shuffle=np.False_)
    values = [options.epochs, options.batch_size, options.validation_split, options.shuffle]
    assert values == [3, 8, 0.5, False]
    assert list(map(type, values)) == [int, int, float, bool]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", 0),
        ("epochs", 1.5),
        ("epochs", True),
        ("epochs", "3"),
        ("batch_size", 2**31),
        ("steps_per_epoch", float("inf")),
        ("seed", -1),
        ("validation_split", 1),
        ("validation_split", float("nan")),
    ],
)
def test_options_invalid_value_raises_input_error(name, value):
    with pytest.raises(InputError, match=f"expected {name} to be .* got {value!r}"):
        FitOptions(**{name: value})
