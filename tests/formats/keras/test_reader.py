"""The variants of the .keras, .h5 and tfjs formats."""

import base64
import io
import json

import h5py
import numpy as np
import pytest

from tests.fixtures import get_fixture_case
from tests.formats.model_files import (
    H5_CASE,
    KERAS_CASE,
    KERAS_FILES,
    TFJS_CASE,
    TFJS_FILES,
    assert_files_match_case,
    extract_zip,
    load_spec,
)
from tests.topologies import (
    build_json_files,
    build_tfjs_files,
    get_weight_arrays,
)


def split_h5_case():
    """Return the architecture JSON and the content of the weights file of H5_CASE."""
    buffer = io.BytesIO()
    with h5py.File(H5_CASE.path) as model_file, h5py.File(buffer, "w") as weights_file:
        for name in model_file["model_weights"]:
            model_file.copy(f"model_weights/{name}", weights_file, name)
        weights_file.attrs.update(model_file["model_weights"].attrs)
        architecture = model_file.attrs["model_config"]
    return architecture, buffer.getvalue()


def test_read_model_extracted_keras_file_matches_case():
    assert_files_match_case(extract_zip(KERAS_FILES["model.keras"]), KERAS_CASE)


def test_read_model_windows_weight_paths_matches_case():
    members = extract_zip(KERAS_FILES["model.keras"])
    buffer = io.BytesIO()
    with h5py.File(io.BytesIO(members["model.weights.h5"])) as source, h5py.File(buffer, "w") as destination:
        for name in source["layers"]:
            source.copy(f"layers/{name}", destination, f"_layer_checkpoint_dependencies\\{name}")
    assert_files_match_case(members | {"model.weights.h5": buffer.getvalue()}, KERAS_CASE)


@pytest.mark.parametrize(
    "encode_architecture",
    [
        pytest.param(str.encode, id="utf-8"),
        pytest.param(lambda text: json.dumps(text).encode(), id="double-encoded"),
        pytest.param(lambda text: json.dumps(json.loads(text)["config"]).encode(), id="get_config"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="byte-order-mark"),
        pytest.param(lambda text: text.encode("utf-16"), id="utf-16"),
    ],
)
def test_read_model_architecture_with_weights_file_matches_case(encode_architecture):
    architecture, weights = split_h5_case()
    assert_files_match_case({"architecture.json": encode_architecture(architecture), "weights.h5": weights}, H5_CASE)


def test_read_model_weights_with_other_layer_names_match_by_order():
    architecture, weights = split_h5_case()
    files = {"m.json": architecture.replace('"hidden"', '"dense_7"').encode(), "w.h5": weights}
    assert_files_match_case(files, H5_CASE)


@pytest.mark.parametrize("case_name", ["keras3-nested", "keras3-op-reductions"])
def test_read_model_tfjs_conversion_of_keras_file_matches_case(case_name):
    """The converter names weights by their paths, and removes the `module` keys that distinguish ops from layers."""
    case = get_fixture_case(case_name)
    members = extract_zip(case.path.read_bytes())
    arrays = {}
    with h5py.File(io.BytesIO(members["model.weights.h5"])) as file:
        file.visititems(lambda path, item: arrays.update({path: item[()]} if isinstance(item, h5py.Dataset) else {}))
    config = json.loads(
        members["config.json"], object_hook=lambda entry: {key: entry[key] for key in entry if key != "module"}
    )
    assert_files_match_case(build_tfjs_files({"keras_version": "3.16.0", "model_config": config}, arrays), case)


def test_read_model_sharded_bfloat16_weights_match_within_rounding():
    members = extract_zip(KERAS_FILES["model.keras"])
    expected = get_weight_arrays(load_spec(members))
    with h5py.File(io.BytesIO(members.pop("model.weights.h5"))) as weights_file:
        for index, group in enumerate(("layers/dense/vars", "layers/dense_1/vars")):
            with h5py.File(buffer := io.BytesIO(), "w") as shard:
                for name, dataset in weights_file[group].items():
                    shard[f"{group}/{name}"] = (dataset[()].view("u4") >> 16).astype("u2").view("V2")
            members[f"model_{index:05}.weights.h5"] = buffer.getvalue()
    for name, array in get_weight_arrays(load_spec(members)).items():
        np.testing.assert_allclose(array, expected[name], rtol=2**-7)


def test_read_model_inline_weights_matches_case():
    document = json.loads(TFJS_FILES["model.json"])
    (group,) = document.pop("weightsManifest")
    data = base64.b64encode(b"".join(TFJS_FILES[path] for path in group["paths"])).decode()
    files = build_json_files(document | {"weightSpecs": group["weights"], "weightData": data})
    assert_files_match_case(files, TFJS_CASE)
