"""Files that each release of Keras wrote, with its own results. tests/fixtures/generators/releases.py records them."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import layerserve
from layerserve.formats import read_model

RELEASES_DIRECTORY = Path(__file__).parents[2] / "fixtures/releases"
CORRUPT_FILE_ID = "keras-3.2.1-functional.keras"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def list_model_files(stem=""):
    return [
        pytest.param(zipfile.Path(path, name), id=f"{path.stem}-{name}")
        for path in sorted(RELEASES_DIRECTORY.glob("*.zip"))
        for name in zipfile.ZipFile(path).namelist()
        if name.startswith(stem) and not name.endswith(".npz") and f"{path.stem}-{name}" != CORRUPT_FILE_ID
    ]


def load_case(member, directory):
    """Return the model in the archive `member`, its inputs in the form that `predict` takes, and all arrays."""
    (directory / member.name).write_bytes(member.read_bytes())
    with (member.parent / f"{member.stem}.npz").open("rb") as file:
        arrays = dict(np.load(file))
    inputs = {name.removeprefix("x/"): array for name, array in arrays.items() if name.startswith("x/")}
    return layerserve.load(directory / member.name), inputs if len(inputs) > 1 else inputs.popitem()[1], arrays


def assert_outputs_match(model, inputs, arrays, prefix):
    outputs = model.predict(inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    assert len(outputs) == sum(name.startswith(f"{prefix}/") for name in arrays)
    for index, output in enumerate(outputs):
        assert output.shape == arrays[f"{prefix}/{index}"].shape
        np.testing.assert_allclose(output, arrays[f"{prefix}/{index}"], **TOLERANCE)


@pytest.mark.parametrize("member", list_model_files())
def test_predict_file_of_each_release_matches_that_release(member, tmp_path):
    model, inputs, arrays = load_case(member, tmp_path)
    assert_outputs_match(model, inputs, arrays, "y")


@pytest.mark.parametrize("member", list_model_files("sequential"))
def test_evaluate_and_training_step_resume_saved_state_of_each_release(member, tmp_path):
    model, inputs, arrays = load_case(member, tmp_path)
    np.testing.assert_allclose(model.evaluate(inputs, arrays["t"])["loss"], arrays["loss"], **TOLERANCE)
    if "f/0" in arrays:
        model.train_on_batch(inputs, arrays["t"])
        assert_outputs_match(model, inputs, arrays, "f")


def test_read_model_shared_layer_of_keras_3_2_is_rejected_unless_stored():
    files = {"model.keras": zipfile.Path(RELEASES_DIRECTORY / "keras-3.2.1.zip", "functional.keras").read_bytes()}
    with pytest.raises(layerserve.ModelError, match=r"is called 2 times, and Keras 3\.2\.1 did not save which call"):
        read_model(files)
    assert len(layerserve.Model(read_model(files, is_stored=True)).outputs) == 3
