"""Model's interface for imported graphs. tests/layers/graph_import checks what they compute."""

import pickle

import numpy as np
import pytest

import layerserve
from layerserve.errors import InputError, UnsupportedError
from tests.fixtures import get_fixture_case
from tests.fixtures.graph_models import (
    assert_outputs_match,
    get_model_path,
    load_calls,
    load_signature,
    predict_by_name,
)


def test_describe_saved_model_groups_nodes_by_name_scope():
    model, _ = load_signature("image_classifier")
    summary = model.describe()
    assert summary["inputs"] == [{"name": "image", "shape": [None, 6, 6, 3], "dtype": "float32"}]
    assert summary["outputs"] == [{"name": "output_0", "shape": [None, 3], "dtype": "float32"}]
    assert summary["params"] == {"total": 127, "trainable": 127, "non_trainable": 0}
    assert (summary["format"], summary["signatures"]) == ("saved_model", ["serving_default", "serve"])
    assert [
        (x["name"], x["class_name"], x["params"], x["output_shapes"], x["inputs"]) for x in summary["layers"][2:]
    ] == [
        ("features", "Conv2D", 112, [[None, 4, 4, 4]], [summary["layers"][1]["name"]]),
        ("pool", "Max", 0, [[None, 4]], ["features"]),
        ("classes", "MatMul", 15, [[None, 3]], ["pool"]),
    ]
    assert "features (Conv2D)" in model.summary_text()


@pytest.mark.parametrize("name", ["bert", "transformer", "recommender", "frozen_keras3_rnn", "tfjs_keras2_rnn"])
def test_describe_layers_count_each_parameter_once(name):
    summary = layerserve.load(get_model_path(name)).describe()
    assert sum(layer["params"] for layer in summary["layers"]) == summary["params"]["total"] > 0


def test_predict_outputs_returns_name_scope():
    model, [(inputs, _)] = load_signature("image_classifier")
    features, pooled = model.predict(inputs, outputs=["features", "pool"])
    np.testing.assert_array_equal(features.max((1, 2)), pooled)


def test_load_signature_name_selects_inputs_and_outputs():
    model = layerserve.load(get_model_path("tensorflow1"), signature_name="sequence_lengths")
    assert ([x.name for x in model.inputs], [y.name for y in model.outputs]) == (["lengths", "x"], ["state", "y"])
    assert model.select_signature(None).signature_name == "serving_default"
    assert model.list_signatures().keys() == load_calls("tensorflow1").keys()


def test_load_unknown_signature_name_raises_with_valid_names():
    with pytest.raises(InputError, match=r'signature_name: expected "serving_default", "learning_phase".*got "other"'):
        layerserve.load(get_model_path("tensorflow1"), signature_name="other")
    with pytest.raises(InputError, match='signature_name: expected "serving_default", got "other"'):
        layerserve.load(get_fixture_case("keras3-activations").path, signature_name="other")


def test_predict_batch_size_splits_rows_that_interact():
    model, calls = load_signature("control_flow", "center_on_batch")
    x = calls[2].inputs["x0"]
    np.testing.assert_array_equal(model.predict(x, batch_size=8)[:8], model.predict(x[:8]))


def test_predict_fixed_batch_of_uint8_runs_in_batches_and_checks_range():
    model, [(inputs, expected)] = load_signature("control_flow", "fixed_batch_of_bytes")
    assert_outputs_match(
        {"y": model.predict(np.tile(inputs["x0"], (3, 1)))}, {"y": np.tile(expected["output_0"], (3, 1))}
    )
    with pytest.raises(InputError, match="fits uint8"):
        model.predict([[0, 1, 256]])


def test_evaluate_softmax_output_computes_crossentropy_from_logits():
    model, _ = load_signature("control_flow", "assertion")
    logits = np.float32([[0, 40, 1], [2, 0, 1]])
    result = model.evaluate(logits, [0, 0], loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    losses = np.log(np.exp(logits.astype("float64")).sum(1)) - logits[:, 0]  # from probabilities, 40 would be 16.1
    assert dict(result) == pytest.approx({"loss": losses.mean(), "accuracy": 0.5})


def test_evaluate_without_loss_raises():
    model, [(inputs, expected)] = load_signature("image_classifier")
    with pytest.raises(InputError, match="loss"):
        model.evaluate(inputs, expected["output_0"])


@pytest.mark.parametrize(
    "call_method",
    [
        lambda model, x, y: model.fit(x, y, loss="mse", optimizer="sgd"),
        lambda model, x, y: model.train_on_batch(x, y),
        lambda model, x, y: model.add({"class_name": "Dense", "config": {"units": 1}}),
        lambda model, x, y: model.pop(),
        lambda model, x, y: model.cut("pool"),
        lambda model, x, y: model.freeze(),
        lambda model, x, y: model.unfreeze(),
        lambda model, x, y: model.set_weights(model.get_weights()),
        lambda model, x, y: model.get_config(),
        lambda model, x, y: model.export("keras"),
        lambda model, x, y: model.export("tfjs"),
    ],
)
def test_keras_method_on_graph_raises_that_it_needs_keras_file(call_method):
    model, [(inputs, expected)] = load_signature("image_classifier")
    with pytest.raises(UnsupportedError, match=r"needs the model's Keras file .* is a SavedModel"):
        call_method(model, inputs, expected["output_0"])


@pytest.mark.parametrize(("name", "signature_name"), [("recommender", "serve"), ("tensorflow1", "sequence_lengths")])
def test_pickle_graph_keeps_signature_tables_and_weights(name, signature_name):
    model, calls = load_signature(name, signature_name)
    inputs, expected = (calls or load_calls(name)["serving_default"])[0]
    restored = pickle.loads(pickle.dumps(model))
    assert_outputs_match(predict_by_name(restored, inputs), expected)
    assert restored.select_signature(None).signature_name == "serving_default"


def test_evaluate_graph_that_uses_its_batch_size_keeps_batches():
    model, calls = load_signature("control_flow", "divide_by_batch_size")
    x = np.tile(calls[0].inputs["x0"], (500, 1))
    assert model.evaluate(x, x / 4, batch_size=4, loss="mae")["loss"] < 1e-7
    np.testing.assert_allclose(model.predict(x), x / 2000, rtol=1e-6)
