"""Conversion of the configs and weights of Keras 1 and of the CuDNN layers to their current form."""

import re
from typing import Any

import numpy as np

from layerserve.errors import UnsupportedError
from layerserve.graph import Shape
from layerserve.spec import Array, Config, LayerSpec

_KEY_ALIASES = {
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    "pool_length": "pool_size",
    "border_mode": "padding",
    "atrous_rate": "dilation_rate",
    "bias": "use_bias",
    "length": "size",
    "p": "rate",
    "sigma": "stddev",
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "beta_init": "beta_initializer",
    "gamma_init": "gamma_initializer",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
}
_CLASS_ALIASES = {"AtrousConv1D": "Conv1D", "AtrousConv2D": "Conv2D", "TimeDistributedDense": "Dense"}
_MERGE_CLASSES_BY_MODE = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum", "concat": "Concatenate"}
_PRODUCT_CLASSES_BY_MODE = {"dot": "Dot", "cos": "CosineMerge"}
_KERNEL_SIZE_KEYS = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
# Keras 1 saves one matrix per gate, named by a letter. These are the concatenation orders of LSTM and GRU.
_GATE_ORDERS = ("ifco", "zrh")
_GATE_WEIGHT_PATTERN = re.compile(r"(?P<weight_name>.*_[WUb])_(?P<gate>[ifcozrh])(?:_\d+)?(?::0)?")


def is_keras1_config(config: Config) -> bool:
    return any(key in config for key in ("nb_filter", "border_mode", "dim_ordering", "init", "beta_init", "p"))


def convert_keras1_layer(class_name: str, config: Config) -> tuple[str, Config]:
    """Return the Keras 2 class name and config of a Keras 1 layer."""
    class_name = _CLASS_ALIASES.get(class_name, class_name)
    config = {_KEY_ALIASES.get(key, key): value for key, value in config.items()}
    if class_name == "Embedding":
        config.pop("dropout", None)
        config = {key.replace("kernel_", "embeddings_"): value for key, value in config.items()}
    else:
        for key in ("consume_less", "forget_bias_init", "input_length"):
            config.pop(key, None)
        if class_name != "Dense" and ("output_dim" in config or "filters" in config):
            config.pop("input_dim", None)
        if "output_dim" in config:
            config["units"] = config.pop("output_dim")
    if kernel_size := [config.pop(key) for key in _KERNEL_SIZE_KEYS if key in config]:
        config["kernel_size"] = kernel_size
    if "dim_ordering" in config:
        config["data_format"] = "channels_first" if config.pop("dim_ordering") == "th" else "channels_last"
        if "filters" in config and config["data_format"] == "channels_first":
            config["filters_first"] = True
    if class_name == "Merge":
        return _convert_merge_layer(config)
    return class_name, {key: _convert_keras1_component(value) for key, value in config.items()}


def _convert_keras1_component(value: Any) -> Any:
    """Convert a regularizer or constraint, which Keras 1 saves as a flat object with a name. Return others as is."""
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and "class_name" not in value:
        config = {"max_value" if key == "m" else key: item for key, item in value.items() if key != "name"}
        return {"class_name": "L1L2" if name.endswith("Regularizer") else name, "config": config}
    return value


def _convert_merge_layer(config: Config) -> tuple[str, Config]:
    """Return the class and config for a Merge of Keras 1 or 2.0. The class remains "Merge" if none is equivalent."""
    mode = str(config.get("mode"))
    base_config = {"name": config.get("name")}
    if "layers" in config or mode not in (*_MERGE_CLASSES_BY_MODE, *_PRODUCT_CLASSES_BY_MODE):
        return "Merge", base_config
    if mode in _PRODUCT_CLASSES_BY_MODE:
        return _PRODUCT_CLASSES_BY_MODE[mode], base_config | {"axes": config.get("dot_axes")}
    return _MERGE_CLASSES_BY_MODE[mode], base_config | ({"axis": config.get("concat_axis")} if mode == "concat" else {})


