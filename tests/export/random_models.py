"""Short sequential models with random options, whose expected outputs are layerserve's own predictions.

The conformance tests compare layerserve's predictions with the frameworks'. These models test whether an export
preserves them, over more combinations of options than the fixtures have.
"""

import random

import numpy as np

from layerserve.errors import ModelError
from layerserve.model import Model
from tests.conformance import TOLERANCES
from tests.export.cases import ExportCase

ACTIVATIONS = ["linear", "relu", "relu6", "tanh", "elu", "silu", "hard_sigmoid", "softmax", "log_softmax", "gelu"]
BOOLEANS = [False, True]
# The sample that the tests use. expected_rejections.json depends on these values.
TEST_SEED = 0
TEST_ATTEMPT_COUNT = 150


def list_layer_choices(spatial_rank, rng):
    """Return the layer classes for an input of `spatial_rank`, each with the candidate values of its options."""

    def sample_sizes(*values):
        return [[rng.choice(values) for _ in range(spatial_rank)]]

    window = {
        "strides": sample_sizes(1, 1, 2, 3),
        "padding": ["valid", "same"],
        "data_format": ["channels_last"] * 4 + ["channels_first"],
    }
    conv = window | {"kernel_size": sample_sizes(1, 2, 3), "activation": ACTIVATIONS, "use_bias": BOOLEANS}
    dilated = conv | {"strides": [1], "dilation_rate": sample_sizes(1, 2)}
    recurrent = {
        "return_sequences": BOOLEANS,
        "go_backwards": BOOLEANS,
        "use_bias": BOOLEANS,
        "activation": ["tanh", "relu"],
    }
    gated = recurrent | {"recurrent_activation": ["sigmoid", "hard_sigmoid"]}
    filters = {"filters": [2, 3]}
    paddings = [[[rng.randrange(2), rng.randrange(3)] for _ in range(spatial_rank)]]
    choices = [
        ("Dense", {"units": [3], "activation": ACTIVATIONS}),
        ("Activation", {"activation": ACTIVATIONS}),
        ("BatchNormalization", {"axis": [-1, 1], "center": BOOLEANS, "scale": BOOLEANS}),
        ("LayerNormalization", {"axis": [-1, 1, [1, -1], [-1, 1]], "center": BOOLEANS, "scale": BOOLEANS}),
        ("PReLU", {"shared_axes": [None, [1]]}),
        ("ReLU", {"max_value": [None, 0.5], "negative_slope": [0, 0.2], "threshold": [0, 0.1]}),
        ("Softmax", {"axis": [-1, 1]}),
        ("Rescaling", {"scale": [2.0, [0.5]], "offset": [0, 1.5]}),
        ("Normalization", {"axis": [None, -1], "mean": [0.3], "variance": [2.0]}),
        ("Flatten", {"data_format": window["data_format"]}),
        ("Reshape", {"target_shape": [[-1], [-1, 1]]}),
        ("Masking", {}),
    ]
    if spatial_rank in (1, 2, 3):
        choices += [(f"Conv{spatial_rank}D", filters | options) for options in (conv, dilated)]
        choices += [
            (f"{mode}Pooling{spatial_rank}D", window | {"pool_size": sample_sizes(1, 2, 3)})
            for mode in ("Max", "Average")
        ]
        choices += [
            (f"GlobalMaxPooling{spatial_rank}D", {"keepdims": BOOLEANS}),
            (f"Conv{spatial_rank}DTranspose", filters | conv),
        ]
    if spatial_rank == 1:
        choices += [("SimpleRNN", {"units": [3]} | recurrent), ("LSTM", {"units": [3]} | gated)] * 2
        choices += [("GRU", {"units": [3], "reset_after": [False]} | gated), ("Permute", {"dims": [[2, 1]]})]
    if spatial_rank == 2:
        depthwise = {"strides": [1, 2], "depth_multiplier": [1, 2]}
        choices += [("DepthwiseConv2D", conv | depthwise), ("SeparableConv2D", filters | conv | depthwise)]
        choices += [("SeparableConv2D", filters | dilated), ("UpSampling2D", {"size": sample_sizes(1, 2, 3)})]
        choices += [("ZeroPadding2D", {"padding": paddings}), ("Cropping2D", {"cropping": paddings})]
    if spatial_rank == 3:
        conv_lstm = {"kernel_size": [2, 3, [1, 3]], "strides": [1, 2], "padding": ["valid", "same"]}
        choices += [("ConvLSTM2D", filters | conv_lstm | gated)] * 2
    return choices


def build_random_model(rng):
    """Return a model and an input for it. Raises ModelError if the sampled layers are incompatible."""
    shape = [rng.randint(4, 7) for _ in range(rng.choice([2, 2, 3, 3, 4]))]
    input_layer = {"class_name": "InputLayer", "config": {"batch_shape": [None, *shape]}}
    model = Model.from_config({"layers": [input_layer], "keras_version": rng.choice(["2.15.0", "3.16.0"])})
    for _ in range(rng.randint(1, 3)):
        class_name, options = rng.choice(list_layer_choices(len(model.outputs[0].shape) - 2, rng))
        model.add({"class_name": class_name, "config": {key: rng.choice(values) for key, values in options.items()}})
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    weights = [
        numpy_rng.normal(1.5 if "variance" in name else 0.0, 0.3, array.shape)
        for name, array in zip(model.weight_names, model.get_weights(), strict=True)
    ]
    model.set_weights(weights)
    x = numpy_rng.normal(size=(2, *shape)).astype(np.float32)
    # A Masking layer masks these timesteps.
    x[0, -1] = 0
    x[1, 1] = 0
    return model, x


def iter_random_cases(attempt_count=TEST_ATTEMPT_COUNT, seed=TEST_SEED):
    """Yield an ExportCase for each of `attempt_count` random models whose layers are compatible."""
    for index in range(attempt_count):
        try:
            model, x = build_random_model(random.Random(f"{seed} {index}"))
            output = model.predict(x)
        except ModelError:
            continue
        layers = [(layer.class_name, layer.config) for layer in model.spec.network.layers]
        description = f"{model.spec.dialect} {layers}"
        yield ExportCase(f"random/{seed}-{index}", model, [x], [output], TOLERANCES["small"], description)
