"""`layerserve evaluate` and `fit`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.reference import KERAS_REFERENCE


@pytest.mark.parametrize(
    "arguments", [["samples.csv"], ["samples.npz"], ["labelled.json"], ["x.npy", "--targets", "y.npy"]]
)
def test_evaluate_each_data_format_matches_keras(cli, arguments):
    for name, array in np.load("samples.npz").items():
        np.save(name, array)
    output = cli("evaluate", "digits", *arguments, "--json").json
    assert output == {"results": pytest.approx(KERAS_REFERENCE["results"], rel=1e-4), "samples": 100}


def test_evaluate_confusion_matrix_option_prints_table(cli):
    lines = [line.split() for line in cli("evaluate", "digits", "samples.csv", "--confusion-matrix").out.splitlines()]
    assert ["accuracy", "0.99"] in lines
    assert sum(int(line[1 + digit]) for digit, line in enumerate(lines[-10:])) == 99


def test_fit_new_head_improves_accuracy_and_preserves_frozen_weights(cli):
    head = '{"class_name": "Dense", "config": {"units": 10, "activation": "softmax", "name": "head"}}'
    cli("edit", "digits", "new.keras", "--pop", "1", "--freeze-all", "--add", head)
    assert cli("summary", "new.keras", "--json").json["params"]["trainable"] == 650
    options = ["--optimizer", "adam", "--learning-rate", "0.03", "--loss", "sparse_categorical_crossentropy"]
    options += ["--epochs", "12", "--validation-split", "0.2", "--metric", "accuracy", "--json"]
    history = cli("fit", "new.keras", "samples.csv", "-o", "tuned", *options).json["history"]
    assert len(history["val_loss"]) == 12
    assert history["accuracy"][0] < 0.6 < 0.9 < history["accuracy"][-1]
    cli("weights", "digits", "before.npz")
    cli("weights", "tuned/model.json", "after.npz")
    assert np.array_equal(np.load("before.npz")["arr_0"], np.load("after.npz")["arr_0"])


def test_fit_image_directories_become_labels(cli):
    samples = np.load("samples.npz")
    for index, (image, digit) in enumerate(zip(samples["x"], samples["y"], strict=True)):
        directory = Path("images", "seven" if digit == 7 else "other")
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    head = '{"class_name": "Dense", "config": {"units": 2, "activation": "softmax"}}'
    cli("edit", "digits", "new.keras", "--pop", "1", "--add", head)
    options = ["--optimizer", "adam", "--learning-rate", "0.03", "--loss", "categorical_crossentropy", "--epochs", "8"]
    cli("fit", "new.keras", "images", "-o", "tuned.keras", *options)
    cli("edit", "tuned.keras", "named.keras", "--labels", "no,yes")
    for name, label in (("tuned.keras", "seven"), ("named.keras", "yes")):
        assert cli("predict", name, "seven.png", "--top-k", "1", "--json").json["predictions"][0][0]["label"] == label


def test_fit_one_batch_reduces_loss(cli):
    history = cli("fit", "digits", "samples.npz", "-o", "next.keras", "--one-batch", "--json").json["history"]
    assert len(history["loss"]) == 1
    assert (
        cli("evaluate", "next.keras", "samples.npz", "--json").json["results"]["loss"]
        < KERAS_REFERENCE["results"]["loss"]
    )
