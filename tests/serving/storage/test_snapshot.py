"""Snapshots: the store's format for models that the server created."""

import dataclasses

import numpy as np
import pytest

from layerserve import formats
from layerserve.formats.snapshot import read_snapshot, write_snapshot
from layerserve.model import Model
from tests.fixtures import get_fixture_case, list_fixture_cases
from tests.serving.calls import assert_error_response, write_files


def assert_deep_equal(actual, expected):
    assert type(actual) is type(expected)
    if dataclasses.is_dataclass(expected):
        assert_deep_equal(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_deep_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_deep_equal(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def round_trip_snapshot(spec, directory):
    return read_snapshot({path.name: path for path in write_files(directory, write_snapshot(spec)).iterdir()})


@pytest.mark.parametrize(
    "case", [case for case in list_fixture_cases() if "refuse" not in case.metadata], ids=lambda case: case.name
)
def test_snapshot_round_trip_preserves_spec(case, tmp_path):
    spec = Model(formats.read_model(case.files)).spec
    restored_spec = round_trip_snapshot(spec, tmp_path)
    assert_deep_equal(restored_spec, spec)
    assert len(restored_spec.network.list_weights()) == len(spec.network.list_weights())


def test_snapshot_round_trip_preserves_non_json_values(tmp_path):
    metadata = {
        "$": "tuple",
        1: (b"\xff", ..., slice(None, 2), float("nan"), np.float32(0.1), "\ud800", np.zeros((0, 2))),
    }
    spec = dataclasses.replace(formats.read_model(get_fixture_case("tfjs-mlp").files), metadata=metadata)
    assert_deep_equal(round_trip_snapshot(spec, tmp_path), spec)


def test_upload_snapshot_is_rejected(server):
    snapshot = write_snapshot(formats.read_model(get_fixture_case("tfjs-mlp").files))
    assert_error_response(server.upload_model("snapshot", snapshot), 400, "snapshot from a store")
