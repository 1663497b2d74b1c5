"""`layerserve edit`, `convert` and `weights`."""

import numpy as np
import pytest

import layerserve
from tests.cli.reference import KERAS_REFERENCE, approx_array


def test_edit_set_weights_changes_predictions(cli):
    cli("weights", "digits", "weights.npz")
    np.savez("zeros.npz", *map(np.zeros_like, np.load("weights.npz").values()))
    cli("edit", "digits", "blank.keras", "--set-weights", "zeros.npz")
    assert np.array(cli("predict", "blank.keras", "seven.png", "--json").json["predictions"]) == approx_array(
        [[0.1] * 10]
    )


@pytest.mark.parametrize("is_positional", [False, True])
def test_edit_set_weights_with_reordered_archive_matches_by_name(cli, is_positional):
    model = layerserve.load("digits")
    expected_arrays = [array + 1 for array in model.get_weights()]
    names = [f"arr_{index}" for index in range(len(expected_arrays))] if is_positional else model.weight_names
    np.savez("reversed.npz", **dict(zip(names[::-1], expected_arrays[::-1], strict=True)))
    cli("edit", "digits", "new.keras", "--set-weights", "reversed.npz")
    for array, expected_array in zip(layerserve.load("new.keras").get_weights(), expected_arrays, strict=True):
        np.testing.assert_array_equal(array, expected_array)


def test_edit_set_weights_with_unknown_name_is_rejected(cli):
    arrays = layerserve.load("digits").get_weights()
    np.savez("other.npz", **{f"other/weight{index}": array for index, array in enumerate(arrays)})
    assert "other/weight0" in cli("edit", "digits", "new.keras", "--set-weights", "other.npz", status=1).err


def test_edit_seed_determines_added_weights(cli):
    kernels = []
    for seed in (1, 1, 2):
        layer = '{"class_name": "Dense", "config": {"units": 2}}'
        cli("edit", "digits", "new.keras", "--add", layer, "--seed", seed, "--overwrite")
        kernels.append(layerserve.load("new.keras").get_weights()[-2].tolist())
    assert kernels[0] == kernels[1] != kernels[2]


def test_convert_round_trip_preserves_outputs_and_labels(cli):
    cli("convert", "digits", "web")
    cli("convert", "web", "back.keras")
    [[top_class]] = cli("predict", "back.keras", "seven.png", "--top-k", "1", "--json").json["predictions"]
    assert top_class == {"index": 7, "label": "seven", "score": pytest.approx(KERAS_REFERENCE["seven"][7], abs=1e-5)}
    assert "--overwrite" in cli("convert", "digits", "web", status=2).err
    cli("convert", "digits", "web", "--overwrite")
