"""Discovery of a model's files on disk."""

import pytest

from layerserve.errors import ModelError
from layerserve.formats import find_model_files
from tests.formats.model_files import KERAS_CASE, TFJS_CASE, TFJS_FILES, load_spec
from tests.topologies import build_layer_entry, build_sequential_topology, build_tfjs_files


def test_find_model_files_shared_directory_excludes_other_model(tmp_path):
    for name, content in (TFJS_FILES | {"other.keras": KERAS_CASE.path.read_bytes()}).items():
        (tmp_path / name).write_bytes(content)
    assert set(find_model_files(tmp_path / "model.json")) == set(TFJS_CASE.files)
    assert set(find_model_files(tmp_path / "other.keras")) == {"other.keras"}


def test_find_model_files_shard_path_outside_directory_is_excluded(tmp_path):
    topology = build_sequential_topology([1], build_layer_entry("Dense", name="d", units=1, use_bias=False))
    files = build_tfjs_files(topology, {"d/kernel": [[1.0]]})
    (tmp_path / "outside.bin").write_bytes(files["weights.bin"])
    json_path = tmp_path / "model/model.json"
    json_path.parent.mkdir()
    for shard_path in ("../outside.bin", str(tmp_path / "outside.bin")):
        json_path.write_bytes(files["model.json"].replace(b"weights.bin", shard_path.encode()))
        with pytest.raises(ModelError, match="is missing"):
            load_spec(find_model_files(json_path))
