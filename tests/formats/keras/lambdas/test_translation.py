"""Functions that the running Python compiles: their results, their rejections, and the objects of plugins."""

import base64
import contextlib
import json
import random
import struct

import numpy as np
import pytest

import layerserve
from layerserve import graph as g
from layerserve.errors import LimitError, ModelError, UnsupportedError
from layerserve.layers.lambdas.names import PLUGIN_CONSTANTS, PLUGIN_FUNCTIONS
from tests.conformance import TOLERANCES, assert_arrays_close
from tests.formats.keras.lambdas.builders import (
    LAMBDA_CASES,
    build_keras2_config,
    compile_function,
    load_lambda_config,
    load_source,
    read_h5_config,
)
from tests.topologies import compute_reference_outputs

X = np.array([[1, -2, 3], [0.5, 4, -6]], np.float32)
# In these templates, {0} and {1} are tensors of one shape, and {2} is a number. np stands for a NumPy-like module.
EXPRESSION_TEMPLATES = (
    *("{0} + {1}", "{0} - {2}", "{2} - {0}", "{0} * {1}", "{2} * {0}", "{0} / (abs({1}) + 1)", "-{0}", "+{0}"),
    *("np.tanh({0}) ** 2", "{0}[:, ::-1]", "{0}[..., None][..., 0]", "{0}[:, 1:2] + {1}", "({0}, {1})[-1]"),
    *("np.maximum({0}, {2})", "np.where(x > {2}, {0}, {1})", "{0} + np.mean({1}, axis=-1, keepdims=True)"),
    *("np.concatenate([{0}[:, 2:], {1}[:, :2]], 1)", "np.stack(*[[{0}, {1}]], **{{'axis': 1}})[:, 1]"),
    *("np.swapaxes(np.transpose({0}, (0, 2, 1)), 1, 2)", "{0} / x.shape[-1]", "np.clip({0}, -1, {2} + 9)"),
)


@pytest.fixture(autouse=True)
def clear_plugin_objects():
    yield
    PLUGIN_FUNCTIONS.clear()
    PLUGIN_CONSTANTS.clear()


def generate_expression(rng, variables, depth):
    if depth == 0:
        return rng.choice(variables)
    operands = [f"({generate_expression(rng, variables, rng.randrange(depth))})" for _ in range(2)]
    return rng.choice(EXPRESSION_TEMPLATES).format(*operands, rng.choice([2, -1, 0.37, 300, 1e-3]))


def generate_function(rng):
    lines = ["def function(x):"]
    variables = ["x"]
    for index in range(rng.randrange(4)):
        first, second = (generate_expression(rng, variables, 2) for _ in range(2))
        variables.append(f"v{index}")
        lines.append(
            rng.choice([f"v{index} = {first}", f"v{index}, x = {first}, x", f"_, v{index} = [{first}, {second}]"])
        )
    return "\n    ".join([*lines, f"return {generate_expression(rng, variables, 3)}"])


@pytest.mark.parametrize("seed", range(4))
def test_translation_random_function_matches_numpy(seed):
    rng = random.Random(seed)
    x = np.random.default_rng(seed).normal(size=(2, 4, 3)).astype(np.float32)
    for _ in range(50):
        source = generate_function(rng)
        namespace = {"np": np}
        exec(source, namespace)
        (actual,) = compute_reference_outputs(load_source(source, x.shape[1:]).spec, x)
        assert_arrays_close(actual, namespace["function"](x), TOLERANCES["small"], source)


def list_saved_code(case):
    config, _ = read_h5_config(case.path)
    functions = [layer["config"].get("function") for layer in json.loads(config)["config"]["layers"]]
    texts = [
        function[0] if isinstance(function, list) else function["config"]["code"] for function in functions if function
    ]
    return [text.encode("latin-1") if text.startswith("\xe3") else base64.b64decode(text) for text in texts]


