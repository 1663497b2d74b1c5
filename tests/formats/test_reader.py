"""Format detection: every packaging of a model gives the same result, and other files are rejected with the cause."""

import io
import itertools
import json
import pickle
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from layerserve.errors import ModelError
from layerserve.formats import bind_weights, read_model
from layerserve.formats.snapshot import write_snapshot
from tests.fixtures import get_fixture_case
from tests.formats.model_files import (
    DENSE_ENTRY,
    H5_CASE,
    H5_FILES,
    KERAS_CASE,
    KERAS_FILES,
    TFJS_CASE,
    TFJS_FILES,
    assert_files_match_case,
    create_zip,
    extract_zip,
    load_spec,
)
from tests.formats.tensorflow.graph_files import read_graph_files
from tests.topologies import (
    build_json_files,
    build_layer_entry,
    build_sequential_topology,
    get_weight_arrays,
    read_case_files,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
SHARD_NAME = next(name for name in TFJS_FILES if name != "model.json")


def add_name_prefix(files, prefix):
    return {f"{prefix}{name}": content for name, content in files.items()}


PACKAGERS = {
    "zip": lambda files: {"upload": create_zip(files)},
    "macos-zip-of-directory": lambda files: {
        "m.zip": create_zip(add_name_prefix(files, "my model/") | add_name_prefix(files, "__MACOSX/my model/._"))
    },
    "windows-paths": lambda files: add_name_prefix(files, "C:\\models\\"),
    "parent-directory-paths": lambda files: {"m.zip": create_zip(add_name_prefix(files, "../../"))},
    "unrelated-files": lambda files: files | {"notes.json": b"{broken", "README.md": b"# hi", "data.json": b"[1]"},
}


@pytest.mark.parametrize("case", [TFJS_CASE, KERAS_CASE, H5_CASE], ids=lambda case: case.name)
@pytest.mark.parametrize("packaging", PACKAGERS)
def test_read_model_any_packaging_returns_same_model(case, packaging):
    assert_files_match_case(PACKAGERS[packaging](read_case_files(case)), case)


@pytest.mark.parametrize("case", [KERAS_CASE, H5_CASE], ids=lambda case: case.name)
@pytest.mark.parametrize("file_name", ["model.keras", "model.h5", "model.json", "blob"])
def test_read_model_any_file_name_detects_format_by_content(case, file_name):
    assert_files_match_case({file_name: case.path.read_bytes()}, case)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "expected a tfjs model.json.*no files"),
        ({"model.onnx": b"\x08\x07"}, '"model.onnx" is an ONNX model'),
        ({"notes.txt": b"text"}, 'got "notes.txt"'),
        ({"1/saved_model.pb": b"", "1/variables/variables.index": b""}, "contains no graph"),
        ({"ckpt.index": b""}, "checkpoint"),
        (build_json_files({"format": "graph-model", "modelTopology": {"node": []}}), "graph has no outputs"),
        (build_json_files({"modelTopology": json.dumps({"node": []}), "weightsManifest": []}), "graph has no outputs"),
        ({"model.weights.h5": extract_zip(KERAS_FILES["model.keras"])["model.weights.h5"]}, "only weights.*to_json"),
        ({"model.h5": LFS_POINTER}, "Git LFS.*git lfs pull"),
        (TFJS_FILES | {SHARD_NAME: LFS_POINTER}, "Git LFS"),
        (build_json_files(build_sequential_topology([3], DENSE_ENTRY)) | {"weights.h5": LFS_POINTER}, "Git LFS"),
        ({"model.h5": b"\n<!DOCTYPE html><html>"}, "web page"),
        ({"model.json": TFJS_FILES["model.json"]}, f'shard "{SHARD_NAME}" is missing'),
        (TFJS_FILES | {SHARD_NAME: TFJS_FILES[SHARD_NAME][:-4]}, "shard is truncated"),
        ({"model.json": TFJS_FILES["model.json"][:-9]}, "not valid JSON"),
        ({"model.keras": KERAS_FILES["model.keras"][:-40]}, "corrupt or incomplete zip"),
        ({"model.h5": H5_FILES["model.h5"][:3000]}, "corrupt or incomplete HDF5"),
        ({"a.h5": H5_FILES["model.h5"], "b.h5": H5_FILES["model.h5"]}, 'several: "a.h5", "b.h5"'),
        ({"m.zip": create_zip(H5_FILES, zipfile.ZIP_BZIP2)}, "deflate"),
        (build_json_files(build_sequential_topology([3], DENSE_ENTRY)), "no weights.*initialize=true"),
        (
            build_json_files(build_sequential_topology([3], build_layer_entry("Dense", name="\ud800", units=1))),
            "not valid Unicode",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_unusable_files_raises_error_with_cause(files, message):
    with pytest.raises(ModelError, match=message):
        load_spec(files)


def create_hdf5_data_set():
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["images"] = np.zeros(4)
    return buffer.getvalue()


# Each has only the first bytes of its format.
FOREIGN_FILES = {
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\x14\0",
    "ONNX": b"\x08\x08\x12\x07tf2onnx\x1a\x061.16.1",
    "PyTorch": create_zip({"model/data.pkl": pickle.dumps({}, 2), "model/version": b"3"}),
    "PyTorch file": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "safetensors": (40).to_bytes(8, "little") + b'{"weight":{"dtype":"F32"',
    "pickle": pickle.dumps({"weights": [1.0]}),
    "Python pickle": pickle.dumps(np.zeros(2), 2),
}
SIDE_FILES = {
    "tokenizer.json": json.dumps({"class_name": "Tokenizer", "config": {"word_index": "{}"}}).encode(),
    "vocabulary.json": json.dumps({"layers": 1, "class_name": 2, "model_config": 3}).encode(),
    "hyperparameters.json": json.dumps({"layers": [64, 32], "model_config": {"units": 2}}).encode(),
    "metadata.json": b'{"step": 1}\n{"step": 2}',
    "train.h5": create_hdf5_data_set(),
    "images.zip": b"PK\x03\x04 incomplete",
    "graph.pbtxt": b'node { name: "x" }',
    "scaler.pkl": FOREIGN_FILES["pickle"],
    "model.tflite": FOREIGN_FILES["TensorFlow Lite"],
}
FILES_BY_FORMAT = {"tfjs": TFJS_FILES, "keras": KERAS_FILES, "h5": H5_FILES} | {
    name: read_graph_files(name) for name in ("tf1", "frozen", "tfjs-quantized")
}


@pytest.mark.parametrize("description", FOREIGN_FILES)
def test_read_model_foreign_file_is_named_by_content(description):
    with pytest.raises(ModelError, match=f'"upload" is an? .*{description}'):
        read_model({"upload": FOREIGN_FILES[description]})


@pytest.mark.parametrize("file_format", FILES_BY_FORMAT)
def test_read_model_side_files_do_not_change_model(file_format):
    files = FILES_BY_FORMAT[file_format]
    expected = write_snapshot(read_model(files))
    for side_files in (*({name: content} for name, content in SIDE_FILES.items()), SIDE_FILES):
        assert write_snapshot(read_model(side_files | files)) == expected, list(side_files)


def test_read_model_model_among_assets_is_ignored():
    files = FILES_BY_FORMAT["tf1"] | add_name_prefix(TFJS_FILES | H5_FILES, "assets/")
    assert read_model(files).graph.format == "saved_model"


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(FILES_BY_FORMAT, 2)))
def test_read_model_two_models_in_any_formats_are_rejected(first, second):
    files = add_name_prefix(FILES_BY_FORMAT[first], "a/") | add_name_prefix(FILES_BY_FORMAT[second], "b/")
    with pytest.raises(ModelError, match=r'one model, got several: "a/.*", "b/'):
        read_model(files)


