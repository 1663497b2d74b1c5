"""LoRA adapters: their factors are trained instead of the kernel, and merged into it for export."""

import numpy as np

from layerserve.formats import bind_weights, read_model
from layerserve.formats.keras.weights.lora import merge_lora_weights
from layerserve.spec import ModelSpec
from tests.topologies import build_layer_entry, build_sequential_topology, build_tfjs_files, compute_reference_outputs


def test_merge_lora_weights_trained_factors_preserve_outputs():
    topology = build_sequential_topology(
        [2], build_layer_entry("Dense", name="dense", units=2, lora_rank=1, lora_alpha=3)
    )
    arrays = {"dense/kernel": np.full((2, 2), 1), "dense/bias": np.full(2, 2)}
    binding = bind_weights(read_model(build_tfjs_files(topology, arrays)))
    factor_a, factor_b, bias = binding.spec.network.list_trainable_weights()
    assert binding.missing_weights == []
    assert factor_a.name == "dense/lora_kernel_a"
    assert bias.name == "dense/bias"
    trained_spec = binding.spec.replace_weights({factor_a: np.float32([[1], [0]]), factor_b: np.float32([[0, 1]])})
    merged_spec = ModelSpec("keras3", merge_lora_weights(trained_spec.network))
    for spec in (trained_spec, merged_spec):
        assert compute_reference_outputs(spec, [[1.0, 0.0]])[0].tolist() == [[3, 6]]