@pytest.mark.parametrize("seed", range(4))
def test_translation_mutated_bytecode_loads_or_raises_model_error(seed):
    rng = random.Random(seed)
    cases = [
        case for case in LAMBDA_CASES if case.path.suffix == ".h5" and case.name.startswith(("python", "keras2-f"))
    ]
    originals = [code for case in cases for code in list_saved_code(case)]
    loaded_count = 0
    for _ in range(300):
        code = bytearray(rng.choice(originals))
        for _ in range(rng.choice([1, 1, 2, 5])):
            index = rng.randrange(len(code))
            replacement = rng.choice([[rng.randrange(256)], [code[index] ^ 1], [rng.randrange(8)], [0x2F], []])
            code[index : index + 1] = replacement
        with contextlib.suppress(ModelError, LimitError):
            load_lambda_config(build_keras2_config(bytes(code)), (4, 6))
            loaded_count += 1
    assert 10 < loaded_count < 200


@pytest.mark.parametrize(
    ("source", "fragment"),
    [
        ("lambda x: x * scale", "the global name 'scale'"),
        ("lambda x: x * k", "the global name 'k'"),
        ("lambda x: preprocess_input(x)", "the global name 'preprocess_input'"),
        ("lambda x: vgg16.preprocess_input(x)", "the global name 'vgg16'"),
        ("lambda x: eval('x')", "the global name 'eval'"),
        ("lambda x: __import__('os')", "the global name '__import__'"),
        ("def f(x):\n import os\n return os.getcwd()", "the function os.getcwd"),
        ("def f(x):\n from . import tf\n return x", "a relative import"),
        ("lambda x: np.load('weights.npy')", "the function np.load"),
        ("lambda x: tf.signal.fft(x)", "the function tf.signal.fft"),
        ("lambda x: x.__class__", "the attribute '__class__' of a tensor"),
        ("lambda x: x if x.shape[1] else -x", "a condition"),
        ("lambda x: tf.stack([x[:, i] for i in (1, 2)])", "a comprehension"),
        ("lambda x: tf.map_fn(lambda y: y, x)", "a nested function"),
        ("def f(x):\n for _ in (1, 2):\n  x = x + 1\n return x", "a loop"),
        ("def f(x):\n try:\n  return -x\n except ValueError:\n  return x", "try"),
        ("def f(x):\n x[0] = 1\n return x", "an assignment to an item"),
        ("def f(x):\n a = b = [x]\n a += [x]\n return b", "the operator += on a list"),
        ("lambda x: x[:, [0, 1]]", "indexing with a list"),
        ("lambda x: x * 1j", "complex constant"),
        ("lambda x: tf.image.resize(x[..., None, None], (2, 2), preserve_aspect_ratio=True)", "preserve_aspect_ratio"),
    ],
)
def test_load_unsupported_code_names_layer_and_cause(source, fragment):
    with pytest.raises(UnsupportedError, match='layer "f"') as error:
        load_source(source)
    assert fragment in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lambda x: tf.reshape(x, (-1, 5))", "tf.reshape: "),
        ("lambda x: K.squeeze(x)", "keras.backend.squeeze: "),
        ("lambda x, scale: x * scale", "missing a required argument: 'scale'"),
        ("lambda x: 3", "expected the function to return tensors, got int"),
        ("def f(x):\n a, b, c = x.shape\n return x", "expected 3 values, got 2"),
        ("lambda x: x * x.shape[1] ** 100000", "exceeds 64 bits"),
        ("lambda x: np.array([1] * 999)[:, None] * np.array([1] * 999)", "65,536"),
    ],
)
def test_load_invalid_code_raises_model_error(source, message):
    with pytest.raises(ModelError, match=f'layer "f".*{message}'):
        load_source(source)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n a = [x]\n" + " a = [a, a, a, a]\n" * 30 + " return a",
        "lambda x: [x] * 1000000000",
        "lambda x: x + len(range(1000000000))",
    ],
)
def test_load_exponential_program_raises_limit_error(source):
    with pytest.raises(LimitError, match="too large"):
        load_source(source)


@pytest.mark.parametrize("text", ["", "4wEA", "Y" * 100_000])
def test_load_corrupt_code_names_layer(text):
    with pytest.raises(UnsupportedError, match=r'layer "f".*its bytecode'):
        load_lambda_config({"function": [text, None, None], "function_type": "lambda"})


