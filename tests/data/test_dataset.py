"""Dataset: streaming, batch sizes and corrupt files."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from layerserve import data
from layerserve.errors import LayerserveError
from tests.data.stubs import InfiniteStream, create_spec, create_stub_model, encode_ndjson, encode_npz, read_rows

SINGLE_INPUT_MODEL = create_stub_model(create_spec("features", 2), labels=["a", "b", "c"])
X = [[1.5, 2], [3, 4]]


def test_dataset_infinite_stream_with_steps_uses_constant_memory():
    read_rows("1,2\n", "csv", SINGLE_INPUT_MODEL)  # loads the compiled parser outside the measurement
    tracemalloc.start()
    dataset = data.Dataset(
        InfiniteStream(b"1.25,2.5000000\r\n"), "csv", SINGLE_INPUT_MODEL, batch_size=10_000, steps=400
    )
    row_count = sum(batch.row_count for batch in dataset)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 4_000_000
    assert peak_bytes < 12e6 < dataset.bytes_read / 5


def test_dataset_large_outputs_reduce_batch_size():
    model = create_stub_model(create_spec("seed", 1), outputs=[create_spec("image", 512, 512)])
    assert [batch.row_count for batch in data.Dataset(b"1\n" * 10, "csv", model)] == [4, 4, 2]


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("npy", data.write_npy(np.array(X))),
        ("npz", encode_npz(x=X, y=[1, 2])),
        ("json", json.dumps({"inputs": {"features": X}, "targets": ["a", "b"], "sample_weight": [1, 2]}).encode()),
        ("ndjson", encode_ndjson([{"inputs": X[0], "targets": 2}] * 2).encode()),
        ("csv", b'Title\nid,a,b,label\n"x",1.5,2,a\ny,3,4e1,b\n'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dataset_corrupt_file_is_read_or_raises_layerserve_error(format, content):
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(400):
        corrupt = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(corrupt))
            corrupt[offset : offset + rng.choice([0, 1, 1, 1, 4])] = bytes([rng.choice([*content, 0, 255])])
        try:
            read_rows(bytes(corrupt), format, SINGLE_INPUT_MODEL, labelled=format != "npy")
        except LayerserveError:
            rejected_count += 1
    assert rejected_count > 100
