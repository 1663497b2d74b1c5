import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import layerserve
from layerserve.examples import DIGITS_MODEL

RNG = np.random.default_rng(0)
LABELS = list("abcdefghij")


@pytest.fixture(scope="module")
def trained_case():
    """A model whose caches are all filled, with inputs and targets."""
    model = layerserve.load(DIGITS_MODEL, threads=3)
    x = RNG.random((6, *model.inputs[0].shape[1:]), np.float32)
    y = RNG.integers(10, size=6)
    model.set_labels(LABELS)
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    model.train_on_batch(x, y)
    model.evaluate(x, y)
    model.predict(x)
    model.metadata["author"] = "someone"
    return model, x, y


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_model_deep_copy_keeps_all_state_and_is_independent(trained_case, copy_model):
    model, x, y = trained_case
    expected_output = model.predict(x)
    clone = copy_model(model)
    assert clone.labels == LABELS
    assert clone.metadata == model.metadata
    assert clone.metadata is not model.metadata
    assert clone.compile_settings == model.compile_settings
    assert clone.compiled.engine.thread_count == 3
    assert clone.spec.network is clone.compiled.definition.network
    np.testing.assert_array_equal(clone.predict(x), expected_output)
    assert clone.evaluate(x, y) == model.evaluate(x, y)
    reference = model.copy()
    for trained_model in (clone, reference):  # the result depends on Adam's slots and iteration count
        trained_model.train_on_batch(x, y)
    np.testing.assert_equal(clone.get_weights(), reference.get_weights())
    np.testing.assert_array_equal(model.predict(x), expected_output)


def test_model_predict_in_spawned_process_gives_same_output(trained_case):
    model, x, _ = trained_case
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        np.testing.assert_array_equal(executor.submit(model.predict, x).result(), model.predict(x))
