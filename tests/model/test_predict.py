import gc
import itertools
import weakref

import numpy as np
import pytest

from layerserve import Callback, Model, load
from layerserve import graph as g
from layerserve.data import Batch
from layerserve.errors import InputError, LimitError, ModelError
from layerserve.formats import read_model
from layerserve.layers import LoweredModel
from layerserve.model.compiled_model import CompiledModel
from layerserve.model.signature import ModelSignature
from layerserve.spec import TensorSpec
from tests.fixtures import get_fixture_case
from tests.topologies import (
    build_functional_topology,
    build_json_files,
    build_layer_entry,
    build_sequential_topology,
    build_tfjs_files,
    read_case_files,
)


def load_fixture_model(name):
    return Model(read_model(get_fixture_case(name).files), threads=1)


def build_model(topology):
    return Model(read_model(build_json_files(topology)), threads=1, initialize=True)


def test_predict_list_tuple_or_dict_inputs_match_framework():
    case = get_fixture_case("keras3-two-inputs")
    model = load_fixture_model("keras3-two-inputs")
    left, right = case.inputs
    for x in ([left, right], (left.tolist(), np.asfortranarray(right, "f8")), {"right": right, "left": left}):
        for actual, expected in zip(model.predict(x), case.outputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_predict_single_input_in_any_form_matches_framework():
    case = get_fixture_case("keras3-mlp")
    model = load_fixture_model("keras3-mlp")
    (x,) = case.inputs
    (y,) = case.outputs
    for variant in (x, x, np.asfortranarray(x), [x], list(x), x.tolist(), x[..., None]):
        np.testing.assert_allclose(model.predict(variant), y, atol=1e-5)
    np.testing.assert_allclose(model.predict([x[0]]), y[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("keras3-mlp", [1, 2, 3, 4], r"expected \[batch, 4\], got \[4\]; wrap one example in a list"),
        ("keras3-mlp", [[1, 2, 3, 4], [1]], "ragged"),
        ("keras3-mlp", [[1, 2, None, 4]], r"at \[0\]\[2\]: expected a number"),
        ("keras3-mlp", [["1", "2", "3", "4"]], "expected a number"),
        ("keras3-mlp", np.zeros((0, 4)), "at least one value"),
        ("keras3-mlp", object(), "expected a number"),
        ("keras3-two-inputs", {"left": [[1, 2, 3]], "rigth": [[1, 2, 3]]}, 'unknown input "rigth".*"left", "right"'),
        ("keras3-two-inputs", {"left": [[1, 2, 3]]}, 'missing input "right"'),
        ("keras3-two-inputs", np.zeros((2, 3)), "expected the 2 inputs"),
        ("keras3-two-inputs", [np.zeros((2, 3)), np.zeros((1, 3))], "same number of rows"),
        ("keras3-masked-bilstm", [[1.5]], "integer"),
        ("keras3-masked-bilstm", [[1, 30]], "embedding.*30"),
        ("keras3-stateful", np.zeros((2, 5, 2)), "fixed batch size of 3, got 2"),
    ],
)
def test_predict_invalid_input_raises_input_error(name, x, message):
    with pytest.raises(InputError, match=message):
        load_fixture_model(name).predict(x)


def test_predict_unknown_axes_accept_any_valid_size():
    model = build_model(
        build_sequential_topology(
            [None, None, 1],
            build_layer_entry("MaxPooling2D", pool_size=3),
            build_layer_entry("Reshape", target_shape=[-1, 1]),
        )
    )
    assert model.outputs[0].shape == (None, None, 1)
    assert model.predict(np.arange(18).reshape(1, 3, 6)).tolist() == [[[14], [17]]]
    with pytest.raises(InputError, match=r"cannot take \[1, 2, 6, 1\].*max_pooling2d"):
        model.predict(np.zeros((1, 2, 6)))


def test_load_output_count_depending_on_unknown_axis_raises_model_error():
    topology = build_functional_topology(
        {"x": [2]}, [(build_layer_entry("TFOpLambda", name="rows", function="unstack"), ["x"])], ["rows"]
    )
    topology["config"]["layers"][1]["inbound_nodes"] = [["x", 0, 0, {"axis": 0}]]
    with pytest.raises(ModelError, match=r'"rows" gives a number of outputs'):
        build_model(topology)


def test_predict_layer_names_return_layer_outputs():
    inner = build_layer_entry(
        "Sequential",
        name="inner",
        layers=[build_layer_entry("ReLU", name="a"), build_layer_entry("ReLU", name="b", max_value=1)],
    )
    model = build_model(
        build_sequential_topology([3], build_layer_entry("LeakyReLU", name="a", negative_slope=0.5), inner)
    )
    results = model.predict([[-2, 0.5, 4]], outputs=["a", "inner/a", "b", "inner", "x"])
    assert [y[0].tolist() for y in results] == [[-1, 0.5, 4], [0, 0.5, 4], [0, 0.5, 1], [0, 0.5, 1], [-2, 0.5, 4]]
    with pytest.raises(InputError, match=r'unknown output "iner".*such as inner'):
        model.predict([[0, 0, 0]], outputs="iner")


@pytest.mark.parametrize("name", ["keras3-stateful", "keras2-stateful", "tfjs-stateful"])
def test_predict_passed_state_continues_sequence(name):
    """Two halves of a sequence, with the state passed between them, end as the framework's whole sequence does."""
    model = load_fixture_model(name)
    (x,) = get_fixture_case(name).inputs
    (y,) = get_fixture_case(name).outputs
    first, state = model.predict(x[:, :3], return_state=True)
    np.testing.assert_array_equal(model.predict(x[:, :3]), first)
    second = model.predict(x[:, 3:], state={key: value.tolist() for key, value in state.items()})
    np.testing.assert_allclose(second, y[:, 3:] if y.ndim == 3 else y, atol=1e-5)
    with pytest.raises(InputError, match=r'state ".*": expected'):
        model.predict(x, state={key: value[:, 1:] for key, value in state.items()})


def test_predict_dependent_rows_follow_batch_size():
    model = build_model(
        build_functional_topology(
            {"x": [1]}, [(build_layer_entry("ReduceSum", name="sum", axes=[0], keep_dimensions=True), ["x"])], ["sum"]
        )
    )
    assert model.predict([1, 2, 3]).tolist() == [[6]]
    assert model.predict([1, 2, 3], batch_size=2).tolist() == [[3], [3]]


def test_load_incompatible_labels_are_ignored():
    files = read_case_files(get_fixture_case("keras3-mlp"))
    assert Model(read_model(files | {"labels.txt": b"a\nb\nc"})).labels == ["a", "b", "c"]
    assert Model(read_model(files | {"labels.txt": b"a\nb"})).labels is None


def test_model_deletion_frees_weights_without_garbage_collection():
    model = load_fixture_model("keras3-mlp")
    model.predict(get_fixture_case("keras3-mlp").inputs[0])
    weight = weakref.ref(model.spec.network.list_weights()[0])
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


class BatchRecorder(Callback):
    def __init__(self):
        self.batch_sizes = []

    def on_predict_batch_end(self, batch, logs):
        self.batch_sizes.append(len(logs["outputs"][0]))


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("name", ["keras3-text", "keras3-text-classifier", "keras3-stateful", "keras3-mlp"])
def test_predict_callbacks_do_not_change_result(name, batch_size):
    model = load_fixture_model(name)
    inputs = get_fixture_case(name).inputs
    recorder = BatchRecorder()
    np.testing.assert_equal(model.predict(inputs, batch_size, callbacks=[recorder]), model.predict(inputs, batch_size))
    assert sum(recorder.batch_sizes) == len(inputs[0])


def test_predict_fixed_batch_size_overrides_batch_size():
    model = build_model(build_sequential_topology([2], build_layer_entry("Softmax", axis=0), batch=4))
    recorder = BatchRecorder()
    assert model.predict(np.zeros((8, 2)), batch_size=2, callbacks=[recorder]).tolist() == [[0.25, 0.25]] * 8
    assert recorder.batch_sizes == [4, 4]


def test_run_stream_dependent_rows_use_constant_memory():
    compiled = build_model(build_sequential_topology([2], build_layer_entry("Softmax", axis=0))).compiled
    batches = itertools.repeat(Batch([np.zeros((10, 2), "f")]))
    assert next(compiled.run_stream(batches, max_bytes=1000))[0].tolist() == [[1 / 32, 1 / 32]] * 32
    assert next(compiled.run_stream(batches, batch_size=4, max_bytes=1000))[0].tolist() == [[0.25, 0.25]] * 4


@pytest.mark.parametrize("row_count", [40, 64])
def test_run_stream_stateful_model_without_fixed_batch_size_matches_predict(row_count):
    model = build_model(build_sequential_topology([2, 1], build_layer_entry("SimpleRNN", units=2, stateful=True)))
    x = np.random.default_rng(0).normal(size=(row_count, 2, 1)).astype("f")
    streamed = np.concatenate([y for (y,) in model.compiled.run_stream([Batch([x])])])
    np.testing.assert_array_equal(streamed, model.predict(x))


def test_run_stream_padded_outputs_over_limit_raise_limit_error():
    model = load_fixture_model("keras3-text-classifier")
    layer_name = next(layer["name"] for layer in model.describe()["layers"] if "vectorization" in layer["name"])
    batches = itertools.repeat(Batch([np.array([["good film"]], object)]))
    with pytest.raises(LimitError, match="set batch_size"):
        next(model.compiled.run_stream(batches, (layer_name,), max_bytes=1000))
    assert next(model.compiled.run_stream(batches, (layer_name,), 4, max_bytes=1000))[0].shape == (4, 2)


def test_predict_repeated_call_on_dependent_rows_keeps_batches_of_32():
    model = build_model(build_sequential_topology([1], build_layer_entry("Softmax", axis=0)))
    x = np.zeros((40, 1), "f")
    for _ in range(3):
        assert model.predict(x).tolist() == [[1 / 32]] * 32 + [[1 / 8]] * 8


def test_compiled_model_definition_without_keras_layers_predicts():
    class SquareDefinition:
        signature = ModelSignature([TensorSpec("x", (None, 2), "float32")], [TensorSpec("y", (None, 2), "float32")])
        weights = ()

        def lower_to_graph(self, input_shapes, **options):
            x = g.placeholder(input_shapes[0])
            return LoweredModel(inputs=[x], outputs=[x * x])

    compiled = CompiledModel(SquareDefinition())
    (y,), _ = compiled.run_batches(compiled.validate_inputs([[1, 2], [3, 4]]))
    assert y.tolist() == [[1, 4], [9, 16]]


def test_set_labels_argmax_output_accepts_labels():
    model = build_model(
        build_functional_topology(
            {"x": [3]}, [(build_layer_entry("TFOpLambda", name="best", function="math.argmax"), ["x"])], ["best"]
        )
    )
    model.set_labels(["a", "b", "c"])
    assert model.labels == ["a", "b", "c"]


def test_edit_retains_missing_weights_until_replaced():
    topology = build_sequential_topology(
        [2], build_layer_entry("Dense", name="first", units=2), build_layer_entry("Dense", name="last", units=1)
    )
    files = build_tfjs_files(topology, {"first/kernel": np.eye(2), "unused/kernel": np.eye(3)})
    model = Model(read_model(files), strict=False)
    assert model.missing_weights == ["first/bias", "last/kernel", "last/bias"]
    model.freeze()
    assert model.missing_weights == ["first/bias", "last/kernel", "last/bias"]
    model.set_weights({"last/kernel": np.ones((2, 1))})
    assert model.missing_weights == ["first/bias", "last/bias"]
    model.pop()
    assert model.missing_weights == ["first/bias"]
    assert model.extra_weights == ["unused/kernel"]


def test_fit_text_model_releases_previous_engine():
    case = get_fixture_case("keras3-text-classifier")
    model = load(case.path)
    model.predict(case.inputs)
    engine = weakref.ref(model.compiled.engine)
    model.fit(case.inputs, case.outputs, optimizer="sgd", loss="mse")
    gc.collect()
    assert engine() is None
