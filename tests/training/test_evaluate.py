import tracemalloc

import numpy as np
import pytest

import layerserve
from layerserve import Callback, InputError
from layerserve.model import Model
from tests.fixtures import get_fixture_case
from tests.topologies import build_sequential_topology
from tests.training.models import build_classifier, build_sequential_model, generate_blobs, split_into_chunks
from tests.training.reference import build_config

X, Y = generate_blobs(203)


class BatchRecorder(Callback):
    def __init__(self, stop_batch=None):
        self.calls = []
        self.stop_batch = stop_batch

    def on_test_batch_end(self, batch, logs):
        self.calls.append((batch, self.progress.samples, logs["loss"]))
        if batch == self.stop_batch:
            self.stop()


@pytest.mark.parametrize(("row_count", "batch_size"), [(1, 32), (203, 1), (203, 7), (203, 1000), (70_001, 32)])
def test_evaluate_any_batch_size_returns_means_of_predictions(row_count, batch_size):
    model = build_classifier()
    x, y = generate_blobs(row_count)
    probabilities = model.predict(x).astype(float)
    results = model.evaluate(x, y, batch_size=batch_size)
    assert results.samples == row_count
    assert results["loss"] == pytest.approx(-np.log(probabilities[np.arange(row_count), y]).mean(), rel=1e-5)
    assert results["accuracy"] == pytest.approx((probabilities.argmax(1) == y).mean(), abs=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_evaluate_stream_with_any_chunk_sizes_matches_arrays(seed):
    rng = np.random.default_rng(seed)
    model = build_classifier(loss=build_config("Dice"))  # this loss depends on the batch boundaries
    batch_size = int(rng.integers(1, 40))
    chunks = split_into_chunks(X, Y, rng.integers(1, 40, 5))
    batch_results = [
        model.evaluate(X[start:][:batch_size], Y[start:][:batch_size], None, 99) for start in range(0, 203, batch_size)
    ]
    expected = sum(result["loss"] * result.samples for result in batch_results) / 203
    assert model.evaluate(X, Y, batch_size=batch_size)["loss"] == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(iter(chunks), batch_size=batch_size)["loss"] == pytest.approx(expected, rel=1e-5)


def test_evaluate_long_stream_uses_constant_memory():
    model = build_classifier()
    chunk = generate_blobs(20_000)
    model.evaluate([chunk] * 4)
    tracemalloc.start()
    results = model.evaluate(chunk for _ in range(100))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert results.samples == 2_000_000
    assert peak_bytes < 25 * 2**20  # the data is 48 MB


def test_evaluate_stream_with_varying_sequence_lengths_succeeds():
    model = build_sequential_model([None, 2], build_config("SimpleRNN", units=2), loss="mse")
    chunks = [(np.ones((3, steps, 2), "float32"), np.zeros((3, 2))) for steps in (2, 5)]
    assert model.evaluate(chunks)["loss"] == pytest.approx(np.mean([model.predict(x) ** 2 for x, _ in chunks]))


def test_evaluate_steps_limits_batch_count():
    model = build_classifier()
    assert model.evaluate(split_into_chunks(X, Y, [9]), batch_size=10, steps=3) == model.evaluate(
        X[:30], Y[:30], None, 10
    )


def test_evaluate_class_ids_and_labels_match_one_hot_targets():
    model = layerserve.load(get_fixture_case("tfjs-mlp").path)
    options = {"loss": "categoricalCrossentropy", "metrics": ["accuracy", "mse"]}
    expected = model.evaluate(X, np.eye(3)[Y], **options)
    assert model.evaluate(X, Y, **options) == expected
    assert model.evaluate(X, [model.labels[class_id] for class_id in Y], **options) == expected


def test_confusion_matrix_has_row_per_true_class():
    model = build_classifier()
    predicted = model.predict(X).argmax(1)
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (Y, predicted), 1)
    report = model.evaluate(X, Y, confusion_matrix=True).confusion["head"]
    assert report["matrix"] == expected.tolist()
    precision = np.mean(Y[predicted == 1] == 1)
    recall = np.mean(predicted[Y == 1] == 1)
    f1 = 2 * precision * recall / (precision + recall)
    class_metrics = {"label": "1", "precision": precision, "recall": recall, "f1": f1, "support": np.sum(Y == 1)}
    assert report["classes"][1] == pytest.approx(class_metrics)


