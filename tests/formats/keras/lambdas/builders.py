"""Builders of models with a Lambda layer, from source that the running Python compiles."""

import base64
import marshal
from pathlib import Path

import h5py

from layerserve.formats import read_model
from layerserve.model import Model
from tests.fixtures import FIXTURE_MODELS_DIRECTORY, FixtureCase, list_fixture_cases
from tests.topologies import build_json_files, build_layer_entry, build_sequential_topology

LAMBDA_CASES_DIRECTORY = FIXTURE_MODELS_DIRECTORY.with_name("lambdas")
LAMBDA_CASES = list_fixture_cases(LAMBDA_CASES_DIRECTORY)


def get_lambda_case(name):
    return FixtureCase(LAMBDA_CASES_DIRECTORY / name)


def read_h5_config(path: Path):
    with h5py.File(path) as file:
        config = file.attrs["model_config"]
        version = file.attrs["keras_version"]
    return tuple(text.decode() if isinstance(text, bytes) else text for text in (config, version))


def compile_function(source, file_name="/src/train.py"):
    """Return the marshalled code of the lambda expression or the def statement in `source`."""
    module = compile(source, file_name, "exec")
    return marshal.dumps(next(constant for constant in module.co_consts if hasattr(constant, "co_code")))


def build_keras2_config(code, **config):
    function = [base64.encodebytes(code).decode(), config.pop("defaults", None), config.pop("closure", None)]
    return {"function": function, "function_type": "lambda", "module": "__main__"} | config


def load_lambda_config(config, shape=(3,), version="2.15.0"):
    topology = build_sequential_topology(shape, build_layer_entry("Lambda", name="f", **config), version=version)
    return Model(read_model(build_json_files(topology)), threads=1)


def load_source(source, shape=(3,), version="2.15.0", **config):
    return load_lambda_config(build_keras2_config(compile_function(source), **config), shape, version)
