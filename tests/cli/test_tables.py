"""`--keep`, and the feature names of a fit."""

from pathlib import Path

import pytest

from tests.server import build_linear_model


@pytest.fixture
def linear_model(cli):
    Path("linear").mkdir()
    for name, content in build_linear_model(2, width=2).items():
        Path("linear", name).write_bytes(content)
    return "linear"


def test_predict_keep_copies_column_of_every_file(cli, linear_model):
    Path("a.csv").write_text("id,a,b\n007,1,2\n")
    Path("b.ndjson").write_text('{"id": 8, "a": 3, "b": 4}')
    result = cli("predict", linear_model, "a.csv", "b.ndjson", "--keep", "id", "--columns", "a,b")
    assert result.out == "id,dense_0,dense_1\n007,2.0,4.0\n8,6.0,8.0\n"
    assert "--keep" in cli("predict", linear_model, "a.csv", "--keep", "id", "-o", "out.npy", status=2).err


def test_fit_csv_header_orders_validation_and_prediction_columns(cli, linear_model):
    Path("train.csv").write_text("a,b,p,q\n1,2,2,4\n")
    Path("swapped.csv").write_text("b,a,p,q\n2,1,2,4\n")
    arguments = ("--target", "p,q", "--loss", "mse", "--optimizer", "sgd", "--validation-data", "swapped.csv")
    history = cli("fit", linear_model, "train.csv", "-o", "fitted.keras", *arguments, "--json").json["history"]
    assert history["val_loss"] == [0]
    assert cli("predict", "fitted.keras", "swapped.csv", "--json").json["predictions"] == [[2, 4]]