def convert_cudnn_layer(class_name: str, config: Config) -> tuple[str, Config]:
    """Return the class name and config of the LSTM or GRU that is equivalent to a CuDNNLSTM or CuDNNGRU."""
    gru_config = {"reset_after": True} if class_name == "CuDNNGRU" else {}
    return class_name.removeprefix("CuDNN"), config | gru_config | {"recurrent_activation": "sigmoid"}


def concatenate_gate_weights(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return one layer's `arrays` with Keras 1's per-gate matrices concatenated into one matrix for all gates.

    `arrays` is returned unchanged if the gates are incomplete or differ in shape.
    """
    gates_by_weight: dict[str, dict[str, Array]] = {}
    concatenated: dict[str, Array] = {}
    for name, array in arrays.items():
        if match := _GATE_WEIGHT_PATTERN.fullmatch(name):
            name = match["weight_name"]
            gates_by_weight.setdefault(name, {})[match["gate"]] = array
        concatenated.setdefault(name, array)
    for name, gate_arrays in gates_by_weight.items():
        gate_order = next((order for order in _GATE_ORDERS if set(order) == set(gate_arrays)), None)
        if gate_order is None or len({array.shape for array in gate_arrays.values()}) > 1:
            return arrays
        concatenated[name] = np.concatenate([np.atleast_1d(gate_arrays[gate]) for gate in gate_order], -1)
    return concatenated


def convert_weight_layouts(
    layer: LayerSpec, arrays: dict[str, Array], expected_shapes: dict[str, Shape]
) -> dict[str, Array]:
    """Return the `arrays` of `layer`, by weight name, with Keras 1 and cuDNN layouts converted to the current ones."""
    arrays = dict(arrays)
    if (kernel := arrays.get("kernel")) is not None and layer.class_name.startswith("Conv"):
        expected_shape = expected_shapes["kernel"]
        if layer.class_name == "Conv1D" and kernel.ndim == 4:
            if kernel.shape[:2] != (expected_shape[0], 1):
                kernel = kernel.transpose(2, 3, 1, 0)
            kernel = kernel[:, 0]
        elif layer.config.get("filters_first") and kernel.ndim > 2 and kernel.shape[:2] == expected_shape[:-3:-1]:
            kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
        arrays["kernel"] = kernel
    if layer.class_name in ("LSTM", "GRU") and len(arrays) == 3:
        arrays = _convert_cudnn_weights(arrays, expected_shapes, 4 if layer.class_name == "LSTM" else 3)
    return arrays


def _convert_cudnn_weights(
    arrays: dict[str, Array], expected_shapes: dict[str, Shape], gate_count: int
) -> dict[str, Array]:
    """Convert `arrays` if they have cuDNN's layout: two biases in one vector, and each gate's matrix transposed."""
    kernel = arrays["cell/kernel"]
    recurrent_kernel = arrays["cell/recurrent_kernel"]
    bias = arrays["cell/bias"]
    if (
        kernel.shape != expected_shapes["cell/kernel"]
        or recurrent_kernel.shape != expected_shapes["cell/recurrent_kernel"]
        or bias.shape != (2 * kernel.shape[1],)
    ):
        return arrays
    return {
        "cell/kernel": np.hstack([gate.T.reshape(gate.shape, order="F") for gate in np.hsplit(kernel, gate_count)]),
        "cell/recurrent_kernel": np.hstack([gate.T for gate in np.hsplit(recurrent_kernel, gate_count)]),
        "cell/bias": bias.reshape(2, -1).sum(0) if gate_count == 4 else bias.reshape(2, -1),
    }


def reject_theano_convolutions(network: LayerSpec) -> None:
    """Raise UnsupportedError if `network`, which was trained on Theano, contains a convolution.

    Theano flips kernels and pads differently, and no current framework can verify a conversion.
    """
    layer_names = [f'"{layer.name}"' for layer in network.iter_layers() if "Conv" in layer.class_name]
    if layer_names:
        raise UnsupportedError(
            f"the convolutions {', '.join(layer_names)} were trained on Theano, which flips kernels. "
            "Convert them with convert_all_kernels_in_model in Keras 2.2, and save the model with TensorFlow"
        )