def load_windows_source(source, version="2.15.0"):
    code = compile_function(source, "C:\\models\\train.py").replace(b"\\", b"/")
    return load_lambda_config(build_keras2_config(code), version=version)


@pytest.mark.parametrize("constant", [92, 47, 112.0, 15.5, struct.unpack("<d", b"\x11\x22\x33\x44\x55\\\xf1?")[0]])
def test_load_windows_constant_with_two_readings_is_rejected(constant):
    with pytest.raises(UnsupportedError, match="more than one reading"):
        load_windows_source(f"lambda x: x * {constant}")
    assert_arrays_close(load_source(f"lambda x: x * {constant}").predict(X), X * constant, 1e-6)


@pytest.mark.parametrize("constant", [0.456, 0.11, 1.085])
def test_load_windows_float_with_one_decimal_reading_is_restored(constant):
    assert set(struct.pack("<d", constant)) & set(b"/\\")
    assert_arrays_close(load_windows_source(f"lambda x: x * {constant}").predict(X), X * constant, 1e-7)


def test_load_windows_constant_from_keras_3_13_is_unaltered():
    assert_arrays_close(load_windows_source("lambda x: x * 47", "3.13.0").predict(X), X * 47, 1e-6)


@pytest.mark.parametrize(
    "source", ["lambda x: tf.image.resize(x[..., None, None], (5, 2))", "lambda x: K.cast(x == 0, 'float32')"]
)
def test_load_version_dependent_code_of_unknown_tensorflow_is_rejected(source):
    with pytest.raises(UnsupportedError, match="TensorFlow 1"):
        load_source(source, version="2.2.4-tf")


@pytest.mark.parametrize(
    "config",
    [
        {"function": {"module": "__main__", "class_name": "function", "config": "preprocess_input"}},
        {"function": {"module": "builtins", "class_name": "function", "config": "Custom>preprocess_input"}},
        {"function": "preprocess_input", "function_type": "function"},
        build_keras2_config(compile_function("def preprocess_input(x, scale): return x if scale else -x")),
    ],
)
def test_load_function_by_bare_name_requires_plugin(config):
    config = config | {"arguments": {"scale": 3}}
    with pytest.raises(UnsupportedError, match=r"lambda_function\('preprocess_input'\).*--plugin"):
        load_lambda_config(config)
    layerserve.lambda_function("preprocess_input")(lambda layer, x, scale: g.absolute(x) * scale)
    assert_arrays_close(load_lambda_config(config).predict(X), np.abs(X) * 3, 1e-6)


def test_load_translatable_code_takes_precedence_over_plugin_of_its_name():
    layerserve.lambda_function("distance")(lambda layer, x: x * 0.0)
    assert_arrays_close(load_source("def distance(x): return x * x").predict(X), X * X, 1e-6)


def test_load_plugin_globals_are_visible_to_code():
    layerserve.register_lambda_constants(scale=2, offsets=np.arange(3))
    layerserve.lambda_function("shift")(lambda layer, x, amount: x + amount)
    model = load_source("lambda x: shift(x * scale, amount=1.5) - offsets")
    assert_arrays_close(model.predict(X), X * 2 + 1.5 - np.arange(3), 1e-6)
    with pytest.raises(UnsupportedError, match=r'layer "f" \(Lambda\): its function uses a mask, a plugin'):
        model.export("keras")


def test_predict_dropout_and_uniform_numbers_have_their_distributions():
    x = np.ones((4000, 3), np.float32)
    dropped = load_source("lambda x: K.dropout(x, 0.25)").predict(x)
    assert np.unique(dropped).tolist() == pytest.approx([0, 4 / 3])
    assert abs((dropped == 0).mean() - 0.25) < 0.025
    samples = load_source("lambda x: x * K.random_uniform(K.shape(x), 2, 4)").predict(x)
    assert 2 <= samples.min() < 2.01 < 3.99 < samples.max() <= 4