@pytest.mark.parametrize(("first", "second"), [("tfjs", "h5"), ("tfjs", "frozen"), ("h5", "frozen"), ("keras", "tf1")])
def test_read_model_stored_version_with_two_formats_returns_same_model_as_before(first, second):
    spec = read_model(FILES_BY_FORMAT[second] | FILES_BY_FORMAT[first], is_stored=True)
    assert write_snapshot(spec) == write_snapshot(read_model(FILES_BY_FORMAT[first]))


def test_read_model_flipped_bit_in_archive_fails_crc_check():
    members = extract_zip(KERAS_FILES["model.keras"])
    content = bytearray(create_zip(members, zipfile.ZIP_STORED))
    content[content.find(members["model.weights.h5"]) + len(members["model.weights.h5"]) - 9] ^= 1
    with pytest.raises(ModelError, match="CRC"):
        load_spec({"model.keras": bytes(content)})


def test_read_model_pickled_result_binds_same_weights():
    spec = read_model(get_fixture_case("keras3-nested").files)
    unpickled_spec = pickle.loads(pickle.dumps(spec))
    expected = get_weight_arrays(bind_weights(spec).spec)
    np.testing.assert_equal(get_weight_arrays(bind_weights(unpickled_spec).spec), expected)


def test_formats_import_does_not_import_numba():
    code = "import sys, layerserve.formats; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
