"""The public Python interface: its imports, and edits and saves before and after a fit."""

import subprocess
import sys

import numpy as np
import pytest

import layerserve
from layerserve import InputError, Model, ModelError
from tests.fixtures import get_fixture_case
from tests.training.models import build_classifier, generate_blobs
from tests.training.reference import MODELS_DIRECTORY, build_config, generate_array

X, Y = generate_blobs(60)


def test_package_import_is_lazy_and_excludes_server():
    script = """if True:
        import sys, layerserve
        assert "numpy" not in sys.modules
        assert all(getattr(layerserve, name) for name in dir(layerserve))
        assert not {"fastapi", "uvicorn", "layerserve.api", "layerserve.serving"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("output_name", ["tuned.keras", "directory", "directory/model.json"])
@pytest.mark.parametrize("name", ["keras2-sgd.h5", "tfjs-momentum", "keras2-rmsprop.keras"])
def test_save_after_fit_resumes_optimizer_state(tmp_path, name, output_name):
    model = layerserve.load(MODELS_DIRECTORY / name)
    x = generate_array("linear", "inputs")
    y = generate_array("linear", "normal")
    model.fit(x, y, batch_size=5)
    model.save(tmp_path / output_name)
    reloaded = layerserve.load(tmp_path / output_name)
    for candidate in (model, reloaded):
        candidate.fit(x, y, batch_size=5, shuffle=False)
    np.testing.assert_allclose(reloaded.predict(x), model.predict(x), atol=1e-5)


def test_save_unsupported_format_raises(tmp_path):
    with pytest.raises(InputError, match=r"ending in \.keras"):
        build_classifier().save(tmp_path / "model.h5")
    assert not list(tmp_path.iterdir())


def test_fit_new_head_leaves_frozen_layers_unchanged():
    case = get_fixture_case("keras3-cnn")
    model = layerserve.load(case.path)
    (x,) = case.inputs
    model.pop()
    model.freeze()
    features = model.predict(x)
    frozen_weights = model.get_weights()
    model.add(build_config("Dense", name="new", units=2, activation="softmax"))
    history = model.fit(x, np.arange(len(x)) % 2, epochs=3, optimizer="adam", loss="sparse_categorical_crossentropy")
    assert history["loss"][-1] < history["loss"][0]
    assert all(map(np.array_equal, frozen_weights, model.get_weights()))
    np.testing.assert_allclose(model.predict(x, outputs=model.describe()["layers"][-2]["name"]), features, atol=1e-6)


def test_add_to_empty_model_builds_it_and_failed_edit_changes_nothing():
    model = Model.from_config(build_config("Sequential", layers=[]))
    with pytest.raises(ModelError, match="empty"):
        model.pop()
    with pytest.raises(ModelError, match="input shape"):
        model.add(build_config("Dense", units=3))
    model.add(build_config("Dense", name="only", units=3, input_shape=[4]))
    with pytest.raises(ModelError):
        model.add(build_config("Conv2D", filters=2, kernel_size=3))
    model.set_weights({"only/bias": [1, 2, 3]})
    assert model.weight_names == ["only/kernel", "only/bias"]
    assert model.predict([[0, 0, 0, 0]]).tolist() == [[1, 2, 3]]


def test_from_config_with_weights_reproduces_model():
    model = build_classifier()
    model.fit(X, Y)
    clone = Model.from_config(model.get_config(), seed=5)
    clone.set_weights(model.get_weights())
    assert np.array_equal(clone.predict(X), model.predict(X))


def test_set_labels_names_targets_and_is_saved(tmp_path):
    model = build_classifier()
    with pytest.raises(InputError, match="expected 3, one for each class, got 2"):
        model.set_labels(["a", "b"])
    model.set_labels(["a", "b", "c"])
    model.save(tmp_path / "model.keras")
    assert layerserve.load(tmp_path / "model.keras").evaluate(X, np.array(list("abc"))[Y]) == model.evaluate(X, Y)


def test_export_writes_only_keras3_optimizer_settings(tmp_path):
    model = layerserve.load(MODELS_DIRECTORY / "tfjs-linear")
    model.compile(build_config("rmsprop", clipnorm=1.0, clipvalue=0.5), "mse")
    model.save(tmp_path / "model.keras")
    saved = layerserve.load(tmp_path / "model.keras").compile_settings["optimizer"]
    assert (saved["class_name"], saved["config"]) == ("RMSprop", {"clipnorm": 1.0, "learning_rate": 0.001})