def test_confusion_matrix_single_logit_uses_zero_threshold_and_mask():
    layers = (
        build_config("Embedding", input_dim=4, output_dim=3, mask_zero=True),
        build_config("Dense", name="out", units=1),
    )
    model = build_sequential_model([3], *layers, loss=build_config("BinaryCrossentropy", from_logits=True))
    ids = np.array([[1, 2, 0], [3, 0, 0]])
    targets = np.array([[1, 0, 1], [1, 1, 1]])
    expected = np.zeros((2, 2), int)
    np.add.at(expected, (targets[ids > 0], (model.predict(ids)[ids > 0, 0] > 0).astype(int)), 1)
    assert model.evaluate(ids, targets, confusion_matrix=True).confusion["out"]["matrix"] == expected.tolist()


def test_evaluate_targets_and_weights_by_name_apply_per_output():
    case = get_fixture_case("keras3-two-inputs")
    model = layerserve.load(case.path)
    weights = np.linspace(0, 2, len(case.inputs[0]))
    errors = [((y - 1) ** 2).mean(-1) for y in case.outputs]
    targets = {spec.name: np.ones_like(y) for spec, y in zip(model.outputs, case.outputs, strict=True)}
    options = {"metrics": [], "loss_weights": [1, 1]}
    results = model.evaluate(case.inputs, targets, {"kind": weights}, loss="mse", **options)
    assert results["loss"] == pytest.approx((errors[0] * weights).mean() + errors[1].mean(), rel=1e-5)
    single_output_results = model.evaluate(
        case.inputs, {"similarity": targets["similarity"]}, loss={"similarity": "mse"}, **options
    )
    assert single_output_results == pytest.approx({"loss": errors[1].mean()}, rel=1e-5)


def test_evaluate_stateful_model_carries_state_within_call_only():
    case = get_fixture_case("keras3-stateful")
    model = layerserve.load(case.path)
    (x,) = case.inputs
    first_output, state = model.predict(x, return_state=True)
    expected = np.mean([first_output**2, model.predict(x, state=state) ** 2])
    repeated_x = np.concatenate([x, x])
    zeros = np.zeros((2 * len(x), *first_output.shape[1:]))
    for _ in range(2):
        assert model.evaluate(repeated_x, zeros, loss="mse")["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="full batches: expected 3 rows, got 1"):
        model.evaluate(repeated_x[:4], zeros[:4], loss="mse")


def test_evaluate_callback_receives_every_batch_and_stops():
    model = build_classifier()
    recorder = BatchRecorder(stop_batch=2)
    results = model.evaluate(X, Y, batch_size=10, callbacks=[recorder])
    assert [call[:2] for call in recorder.calls] == [(0, 10), (1, 20), (2, 30)]
    assert results.samples == 30
    assert results["loss"] == recorder.calls[-1][2] == pytest.approx(model.evaluate(X[:30], Y[:30])["loss"])


def test_evaluate_every_batch_false_calls_hook_once_per_block():
    recorder = BatchRecorder()
    recorder.every_batch = False
    build_classifier().evaluate(X, Y, batch_size=10, callbacks=[recorder])
    assert [call[:2] for call in recorder.calls] == [(20, 203)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": None}, "expected targets for"),
        ({"y": Y[:5]}, r"expected 203 rows.*got shape \[5\]"),
        ({"y": Y + 1}, 'output "head": expected class ids from 0 to 2, got 3'),
        ({"y": Y / 2}, "got 0.5"),
        ({"y": np.eye(3)[Y]}, r"expected class ids of shape \[batch\] \(one-hot"),
        ({"y": [[1], [1, 2]]}, "ragged"),
        ({"y": ["cat"] * 203}, 'expected a number, got "cat"'),
        ({"y": {"tail": Y}}, "expected outputs among"),
        ({"loss": "mse"}, r"expected shape \[batch, 3\] \(class ids need"),
        ({"loss": "my_loss"}, "the loss 'my_loss' is not supported"),
        ({"loss": ["mse", "mse"]}, "one entry for each"),
        ({"loss": 3}, "expected loss to be a name"),
        ({"loss": build_config("Huber", delta="big")}, "loss Huber: expected delta"),
        ({"loss": build_config("Huber", slope=2)}, "the setting 'slope' is not supported"),
        ({"loss": build_config("CategoricalCrossentropy", axis=5)}, "axis 5 is out of range"),
        ({"metrics": ["bleu"]}, "the metric 'bleu' is not supported"),
        ({"metrics": [build_config("Recall", class_id=7)]}, "does not fit output"),
        ({"metrics": [build_config("AUC", num_thresholds=10**9)]}, "expected num_thresholds"),
        ({"sample_weight": np.ones((203, 2))}, "sample_weight of output"),
        ({"batch_size": 0}, "expected batch_size"),
        ({"x": [], "y": None}, "no rows"),
    ],
)
def test_evaluate_invalid_input_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        build_classifier().evaluate(**{"x": X, "y": Y} | arguments)


