import gc
import io
import weakref

import numpy as np
import pytest

import layerserve
from layerserve import Callback, DivergedError, InputError
from layerserve.data import Dataset
from layerserve.training.options import FitOptions, get_option_specs
from tests.fixtures import get_fixture_case
from tests.training.models import (
    build_classifier,
    build_sequential_model,
    generate_blobs,
    has_same_weights,
    split_into_chunks,
)
from tests.training.reference import build_config

X, Y = generate_blobs(100)
FAST_OPTIMIZER = build_config("Adam", learning_rate=0.05)


def fit_model(model, *data, **options):
    model.fit(*data, **options)
    return model


def test_fit_initialized_topology_learns_classes():
    model = build_classifier(
        build_config("BatchNormalization", momentum=0.5), build_config("Dropout", rate=0.1), optimizer=FAST_OPTIMIZER
    )
    history = model.fit(X, Y, epochs=8, validation_data=generate_blobs(200, seed=1))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["val_accuracy"][-1] > 0.9
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(*generate_blobs(200, seed=1))["loss"])


@pytest.mark.parametrize("shuffle", [True, False], ids=["shuffle", "dropout"])
def test_fit_same_seed_gives_same_shuffling_and_dropout(shuffle):
    layers = [] if shuffle else [build_config("Dropout", rate=0.5)]
    first, repeated, other = (
        fit_model(build_classifier(*layers), X, Y, seed=seed, shuffle=shuffle) for seed in (1, 1, 2)
    )
    assert has_same_weights(first, repeated)
    assert not has_same_weights(first, other)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_fit_shuffle_uses_each_row_once_with_its_target(is_streamed):
    model = build_classifier(optimizer=build_config("SGD", learning_rate=0))
    data = [split_into_chunks(X, Y, [30, 7])] if is_streamed else [X, Y]
    assert model.fit(*data, batch_size=7)["loss"] == pytest.approx([model.evaluate(X, Y)["loss"]])


def test_fit_stream_matches_arrays():
    options = {"epochs": 2, "batch_size": 8, "shuffle": False, "validation_split": 0.2, "class_weight": {"0": 2}}
    array_model = build_classifier()
    stream_model = build_classifier()
    assert array_model.fit(X, Y, **options) == stream_model.fit(split_into_chunks(X, Y, [3, 50, 31]), **options)
    assert has_same_weights(array_model, stream_model)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("steps_per_epoch", "expected_losses"),  # from Keras 3.16, with the same model and arguments
    [(2, [2.5, 6.5, 9.5, 2.5]), (3, [3.5, 8.5, 3.5, 8.5]), (5, [5.5] * 4), (7, [5.5] * 4)],
)
def test_fit_steps_per_epoch_continues_from_previous_epoch(steps_per_epoch, expected_losses, is_streamed):
    dense = build_config("Dense", units=1, kernel_initializer="zeros")
    model = build_sequential_model([1], dense, optimizer=build_config("SGD", learning_rate=0), loss="mae")
    rows = np.arange(1, 11, dtype="float32")[:, None]
    data = [split_into_chunks(rows, rows, [3, 4])] if is_streamed else [rows, rows]
    history = model.fit(*data, batch_size=2, epochs=4, steps_per_epoch=steps_per_epoch, shuffle=False)
    assert history["loss"] == pytest.approx(expected_losses)


def test_fit_steps_per_epoch_with_shuffle_matches_one_full_epoch():
    single_epoch_model = fit_model(build_classifier(), X, Y, batch_size=10)
    five_epoch_model = fit_model(build_classifier(), X, Y, batch_size=10, epochs=5, steps_per_epoch=2)
    assert has_same_weights(single_epoch_model, five_epoch_model)


def test_fit_and_train_on_batch_share_optimizer_state():
    single_fit_model = fit_model(build_classifier(), X, Y, epochs=2, batch_size=50, shuffle=False)
    resumed_model = fit_model(build_classifier(), X, Y, batch_size=50, shuffle=False)
    before = resumed_model.evaluate(X[:50], Y[:50], batch_size=50)
    assert resumed_model.train_on_batch(X[:50], Y[:50]) == pytest.approx(before)
    resumed_model.train_on_batch(X[50:], Y[50:])
    assert has_same_weights(single_fit_model, resumed_model)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_fit_head_on_frozen_layers_matches_fit_on_features(is_streamed):
    head = build_config("Dropout", rate=0.2), build_config("Dense", units=3, activation="softmax")
    frozen_layers = build_config("Reshape", target_shape=[2, 2]), build_config("GRU", units=5, trainable=False)
    settings = {"loss": "sparse_categorical_crossentropy", "optimizer": FAST_OPTIMIZER}
    model = build_sequential_model([4], *frozen_layers, *head, **settings)
    head_model = build_sequential_model([5], *head, **settings)
    head_model.set_weights(model.get_weights()[-2:])
    expected = head_model.fit(model.predict(X, outputs="layer1"), Y, epochs=3, batch_size=30)
    assert model.fit(*([[(X, Y)]] if is_streamed else [X, Y]), epochs=3, batch_size=30) == expected


