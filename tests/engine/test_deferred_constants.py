import numpy as np
import pytest

from layerserve import Model
from layerserve import graph as g
from layerserve.engine import compiler
from tests.kernels.harness import GraphCase

LENGTH = 600
ATTENTION_CASES = {
    "causal": ("MultiHeadAttention", {"num_heads": 2, "key_dim": 4}, {"use_causal_mask": True}),
    "sliding_window": ("MultiHeadAttention", {"num_heads": 1, "key_dim": 4, "sliding_window": 9}, {}),
    "luong": ("Attention", {}, {"use_causal_mask": True}),
}


def create_attention_model(class_name, config, call_options, mask_zero):
    def create_layer(class_name, name, config, *args, **kwargs):
        nodes = [{"args": list(args), "kwargs": kwargs}] if args else []
        return {"class_name": class_name, "name": name, "config": {"name": name, **config}, "inbound_nodes": nodes}

    ids, x = ({"class_name": "__keras_tensor__", "config": {"keras_history": [name, 0, 0]}} for name in ("ids", "x"))
    layers = [
        create_layer("InputLayer", "ids", {"batch_shape": [None, None], "dtype": "int32"}),
        create_layer("Embedding", "x", {"input_dim": 10, "output_dim": 4, "mask_zero": mask_zero}, ids),
        create_layer(class_name, "y", config, *([[x, x]] if class_name == "Attention" else [x, x]), **call_options),
    ]
    config = {"name": "model", "layers": layers, "input_layers": [["ids", 0, 0]], "output_layers": [["y", 0, 0]]}
    return Model.from_config({"class_name": "Functional", "config": config})


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("case", ATTENTION_CASES.values(), ids=ATTENTION_CASES)
def test_attention_long_sequence_stores_no_mask_and_keeps_bits(monkeypatch, case, mask_zero):
    ids = np.random.default_rng(0).integers(10, size=(3, LENGTH), dtype=np.int32)

    def predict_and_train():
        model = create_attention_model(*case, mask_zero)
        output = model.predict(ids)
        engine_bytes = model.compiled.engine.nbytes
        model.fit(ids, output + 1, optimizer="sgd", loss="mse")
        return [output, *model.get_weights()], engine_bytes

    actual, engine_bytes = predict_and_train()
    monkeypatch.setattr(compiler, "defer_large_constants", lambda graph: graph)
    expected, folded_engine_bytes = predict_and_train()
    assert engine_bytes < LENGTH**2 < folded_engine_bytes
    np.testing.assert_equal(actual, expected)


def test_defer_large_constants_additive_mask_matches_reference():
    case = GraphCase()
    positions = g.constant(np.arange(LENGTH, dtype=np.int32))
    mask = g.cast(positions[:, None] < positions, "float32") * -3.0
    case.check_outputs(g.maximum(case.add_random_input(2, LENGTH, LENGTH), g.swap_axes(mask)))