def test_evaluate_model_without_loss_raises_with_hint():
    with pytest.raises(InputError, match='Send one, such as "loss": "mse"'):
        build_sequential_model([4], build_config("Dense", units=1)).evaluate(X, Y)


def test_evaluate_and_class_weight_match_labels_in_any_case():
    model = build_classifier()
    model.set_labels(["cat", "dog", "bird"])
    assert model.evaluate(X, np.array(["Cat", "DOG", "bird"])[Y]) == model.evaluate(X, Y)
    expected = model.copy().train_on_batch(X, Y, class_weight={0: 3})
    assert model.train_on_batch(X, Y, class_weight={"Cat": 3}) == expected


@pytest.mark.parametrize(
    ("layers", "loss_axis", "expected_loss"),  # from Keras 3.16, with the same model and data
    [
        ([build_config("Softmax", axis=1)], 1, 40.0),
        ([build_config("Softmax", axis=1)], -1, 17.104422),
        (
            [build_config("Permute", dims=[2, 1]), build_config("Softmax"), build_config("Permute", dims=[2, 1])],
            1,
            16.118095,
        ),
    ],
    ids=["same axis", "other axis", "permuted"],
)
def test_evaluate_softmax_on_inner_axis_matches_keras(layers, loss_axis, expected_loss):
    model = build_sequential_model([3, 2], *layers, loss=build_config("CategoricalCrossentropy", axis=loss_axis))
    results = model.evaluate([[[50, 0], [0, 1], [0, 30]]], [[[0, 1], [1, 0], [0, 0]]])
    assert results["loss"] == pytest.approx(expected_loss)


@pytest.mark.parametrize("key", ["kernel_regularizer", "activity_regularizer"])
@pytest.mark.parametrize(("version", "expected_penalty"), [("3.16.0", 0.48), ("2.22.0", 0.12)])
def test_evaluate_orthogonal_regularizer_on_small_rows_matches_keras(key, version, expected_penalty):
    """The expected penalties are those of each release's OrthogonalRegularizer(0.5) on the kernel."""
    kernel = np.float32([[3e-7, 4e-7], [4e-7, 3e-7]])
    options = {
        key: build_config("OrthogonalRegularizer", factor=0.5),
        "kernel_initializer": build_config("Constant", value=kernel.tolist()),
    }
    topology = build_sequential_topology([2], build_config("Dense", units=2, **options), version=version)
    loss = Model.from_config(topology).evaluate(np.eye(2), kernel, loss="mse")["loss"]
    # An activity penalty is divided by the batch size.
    assert loss == pytest.approx(expected_penalty / (2 if key == "activity_regularizer" else 1))
