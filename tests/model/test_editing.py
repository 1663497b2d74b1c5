import json

import numpy as np
import pytest

import layerserve
from layerserve.errors import InputError, ModelError
from layerserve.model import Model
from tests.conformance import (
    FIXTURE_CASES,
    assert_arrays_close,
    assert_predictions_close,
    get_tolerance,
    parametrize_cases,
)
from tests.fixtures import get_fixture_case

parametrize_dialects = pytest.mark.parametrize("dialect", ["tfjs", "keras2", "keras3"])


def load_fixture_model(name):
    return layerserve.load(get_fixture_case(name).path, threads=1)


def build_layer_config(class_name, **config):
    return {"class_name": class_name, "config": config}


def get_layer_names(model):
    return [entry["name"] for entry in model.describe()["layers"] if entry["class_name"] != "InputLayer"]


@parametrize_dialects
def test_pop_and_add_with_original_weights_matches_framework(dialect):
    case = get_fixture_case(f"{dialect}-mlp")
    model = load_fixture_model(f"{dialect}-mlp")
    weights = model.get_weights()
    model.pop()
    assert_arrays_close(model.predict(case.inputs[0]), np.maximum(case.inputs[0] @ weights[0] + weights[1], 0), 1e-5)
    model.add(build_layer_config("Dense", units=3, activation="softmax"))
    assert not np.allclose(model.predict(case.inputs[0]), case.outputs[0], atol=0.01)
    model.set_weights(weights)
    assert_predictions_close(model, case.inputs, case.outputs, 1e-4)


@pytest.mark.parametrize(("dialect", "slope"), [("tfjs", 1 / 5), ("keras2", 1 / 5), ("keras3", 1 / 6)])
def test_add_uses_dialect_of_model(dialect, slope):
    case = get_fixture_case(f"{dialect}-mlp")
    model = load_fixture_model(f"{dialect}-mlp")
    model.add(build_layer_config("Activation", activation="hard_sigmoid"))
    assert_arrays_close(model.predict(case.inputs[0]), case.outputs[0] * slope + 0.5, 1e-4)


def test_add_twice_assigns_distinct_names_and_weights():
    model = load_fixture_model("keras3-mlp")
    for _ in range(2):
        model.add(build_layer_config("Dense", units=3))
    assert get_layer_names(model) == ["hidden", "classes", "dense", "dense_1"]
    assert not np.array_equal(model.get_weights()[4], model.get_weights()[6])


@pytest.mark.parametrize(
    ("name", "layer_config", "message"),
    [
        ("keras3-conv-lstm", build_layer_config("Conv2D", filters=1, kernel_size=9), "conv2d.*negative dimension"),
        ("keras3-conv-lstm", build_layer_config("MaxPooling2D", pool_size=4), "negative dimension"),
        ("tfjs-stateful", build_layer_config("LSTM", units=2, return_state=True), "has 3 outputs"),
        ("keras3-two-inputs", build_layer_config("Dense", units=2), r"several outputs \(kind, similarity\)"),
        ("keras3-mlp", build_layer_config("Dense", units=2, name="hidden"), 'already has a layer named "hidden"'),
        ("keras3-mlp", build_layer_config("Dense", units=-2), "units"),
        ("keras3-mlp", build_layer_config("InputLayer", batch_shape=[None, 2]), "only be the first"),
        ("keras3-mlp", build_layer_config("Lambda"), "Python bytecode or the name"),
        ("keras3-mlp", {"config": {}}, "class_name"),
    ],
)
def test_add_invalid_layer_raises_and_leaves_model_unchanged(name, layer_config, message):
    case = get_fixture_case(name)
    model = load_fixture_model(name)
    with pytest.raises(ModelError, match=message):
        model.add(layer_config)
    assert_predictions_close(model, case.inputs, case.outputs, 1e-4)


def test_emptied_model_rejects_pop_and_accepts_new_input_shape():
    model = load_fixture_model("tfjs-mlp")
    model.pop()
    model.pop()
    with pytest.raises(ModelError, match="empty"):
        model.pop()
    model.add(build_layer_config("Dense", units=2, inputShape=[7]))
    assert model.predict(np.ones((1, 7))).shape == (1, 2)


