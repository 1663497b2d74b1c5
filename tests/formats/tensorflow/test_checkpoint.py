"""Checkpoints and constants: every dtype has TensorFlow's values, and a corrupt file is rejected with the cause."""

import random

import numpy as np
import pytest

from layerserve.errors import LimitError, ModelError
from layerserve.formats import read_model
from layerserve.formats.tensorflow.crc32c import compute_masked_crc32c
from layerserve.formats.tensorflow.schemas import MESSAGE_CLASSES
from tests.formats.tensorflow.graph_files import (
    GRAPH_DIRECTORY,
    INDEX_NAME,
    SHARD_NAME,
    parse_index_table,
    read_graph_files,
    write_index_table,
)

TF1_FILES = read_graph_files("tf1")


def compute_reference_crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def edit_entry(key, **fields):
    table = parse_index_table(TF1_FILES[INDEX_NAME])
    entry = MESSAGE_CLASSES["BundleEntry"].FromString(table[key])
    for name in fields:
        entry.ClearField(name)
    entry.MergeFrom(MESSAGE_CLASSES["BundleEntry"](**fields))
    return TF1_FILES | {INDEX_NAME: write_index_table(table | {key: entry.SerializeToString()})}


def flip_bit(name, offset):
    content = bytearray(TF1_FILES[name])
    content[offset] ^= 1
    return TF1_FILES | {name: bytes(content)}


@pytest.mark.parametrize("size", [*range(10), 63, 64, 65, 65_535, 65_536, 65_540, 140_001])
def test_crc32c_any_size_matches_bitwise_definition(size):
    assert compute_reference_crc32c(b"123456789") == 0xE3069283
    content = random.Random(size).randbytes(size)
    crc = compute_reference_crc32c(content)
    assert compute_masked_crc32c(content) == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def test_read_model_every_dtype_has_tensorflow_values():
    graph = read_model(read_graph_files("tensors")).graph
    nodes = {name: node for function in graph.functions.values() for name, node in function.nodes.items()}
    with np.load(GRAPH_DIRECTORY / "tensors/expected.npz") as archive:
        for dtype, expected in archive.items():
            expected = expected.astype(object) if dtype == "string" else expected
            np.testing.assert_array_equal(graph.variables[dtype].array, expected, strict=True)
            np.testing.assert_array_equal(nodes[f"packed_{dtype}"].attributes["value"], expected, strict=True)
            padded = np.full((2, 2), expected[0, 1], expected.dtype)
            np.testing.assert_array_equal(nodes[f"padded_{dtype}"].attributes["value"], padded, strict=True)


def test_read_model_index_with_many_blocks_returns_same_variables():
    index = write_index_table(parse_index_table(TF1_FILES[INDEX_NAME]), entries_per_block=1)
    expected = read_model(TF1_FILES).graph.variables
    actual = read_model(TF1_FILES | {INDEX_NAME: index}).graph.variables
    assert sorted(actual) == ["bias", "kernel/part_0", "kernel/part_1"]
    for name, variable in actual.items():
        np.testing.assert_array_equal(variable.array, expected[name].array)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (flip_bit(SHARD_NAME, 5), 'tensor ".*" in "variables/variables.data.* does not match its checksum'),
        (flip_bit(INDEX_NAME, 20), "block at byte 0 does not match its checksum"),
        (TF1_FILES | {SHARD_NAME: TF1_FILES[SHARD_NAME][:-1]}, "truncated: expected at least 120 bytes.*got 119"),
        (TF1_FILES | {INDEX_NAME: TF1_FILES[INDEX_NAME][:-1]}, "truncated, or is not the index"),
        (TF1_FILES | {SHARD_NAME: b"version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        (TF1_FILES | {INDEX_NAME: read_graph_files("tensors")[INDEX_NAME]}, 'no tensor "bias".*another model'),
        (edit_entry(b"bias", offset=-4), "overlaps"),
        (edit_entry(b"bias", shard_id=3), 'lacks "variables/variables.data-00003-of-00001"'),
        (edit_entry(b"bias", dtype="DT_DOUBLE"), "expected 48 bytes.*got 24"),
        (edit_entry(b"bias", dtype="DT_INT32"), r'expected float32 \[6\] for variable "bias", got int32 \[6\]'),
        (edit_entry(b"bias", dtype="DT_VARIANT"), "dtype variant"),
        (edit_entry(b"bias", shape={"dim": [{"size": 2}, {"size": 3}]}), r"got float32 \[2, 3\]"),
        (edit_entry(b"kernel", shape={"dim": [{"size": 4}, {"size": 2**40}]}), "slices.*do not match its shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_model_corrupt_checkpoint_raises_error_with_cause(files, message):
    with pytest.raises(ModelError, match=message):
        read_model(files)


def test_read_model_huge_declared_shape_raises_limit_error():
    with pytest.raises(LimitError, match="bytes of weights"):
        read_model(edit_entry(b"bias", shape={"dim": [{"size": 2**40}] * 2}))