class PassCountingDataset(Dataset):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        # A list, so that the shallow copy that `fit` makes of the validation data adds to the same count.
        self._passes = []

    @property
    def pass_count(self):
        return len(self._passes)

    def __iter__(self):
        self._passes.append(None)
        return super().__iter__()


@pytest.mark.parametrize("max_cache_bytes", [2**28, 1000])
@pytest.mark.parametrize("validation", ["split", "file", "arrays"])
def test_fit_file_with_frozen_prefix_is_read_once_if_features_fit(monkeypatch, max_cache_bytes, validation):
    monkeypatch.setattr("layerserve.training.feature_cache.MAX_FEATURE_CACHE_BYTES", max_cache_bytes)
    # The last BatchNormalization has no trainable weight, but its moving statistics change, so it is not frozen.
    layers = [
        build_config("Dense", units=6, activation="relu", trainable=False),
        build_config("BatchNormalization", trainable=False),
    ]
    layers += [
        build_config("Dropout", rate=0.2),
        build_config("BatchNormalization", momentum=0.5, center=False, scale=False),
    ]
    settings = {"loss": "sparse_categorical_crossentropy", "optimizer": FAST_OPTIMIZER, "metrics": ["accuracy"]}
    model = build_sequential_model([4], *layers, build_config("Dense", units=3, activation="softmax"), **settings)
    np.savez(npz := io.BytesIO(), x=X, y=Y)
    file, validation_file = (PassCountingDataset(npz.getvalue(), "npz", model, labelled=True) for _ in range(2))
    options = {"epochs": 4, "batch_size": 16, "shuffle": False, "class_weight": {1: 2}}
    if validation == "split":
        options["validation_split"] = 0.3
    # A list of batches might change between epochs, so its features are not cached.
    expected = model.copy().fit([(X, Y)], validation_data=None if validation == "split" else [(X, Y)], **options)
    history = model.fit(file, validation_data={"file": validation_file, "arrays": (X, Y)}.get(validation), **options)
    assert history.keys() == expected.keys()
    np.testing.assert_allclose(list(history.values()), list(expected.values()), rtol=1e-5)
    if max_cache_bytes > 1000:
        assert (file.pass_count, validation_file.pass_count) == {"split": (3, 0), "file": (1, 1), "arrays": (1, 0)}[
            validation
        ]
    else:
        assert file.pass_count >= 4


def test_fit_validation_with_frozen_prefix_retains_mask():
    embedding = build_config("Embedding", input_dim=9, output_dim=4, mask_zero=True, trainable=False)
    layers = (
        embedding,
        build_config("LSTM", units=5, return_sequences=True, trainable=False),
        build_config("Dense", units=3),
    )
    model = build_sequential_model([6], *layers, loss="mse", optimizer=FAST_OPTIMIZER)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 9, (41, 6))
    y = rng.normal(size=(41, 6, 3))
    history = model.fit(x, y, epochs=3, batch_size=8, validation_data=(x[:17], y[:17]))
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(x[:17], y[:17], batch_size=8)["loss"], rel=1e-5)


def test_fit_leaves_earlier_copy_unchanged():
    model = build_classifier()
    first_copy = model.copy()
    before = model.predict(X)
    model.fit(X, Y)
    model.train_on_batch(X, Y)
    second_copy = model.copy()
    after = second_copy.predict(X)
    model.train_on_batch(X, Y)
    assert np.array_equal(first_copy.predict(X), before)
    assert np.array_equal(second_copy.predict(X), after)
    assert not np.array_equal(model.predict(X), after)


@pytest.mark.parametrize("method_name", ["fit", "train_on_batch"])
def test_training_nan_loss_raises_and_leaves_model_unchanged(method_name):
    model = build_classifier()
    before = model.spec
    x = X.copy()
    x[70, 0] = np.nan
    if method_name == "fit":
        with pytest.raises(DivergedError, match="epoch 1, batch 3: the loss is NaN"):
            model.fit(x, Y, shuffle=False, optimizer="sgd")
    else:
        with pytest.raises(DivergedError, match="loss is NaN"):
            model.train_on_batch(x, Y)
    assert model.spec is before
    model.train_on_batch(X, Y)
    assert has_same_weights(model, fit_model(build_classifier(), X, Y, batch_size=100, shuffle=False))


def test_fit_weight_overflow_in_last_step_raises():
    model = build_sequential_model(
        [4], build_config("Dense", units=1), loss="mse", optimizer=build_config("SGD", learning_rate=3e38)
    )
    with pytest.raises(DivergedError, match="a weight became NaN or infinite"):
        model.fit(X, Y + 10, batch_size=100)


