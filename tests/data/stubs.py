"""A stub with the model attributes that readers use, and builders of test files."""

import io
import json
from types import SimpleNamespace

import numpy as np

from layerserve import data
from layerserve.spec import LayerSpec, ModelSpec, TensorSpec


def create_spec(name, *row_shape, dtype="float32"):
    return TensorSpec(name, (None, *row_shape), dtype)


def create_stub_model(*inputs, outputs=None, labels=None, metadata=None, layers=()):
    return SimpleNamespace(
        inputs=list(inputs),
        outputs=outputs or [create_spec("out", 3)],
        labels=labels,
        metadata=metadata or {},
        spec=ModelSpec("keras3", LayerSpec("Sequential", "net", layers=[LayerSpec("InputLayer", "in"), *layers])),
    )


def read_rows(content, format, model, labelled=False, **options):
    content = content.encode() if isinstance(content, str) else content
    return data.Dataset(content, format, model, data.ReadOptions(**options), labelled=labelled).read_all_rows()


def encode_ndjson(rows):
    return "".join(json.dumps(row) + "\r\n \n" for row in rows)


def encode_npz(**arrays):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


class InfiniteStream(io.RawIOBase):
    """A stream that repeats `pattern` without end."""

    def __init__(self, pattern):
        self.pattern = pattern

    def read(self, size):
        return self.pattern * max(1, size // len(self.pattern))