def test_from_config_first_layer_without_input_shape_raises():
    with pytest.raises(ModelError, match="no input shape"):
        Model.from_config({"layers": [build_layer_config("Dense", units=2)]})


@parametrize_dialects
def test_cut_retains_only_required_layers(dialect):
    case = get_fixture_case(f"{dialect}-two-inputs")
    model = load_fixture_model(f"{dialect}-two-inputs")
    with pytest.raises(ModelError, match="called 2 times"):
        model.cut("encoder")
    model.cut("similarity")
    assert get_layer_names(model) == ["encoder", "similarity"]
    assert_predictions_close(model, case.inputs, case.outputs[1:], 1e-4)
    with pytest.raises(ModelError, match="merges 2 tensors"):
        model.pop()


def test_cut_removes_unused_inputs_and_retains_all_layer_outputs():
    model = load_fixture_model("keras3-encoder-decoder")
    model.cut("lstm")
    assert [spec.name for spec in model.inputs] == ["source"]
    assert [spec.name for spec in model.outputs] == ["lstm", "lstm_1", "lstm_2"]


@pytest.mark.parametrize("dialect", ["keras2", "keras3"])
def test_fit_frozen_functional_model_updates_only_new_head(dialect):
    x = get_fixture_case(f"{dialect}-nested").inputs[0]
    model = load_fixture_model(f"{dialect}-nested")
    model.pop()
    model.freeze()
    model.add(build_layer_config("Dense", units=1, name="new"))
    before = model.get_weights()
    model.fit(x, np.ones((3, 1)), loss="mse", optimizer="sgd")
    changed = [
        name
        for name, old, new in zip(model.weight_names, before, model.get_weights(), strict=True)
        if (old != new).any()
    ]
    assert changed == ["new/kernel", "new/bias"]


def test_unfreeze_layer_of_frozen_nested_model_makes_it_trainable():
    model = load_fixture_model("keras2-nested")
    model.freeze(["head"])
    assert model.describe()["params"]["trainable"] == 0
    model.unfreeze(["backbone/dense"])
    assert model.describe()["params"]["trainable"] == 6 * 6 + 6
    with pytest.raises(InputError, match=r'no layer "backbon".*backbone'):
        model.freeze(["backbon"])


def test_edit_that_changes_classes_removes_labels():
    model = load_fixture_model("tfjs-mlp")
    model.add(build_layer_config("Activation", activation="linear"))
    assert model.labels == ["red", "green", "blue"]
    model.add(build_layer_config("Dense", units=3))
    assert model.labels is None and "labels" not in model.metadata


def test_get_weights_and_set_weights_copy_arrays():
    case = get_fixture_case("keras3-mlp")
    model = load_fixture_model("keras3-mlp")
    weights = model.get_weights()
    model.set_weights({"classes/bias": weights[3]})
    for array in weights:
        array[...] = 0
    assert_predictions_close(model, case.inputs, case.outputs, 1e-4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([[0.0]], "expected 4 weight arrays, got 1"),
        ({"classes/bias": [1, 2]}, r"classes/bias.*\[3\], got int64\[2\]"),
        ({"classes/bias": [1, [2], 3]}, "ragged"),
        ({"classes/bias": ["1", "2", "3"]}, "numbers"),
        ({"classes/bias": [1, 2, 1e39]}, "infinity"),
        ({"classes/bais": [1, 2, 3]}, "nearest names are classes/bias"),
        (3, "a list of arrays"),
    ],
)
def test_set_weights_invalid_arrays_raises_input_error(arrays, message):
    with pytest.raises(InputError, match=message):
        load_fixture_model("keras3-mlp").set_weights(arrays)


@parametrize_cases(
    [case for case in FIXTURE_CASES if "preprocessing" not in case.metadata["tags"] and "spectro" not in case.name]
)
def test_from_config_with_weights_reproduces_model(case):
    model = layerserve.load(case.path, threads=1)
    clone = Model.from_config(json.loads(json.dumps(model.get_config())))
    clone.set_weights(model.get_weights())
    assert_predictions_close(clone, case.inputs, case.outputs, get_tolerance(case))
