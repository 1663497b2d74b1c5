"""Small graphs that together use every type of kernel, as graph builders for a Runner."""

import zlib

import numpy as np

from layerserve import Model
from layerserve import graph as g
from layerserve.spec import Weight


class GraphBuilder:
    """A callable that builds the graph of `build_output(builder, x)` for input shapes, always with the same weights."""

    def __init__(self, build_output, row_shape, dtype="float32"):
        self._build_output = build_output
        self._row_shape = row_shape
        self._dtype = dtype
        self._weights = {}

    def __call__(self, shapes):
        self._weight_index = 0
        x = g.placeholder(shapes[0], self._dtype)
        return g.Graph([x], [self._build_output(self, x)])

    def get_next_weight(self, *shape):
        self._weight_index += 1
        if self._weight_index not in self._weights:
            values = np.random.default_rng(self._weight_index).standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
            self._weights[self._weight_index] = Weight("weight", values.astype(np.float32))
        return g.parameter(self._weights[self._weight_index])

    def apply_dense(self, x, units):
        return x @ self.get_next_weight(x.shape[-1], units) + self.get_next_weight(units)

    def apply_conv(self, x, filters, size=3, stride=1, groups=1):
        window = g.Window.from_padding(x.shape[1:3], (size, size), (stride, stride), padding="same")
        y = g.conv(x, self.get_next_weight(size, size, x.shape[-1] // groups, filters), window, groups)
        return y * self.get_next_weight(filters) + self.get_next_weight(filters)

    def generate_input(self, row_count):
        rng = np.random.default_rng(zlib.crc32(self._build_output.__name__.encode()))
        shape = (row_count, *self._row_shape)
        if self._dtype == "float32":
            return rng.standard_normal(shape, np.float32)
        return rng.integers(50, size=shape, dtype=self._dtype)


def build_tabular_model(builder, x):
    x = g.relu(builder.apply_dense(x, 150))
    x = g.relu(builder.apply_dense(x, 128))
    return g.softmax(builder.apply_dense(x, 10))


def build_image_model(builder, x):
    x = g.pool(g.relu(builder.apply_conv(x, 32)), "max", g.Window.from_padding(x.shape[1:3], (2, 2), (2, 2)))
    x = g.relu(builder.apply_conv(g.relu(builder.apply_conv(x, 64)), 32, size=1) + x)
    x = g.silu(builder.apply_conv(g.concatenate([x, builder.apply_conv(x, 32, groups=32)]), 21, stride=2))
    x = x * g.sigmoid(builder.apply_dense(g.reduce_mean(x, (1, 2), keep_dims=True), 21))
    return builder.apply_dense(g.reshape(x, (x.shape[0], 6 * 7 * 21)), 3)


def build_text_model(builder, ids):
    x = g.gather(builder.get_next_weight(50, 24), ids)
    query, key, value = (g.reshape(builder.apply_dense(x, 24), (*ids.shape, 2, 12)) for _ in range(3))
    scores = g.softmax(g.einsum("bqhd,bkhd->bhqk", query, key))
    x = g.layer_norm(x + g.reshape(g.einsum("bhqk,bkhd->bqhd", scores, value), x.shape), 1e-3)

    def apply_rnn(reverse):
        recurrent_kernel = builder.get_next_weight(20, 40)

        def build_step(states, items):
            gate, candidate = g.split(items[0] + states[0] @ recurrent_kernel, 2)
            return [g.sigmoid(gate) * g.tanh(candidate)], []

        final_states, _ = g.scan(
            build_step, [g.full((ids.shape[0], 20))], [g.gelu(builder.apply_dense(x, 40))], reverse
        )
        return final_states[0]

    return builder.apply_dense(g.concatenate([apply_rnn(False), apply_rnn(True)]), 1)


_MODELS = {
    "tabular": (build_tabular_model, (33,)),
    "image": (build_image_model, (24, 28, 3)),
    "text": (build_text_model, (19,), "int32"),
    "text_int64": (build_text_model, (19,), "int64"),
}
MODEL_NAMES = list(_MODELS)


def create_builder(model_name):
    return GraphBuilder(*_MODELS[model_name])


def create_sequential_model(input_shape, dtype, *layers):
    """Return a Model with new weights from (class name, config) pairs."""
    layers = [("InputLayer", {"batch_shape": [None, *input_shape], "dtype": dtype}), *layers]
    config = {"layers": [{"class_name": class_name, "config": options} for class_name, options in layers]}
    return Model.from_config({"class_name": "Sequential", "config": config}, threads=2)
