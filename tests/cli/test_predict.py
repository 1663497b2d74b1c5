"""`layerserve predict`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.reference import KERAS_REFERENCE, approx_array
from tests.fixtures import get_fixture_case


@pytest.mark.parametrize("name", ["samples.csv", "samples.npz", "labelled.json", "x.npy", "rows.ndjson"])
def test_predict_each_input_format_matches_keras(cli, name):
    x = np.load("samples.npz")["x"]
    np.save("x.npy", x)
    Path("rows.ndjson").write_text("\n".join(map(json.dumps, x.tolist())))
    predictions = np.array(cli("predict", "digits", name, "--json").json["predictions"])
    assert predictions.shape == (100, 10)
    assert predictions[:3] == approx_array(KERAS_REFERENCE["first_rows"])


def test_predict_each_output_format_matches_keras(cli):
    for name in ("out.csv", "out.ndjson", "out.npy", "out.npz"):
        cli("predict", "digits", "seven.png", "-o", name)
    header, row = csv.reader(Path("out.csv").read_text().splitlines())
    assert header[7] == "seven"
    results = (
        np.float32(row),
        json.loads(Path("out.ndjson").read_text()),
        np.load("out.npy"),
        np.load("out.npz")["digit"],
    )
    for result in results:
        assert np.ravel(result) == approx_array(KERAS_REFERENCE["seven"])


def test_predict_image_directory_includes_file_names(cli):
    Path("images").mkdir()
    for name in ("b.png", "a.png"):
        shutil.copy("seven.png", f"images/{name}")
    rows = cli("predict", "digits", "images", "--top-k", "1", "--json").json["predictions"]
    assert [(row["file"], row["digit"][0]["label"]) for row in rows] == [
        ("images/a.png", "seven"),
        ("images/b.png", "seven"),
    ]


def test_predict_layer_from_stdin_returns_layer_output(cli):
    command = [sys.executable, "-m", "layerserve", "predict", "digits", "-", "--format", "csv", "--layer", "scale"]
    process = subprocess.run(command, input=Path("samples.csv").read_bytes(), capture_output=True, check=True)
    scaled = np.loadtxt(process.stdout.splitlines(), delimiter=",", skiprows=1)
    assert scaled == approx_array(np.load("samples.npz")["x"].reshape(100, 64) / 255)


def test_predict_multiple_inputs_and_outputs_match_keras(cli):
    case = get_fixture_case("keras3-two-inputs")
    cli("predict", case.path, case.directory / "io.npz", "-o", "out.npz")
    for actual, expected in zip(np.load("out.npz").values(), case.outputs, strict=True):
        assert actual == approx_array(expected)


def test_predict_failure_preserves_existing_output(cli):
    Path("out.csv").write_text("earlier")
    Path("bad.csv").write_text(Path("samples.csv").read_text() + "1,2\n")
    assert "bad.csv: line 102" in cli("predict", "digits", "samples.csv", "bad.csv", "-o", "out.csv", status=1).err
    assert Path("out.csv").read_text() == "earlier"
    assert not list(Path().glob(".*"))
