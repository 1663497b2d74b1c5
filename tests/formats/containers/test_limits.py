"""Declared sizes are checked before the memory is allocated."""

import pytest

from layerserve.errors import LimitError
from tests.formats.model_files import DENSE_ENTRY, H5_FILES, create_zip, load_spec
from tests.topologies import (
    build_functional_topology,
    build_initialized_spec,
    build_json_files,
    build_layer_entry,
    build_sequential_topology,
)


def test_load_oversized_manifest_weight_raises_limit_error():
    group = {"paths": ["w"], "weights": [{"name": "w", "shape": [2**30, 2**30]}]}
    document = {"modelTopology": build_sequential_topology([3], DENSE_ENTRY), "weightsManifest": [group]}
    with pytest.raises(LimitError, match="bytes of weights"):
        load_spec(build_json_files(document))


def test_load_oversized_initialized_weight_raises_limit_error():
    with pytest.raises(LimitError, match="bytes of weights"):
        build_initialized_spec(build_sequential_topology([2**30], build_layer_entry("Dense", units=2**20)))


def test_load_oversized_archive_member_raises_limit_error():
    with pytest.raises(LimitError, match="bytes of files"):
        load_spec({"m.zip": create_zip({"m.h5": H5_FILES["model.h5"] + bytes(2**22)})}, max_bytes=2**20)


def test_load_too_many_layers_raises_limit_error():
    topology = build_sequential_topology([3], *[build_layer_entry("ReLU")] * 11)
    with pytest.raises(LimitError, match="layers"):
        load_spec(build_json_files(topology), max_layers=10)


def test_load_too_many_hdf5_objects_raises_limit_error():
    with pytest.raises(LimitError, match="stored objects"):
        load_spec(H5_FILES, max_entries=5)


@pytest.mark.parametrize("depth", [200, 100_000])
def test_load_deeply_nested_json_raises_limit_error(depth):
    with pytest.raises(LimitError, match="nested"):
        load_spec({"model.json": b'{"layers":' + b"[" * depth + b"]" * depth + b"}"})


def test_load_exponentially_many_nested_calls_raises_limit_error():
    two_calls = {"inbound_nodes": [[["x", 0, 0, {}]], [["inner", 0, 0, {}]]]}
    topology = build_layer_entry("ReLU", name="inner")
    for _ in range(20):
        outer_topology = build_functional_topology({"x": [2]}, [], ["inner"])
        outer_topology["config"] |= {"name": "inner", "output_layers": [["inner", 1, 0]]}
        outer_topology["config"]["layers"].append(topology | two_calls)
        topology = outer_topology
    with pytest.raises(LimitError, match="layer calls"):
        build_initialized_spec(topology)


def test_load_too_many_tensors_in_one_call_raises_limit_error(monkeypatch):
    monkeypatch.setattr("layerserve.layers.layer_context.MAX_VALUES", 100)
    call = (build_layer_entry("Concatenate", name="all"), ["x"] * 100)
    with pytest.raises(LimitError, match="100 tensors"):
        build_initialized_spec(build_functional_topology({"x": [1]}, [call], ["all"]))