def test_callback_hooks_run_in_keras_order():
    calls = []
    names = [name for name in vars(Callback) if name.startswith("on_")]
    hooks = {name: lambda self, *arguments, name=name: calls.append(name.removeprefix("on_")) for name in names}
    model = build_classifier()
    recorder = type("HookRecorder", (Callback,), hooks)()
    model.fit(X, Y, batch_size=100, validation_data=(X, Y), callbacks=[recorder])
    assert np.array_equal(model.predict(X, 60, callbacks=[recorder]), model.predict(X))

    def nest_hooks(scope, *inner_hooks):
        return [f"{scope}_begin", *inner_hooks, f"{scope}_end"]

    training = nest_hooks(
        "train", *nest_hooks("epoch", *nest_hooks("train_batch"), *nest_hooks("test", *nest_hooks("test_batch")))
    )
    assert calls == training + nest_hooks("predict", *nest_hooks("predict_batch") * 2)


def test_fit_stop_request_retains_completed_steps():
    class StopAfterTwoBatches(Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 1:
                assert (self.progress.samples, self.progress.batches) == (20, 10)
                self.stop()

    model = build_classifier()
    history = model.fit(X, Y, batch_size=10, epochs=5, shuffle=False, callbacks=[StopAfterTwoBatches()])
    assert history.stopped
    assert len(history["loss"]) == 1
    assert has_same_weights(model, fit_model(build_classifier(), X, Y, batch_size=10, shuffle=False, steps_per_epoch=2))


def test_verbose_writes_progress_to_stderr(capsys):
    model = build_classifier()
    model.fit(X, Y, epochs=2, validation_split=0.2, verbose=True)
    model.evaluate(X, Y, verbose=True)
    model.predict(X, verbose=True)
    output = capsys.readouterr()
    assert not output.out
    assert all(part in output.err for part in ("epoch 2/2: 100%", "val_loss", "evaluate: 100%", "predict: 100%"))


def test_fit_text_model_accepts_varying_lengths():
    case = get_fixture_case("keras3-text-classifier")
    model = layerserve.load(case.path)
    targets = np.ones_like(case.outputs[0])
    history = model.fit(case.inputs, targets, batch_size=2, epochs=3, loss="mse", metrics=[], optimizer=FAST_OPTIMIZER)
    assert model.evaluate(case.inputs, targets)["loss"] < history["loss"][0]


def test_deleted_model_is_freed_without_garbage_collection():
    model = fit_model(build_classifier(), X, Y, validation_split=0.2)
    model.evaluate(X, Y)
    weight_ref = weakref.ref(model.spec.network.list_weights()[0])
    model_ref = weakref.ref(model)
    del model
    assert model_ref() is None
    gc.collect()
    assert weight_ref() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adafactor"}, "the optimizer 'adafactor' is not supported"),
        ({"optimizer": build_config("Adam", use_ema=True)}, "the setting 'use_ema' is not supported"),
        ({"optimizer": build_config("Adam", learning_rate=-1)}, "expected learning_rate"),
        (
            {"optimizer": build_config("Adam", learning_rate=build_config("WarmUp"))},
            "schedule 'WarmUp' is not supported",
        ),
        ({"epochs": 0}, "expected epochs"),
        ({"validation_split": 1}, "expected validation_split to be a number from 0 to less than 1"),
        ({"validation_split": 0.999}, "leaves the training set or the validation set empty"),
        ({"validation_data": (X, Y[:3])}, "validation_data: targets"),
        ({"early_stopping": {"monitor": "val_loss"}}, r"expected monitor to be one of \['loss', 'accuracy'\]"),
        ({"class_weight": {"cat": 1}}, "class_weight: expected a number"),
        ({"y": np.eye(3)[Y]}, "expected class ids"),
        ({"x": iter([(X, Y)]), "y": None, "epochs": 2}, "pass an iterable"),
    ],
)
def test_prepare_fit_invalid_option_raises_before_training(options, message):
    option_values = {name: value for name, value in options.items() if name in get_option_specs(FitOptions)}
    data_arguments = {"x": X, "y": Y} | {name: options[name] for name in options.keys() - option_values.keys()}
    with pytest.raises(InputError, match=message):
        build_classifier().prepare_fit(**data_arguments, options=FitOptions(**option_values))


def test_fit_without_optimizer_or_trainable_weights_raises():
    model = build_sequential_model([4], build_config("Dense", units=1, trainable=False), loss="mse")
    with pytest.raises(InputError, match="no optimizer"):
        model.fit(X, Y)
    with pytest.raises(InputError, match="nothing to train"):
        model.fit(X, Y, optimizer="sgd")
