"""The flags of `evaluate` and `fit` that are generated from the training options."""

import pytest


def test_evaluate_loss_weights_and_weighted_metric_flags_apply(cli):
    baseline = cli("evaluate", "digits", "samples.npz", "--json").json["results"]
    flags = ["--loss-weights", "5", "--weighted-metric", "accuracy"]
    results = cli("evaluate", "digits", "samples.npz", *flags, "--json").json["results"]
    assert results["loss"] == pytest.approx(5 * baseline["loss"])
    assert results["weighted_accuracy"] == pytest.approx(baseline["accuracy"])


@pytest.mark.parametrize("early_stopping", ["0", '{"patience": 0}'], ids=["patience", "json"])
def test_fit_early_stopping_flag_ends_training(cli, early_stopping):
    flags = [
        "--optimizer",
        "sgd",
        "--learning-rate",
        "0",
        "--validation-split",
        "0.5",
        "--early-stopping",
        early_stopping,
    ]
    output = cli("fit", "digits", "samples.npz", "-o", "out.keras", "--epochs", "9", *flags, "--json")
    assert len(output.json["history"]["loss"]) == 2


def test_fit_environment_variables_set_options(cli, monkeypatch):
    monkeypatch.setenv("LAYERSERVE_FIT_EPOCHS", "2")
    monkeypatch.setenv("LAYERSERVE_FIT_METRICS", "acc sparse_top_k_categorical_accuracy")
    history = cli("fit", "digits", "samples.npz", "-o", "out.keras", "--json").json["history"]
    assert list(history) == ["loss", "acc", "sparse_top_k_categorical_accuracy"]
    assert len(history["loss"]) == 2


@pytest.mark.parametrize(("flag", "value"), [("--epochs", "0"), ("--validation-split", "1"), ("--batch-size", "x")])
def test_fit_invalid_flag_value_is_usage_error(cli, flag, value):
    assert flag in cli("fit", "digits", "samples.npz", "-o", "out.keras", flag, value, status=2).err
