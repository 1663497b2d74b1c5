"""The fixture cases, archive utilities and assertions that the format tests share."""

import io
import zipfile

import numpy as np

from layerserve.formats import LoadLimits, bind_weights, read_model
from tests.fixtures import get_fixture_case
from tests.topologies import build_layer_entry, compute_reference_outputs, read_case_files

TFJS_CASE = get_fixture_case("tfjs-mlp")
KERAS_CASE = get_fixture_case("keras3-mlp")
H5_CASE = get_fixture_case("keras2-mlp")
TFJS_FILES = read_case_files(TFJS_CASE)
KERAS_FILES = read_case_files(KERAS_CASE)
H5_FILES = read_case_files(H5_CASE)
DENSE_ENTRY = build_layer_entry("Dense", name="dense", units=2)


def load_spec(files, **limits):
    """Return the spec in `files` with its weights bound. `limits` are fields of LoadLimits."""
    return bind_weights(read_model(files, LoadLimits(**limits))).spec


def assert_files_match_case(files, case):
    """Assert that the model in `files` computes the outputs that the framework recorded for `case`."""
    outputs = compute_reference_outputs(load_spec(files), *case.inputs)
    for actual, expected in zip(outputs, case.outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def create_zip(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def extract_zip(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
