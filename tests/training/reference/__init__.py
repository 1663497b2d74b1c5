"""Evaluate and fit scenarios, whose results under Keras and tfjs are recorded in expected_results.json.

`python -m tests.training.reference.generate` rewrites that file and the models. It requires the frameworks.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

MODELS_DIRECTORY = Path(__file__).parent / "models"
EXPECTED_RESULTS_PATH = Path(__file__).parent / "expected_results.json"
ROW_COUNT = 23
STEP_COUNT = 5
CLASS_COUNT = 3

KERAS = ("keras2", "keras3")
KERAS3 = ("keras3",)
TFJS = ("tfjs",)
SPARSE_LOSS = "sparse_categorical_crossentropy"
CATEGORICAL_LOSS = "categorical_crossentropy"
BINARY_LOSS = "binary_crossentropy"
WEIGHTED = {"sample_weight": "weights"}


class Scenario(NamedTuple):
    model_type: str
    target_type: str
    compile_settings: dict
    call_options: dict  # arguments of evaluate or fit; "sample_weight" is an array type of `generate_array`
    dialects: tuple


def get_model_path(dialect, model_type):
    suffix = "" if dialect == "tfjs" else ".h5"
    return MODELS_DIRECTORY / f"{dialect}-{model_type}{suffix}"


def generate_array(model_type, array_type):
    """Return inputs, targets or sample weights. It uses NumPy's legacy generator, whose stream is stable."""
    rng = np.random.RandomState(sum(array_type.encode()))
    leading_shape = (ROW_COUNT, STEP_COUNT) if model_type == "masked" else (ROW_COUNT,)

    def generate_padded_ids(id_limit, length):
        ids = rng.randint(1, id_limit, (ROW_COUNT, length))
        return np.where(np.arange(length) <= rng.randint(0, length, (ROW_COUNT, 1)), ids, 0)

    if array_type == "inputs" and model_type in ("masked", "deep"):
        return generate_padded_ids(6, STEP_COUNT)
    generators = {
        "inputs": lambda: rng.normal(size=(ROW_COUNT, 4)) * 2,
        "normal": lambda: rng.normal(size=(*leading_shape, CLASS_COUNT)),
        "bits": lambda: rng.randint(0, 2, (*leading_shape, CLASS_COUNT)),
        "ids": lambda: rng.randint(0, CLASS_COUNT, leading_shape),
        "one_hot": lambda: np.eye(CLASS_COUNT)[rng.randint(0, CLASS_COUNT, leading_shape)],
        "signs_then_bits": lambda: np.concatenate([rng.choice([-1, 1], (7, 3)), rng.randint(0, 2, (ROW_COUNT - 7, 3))]),
        "labels": lambda: generate_padded_ids(CLASS_COUNT, 2),
        "weights": lambda: rng.uniform(0.2, 2, leading_shape),
    }
    return np.round(generators[array_type](), 3).astype("float32")


def generate_scenario_arguments(scenario):
    """Return `x`, `y` and the keyword arguments with which `scenario` calls evaluate and fit."""
    options = dict(scenario.call_options)
    if "sample_weight" in options:
        options["sample_weight"] = generate_array(scenario.model_type, options["sample_weight"])
    x = generate_array(scenario.model_type, "inputs")
    y = generate_array(scenario.model_type, scenario.target_type)
    return x, y, options


def build_config(class_name, **config):
    return {"class_name": class_name, "config": config}


def build_scenario(model_type, target_type, loss, call_options=(), dialects=KERAS, **compile_settings):
    options = {"batch_size": 5, **dict(call_options)}
    return Scenario(model_type, target_type, {"loss": loss, **compile_settings}, options, dialects)


THRESHOLD_METRICS = [
    build_config("Precision", name="several", thresholds=[0.7, 0.2, 0.5]),
    build_config("Precision", name="top", top_k=2),
    build_config("Recall", name="of_one", top_k=1, class_id=1),
    build_config("TrueNegatives", thresholds=[0.3, 0.6]),
    build_config("AUC", name="low", summation_method="minoring", num_thresholds=11),
    build_config("AUC", name="high", curve="PR", summation_method="majoring", thresholds=[0.6, 0.3]),
    build_config("AUC", name="pr", curve="PR", label_weights=[1.0, 2.0, 0.5]),
    build_config("AUC", name="labels", multi_label=True, num_labels=3, label_weights=[1.0, 2.0, 0.5]),
    build_config("PrecisionAtRecall", recall=0.6),
    build_config("RecallAtPrecision", precision=0.45, class_id=0),
    build_config("SensitivityAtSpecificity", specificity=0.4, num_thresholds=30),
    build_config("SpecificityAtSensitivity", sensitivity=0.4),
    build_config("FBetaScore", beta=2.0, threshold=0.4),
]
REGRESSION_METRICS = [
    build_config("R2Score", name="columns", class_aggregation=None),
    build_config("R2Score", name="adjusted", class_aggregation="variance_weighted_average", num_regressors=2),
    build_config("RootMeanSquaredError"),
    "mae",
    "cosine_similarity",
]
PER_CLASS_METRICS = [
    build_config("OneHotMeanIoU", num_classes=3, ignore_class=1),
    build_config("OneHotIoU", num_classes=3, target_class_ids=[0, 2]),
    build_config("F1Score", average="macro"),
    build_config("TopKCategoricalAccuracy", k=2),
]
IGNORE_CLASS_LOSS = build_config("SparseCategoricalCrossentropy", ignore_class=1)
# Each of these is also trained for one epoch, which tests the gradient of its loss.
EVALUATE_SCENARIOS = {
    "thresholds": build_scenario("sigmoid", "bits", BINARY_LOSS, metrics=THRESHOLD_METRICS),
    "weighted thresholds": build_scenario(
        "sigmoid", "bits", BINARY_LOSS, WEIGHTED, KERAS3, weighted_metrics=THRESHOLD_METRICS
    ),
    "metrics by name": build_scenario(
        "sigmoid", "bits", "bce", metrics=["AUC", "Precision", "binary_accuracy", "hinge"]
    ),
    "binary iou": build_scenario("sigmoid", "bits", "mse", metrics=[build_config("BinaryIoU", threshold=0.4)]),
    "regression": build_scenario("linear", "normal", "huber", metrics=REGRESSION_METRICS),
    "weighted regression": build_scenario(
        "linear", "normal", "log_cosh", WEIGHTED, weighted_metrics=REGRESSION_METRICS
    ),
    "correlations": build_scenario(
        "linear",
        "normal",
        "mae",
        (),
        KERAS3,
        metrics=[build_config("PearsonCorrelation"), build_config("ConcordanceCorrelation")],
    ),
    "overlaps": build_scenario("softmax", "one_hot", CATEGORICAL_LOSS, metrics=PER_CLASS_METRICS),
    "iou of ids": build_scenario(
        "softmax", "ids", SPARSE_LOSS, metrics=[build_config("MeanIoU", num_classes=3, sparse_y_pred=False)]
    ),
    "hinge converts by batch": build_scenario("linear", "signs_then_bits", "squared_hinge"),
    "categorical hinge": build_scenario("linear", "one_hot", "categorical_hinge"),
    "percentages": build_scenario("sigmoid", "normal", "mape", metrics=["msle"]),
    "cosine": build_scenario("linear", "normal", "cosine_similarity"),
    "poisson": build_scenario("sigmoid", "bits", "poisson"),
    "divergence": build_scenario("softmax", "one_hot", "kl_divergence"),
    "focal": build_scenario(
        "linear", "bits", build_config("BinaryFocalCrossentropy", from_logits=True, apply_class_balancing=True)
    ),
    "focal by class": build_scenario(
        "softmax", "one_hot", build_config("CategoricalFocalCrossentropy", alpha=[0.1, 0.5, 0.9])
    ),
    "sparse focal": build_scenario(
        "softmax", "ids", build_config("SparseCategoricalFocalCrossentropy", ignore_class=2), (), KERAS3
    ),
    "sparse smoothing": build_scenario(
        "softmax", "ids", build_config("SparseCategoricalCrossentropy", label_smoothing=0.2), (), KERAS3
    ),
    "sparse after sigmoid": build_scenario("sigmoid", "ids", SPARSE_LOSS),
    "generalized": build_scenario(
        "softmax", "ids", build_config("CategoricalGeneralizedCrossEntropy", q=0.4), (), KERAS3
    ),
    "weighted sum": build_scenario("linear", "normal", build_config("MeanSquaredError", reduction="sum"), WEIGHTED),
    "unreduced": build_scenario("linear", "normal", build_config("MeanSquaredError", reduction="none"), (), KERAS3),
    "weighted mean": build_scenario(
        "linear", "normal", build_config("MeanSquaredError", reduction="mean_with_sample_weight"), WEIGHTED, KERAS3
    ),
    "dice of rows": build_scenario("sigmoid", "bits", build_config("Dice", axis=[1]), WEIGHTED, KERAS3),
    "weighted tversky": build_scenario(
        "sigmoid", "bits", build_config("Tversky", alpha=0.3, beta=0.8), WEIGHTED, KERAS3
    ),
    "circle": build_scenario("sigmoid", "ids", build_config("Circle", gamma=3.0), {"batch_size": 12}, KERAS3),
    "ctc": build_scenario("sequence", "labels", build_config("CTC"), (), KERAS3),
    "masked": build_scenario(
        "masked",
        "one_hot",
        CATEGORICAL_LOSS,
        metrics=["accuracy", build_config("Precision"), build_config("RootMeanSquaredError")],
    ),
    "masked and weighted": build_scenario(
        "masked", "ids", SPARSE_LOSS, WEIGHTED, metrics=["acc"], weighted_metrics=["acc"]
    ),
    "masked and ignored": build_scenario("masked", "ids", IGNORE_CLASS_LOSS),
    "ignored": build_scenario(
        "softmax", "ids", IGNORE_CLASS_LOSS, metrics=[IGNORE_CLASS_LOSS | {"config": {"ignore_class": 1, "name": "m"}}]
    ),
    "penalties and constraints": build_scenario("regularized", "normal", "mse", loss_weights=[0.5]),
    "tfjs names": build_scenario(
        "sigmoid", "bits", "binaryCrossentropy", (), TFJS, metrics=["accuracy", "ce", "categoricalAccuracy", "MSE"]
    ),
    "tfjs sparse": build_scenario(
        "softmax", "ids", "sparseCategoricalCrossentropy", (), TFJS, metrics=["acc", "crossentropy"]
    ),
    "tfjs hinge": build_scenario("linear", "bits", "hinge", (), TFJS, metrics=["cosine"]),
}
EVALUATE_SCENARIOS = {
    name: scenario._replace(compile_settings=scenario.compile_settings | {"optimizer": "sgd"})
    for name, scenario in EVALUATE_SCENARIOS.items()
}


def build_fit_scenario(optimizer, dialects=KERAS, model_type="linear", **call_options):
    target_type, loss = ("ids", SPARSE_LOSS) if model_type == "softmax" else ("normal", "mean_squared_error")
    options = {"epochs": 2, "shuffle": False, **call_options}
    return build_scenario(model_type, target_type, loss, options, dialects, optimizer=optimizer)


def build_schedule_scenario(class_name, **config):
    return build_fit_scenario(
        build_config("SGD", momentum=0.5, learning_rate=build_config(class_name, **config)), KERAS3
    )


def build_early_stopping_scenario(**settings):
    optimizer = build_config("Adam", learning_rate=0.08)
    return build_fit_scenario(optimizer, KERAS3, epochs=30, validation_split=0.3, early_stopping=settings)


DECAY_CONFIG = {"initial_learning_rate": 0.1, "decay_steps": 4}
FIT_SCENARIOS = {
    **{name: build_fit_scenario(name, KERAS + TFJS) for name in ("adam", "adamax", "adagrad", "adadelta", "rmsprop")},
    "adamw": build_fit_scenario("adamw"),
    "amsgrad": build_fit_scenario(build_config("Adam", learning_rate=0.05, amsgrad=True, beta_2=0.6, clipnorm=0.1)),
    "nadam": build_fit_scenario(build_config("Nadam", learning_rate=0.02, global_clipnorm=0.3)),
    "lion": build_fit_scenario(build_config("Lion", learning_rate=0.01, weight_decay=0.5)),
    "lamb": build_fit_scenario(build_config("Lamb", learning_rate=0.02), KERAS3),
    "centred rmsprop": build_fit_scenario(
        build_config("RMSprop", learning_rate=0.01, centered=True, momentum=0.5, clipvalue=0.05)
    ),
    "exponential": build_schedule_scenario("ExponentialDecay", **DECAY_CONFIG, decay_rate=0.5, staircase=True),
    "inverse time": build_schedule_scenario("InverseTimeDecay", **DECAY_CONFIG, decay_rate=0.5),
    "piecewise": build_schedule_scenario("PiecewiseConstantDecay", boundaries=[2, 6], values=[0.1, 0.01, 0.05]),
    "polynomial": build_schedule_scenario("PolynomialDecay", **DECAY_CONFIG, power=2.0, cycle=True),
    "cosine decay": build_schedule_scenario(
        "CosineDecay", **DECAY_CONFIG, alpha=0.1, warmup_target=0.2, warmup_steps=3
    ),
    "restarts": build_schedule_scenario(
        "CosineDecayRestarts", initial_learning_rate=0.1, first_decay_steps=2.5, m_mul=0.7
    ),
    "class weights": build_fit_scenario("sgd", KERAS + TFJS, "softmax", class_weight={0: 3.0, 1: 1.0, 2: 0.2}),
    "validation": build_fit_scenario("sgd", KERAS + TFJS, validation_split=0.25),
    "early stopping": build_early_stopping_scenario(patience=2),
    "best weights": build_early_stopping_scenario(
        patience=3, min_delta=0.01, restore_best_weights=True, start_from_epoch=2
    ),
}

# The optimizer of each model file that is saved after one epoch, and then trained for another.
# The deep models have biases whose gradient is only rounding noise, which a small epsilon would amplify.
RESUMED_OPTIMIZERS = {
    "keras3-amsgrad.keras": build_config("Adam", learning_rate=0.02, amsgrad=True),
    "keras3-rmsprop.keras": build_config(
        "RMSprop", learning_rate=build_config("ExponentialDecay", **DECAY_CONFIG, decay_rate=0.1), centered=True
    ),
    "keras3-deep.keras": build_config("Adam", learning_rate=0.02, epsilon=0.01),
    "keras2-deep.h5": build_config("Adamax", learning_rate=0.02, epsilon=0.1),
    "keras2-rmsprop.keras": build_config("RMSprop", learning_rate=0.02, momentum=0.5),
    "keras2-sgd.h5": build_config("SGD", learning_rate=0.05, momentum=0.9),
    "keras2-legacy-adam.h5": build_config("Adam", learning_rate=0.02, decay=0.3),
    "keras2-legacy-nadam.h5": build_config("Nadam", learning_rate=0.02),
    "keras2-legacy-rmsprop.h5": build_config("RMSprop", learning_rate=0.02, epsilon=1e-2),
    "keras2-legacy-adagrad.h5": build_config("Adagrad", learning_rate=0.2, epsilon=1e-1),
    "tfjs-adam": build_config("adam", arguments=[0.02]),
    "tfjs-momentum": build_config("momentum", arguments=[0.05, 0.9, True]),
    "tfjs-rmsprop": build_config("rmsprop", arguments=[0.02, 0.8, 0.5, 1e-7, False]),
}

# Fixtures that together contain every layer type with weights. Each runs one SGD step with targets of zero.
LAYER_FAMILIES = [
    f"{dialect}-{family}"
    for dialect in KERAS
    for family in ("attention", "conv-lstm", "convolutions", "encoder-decoder", "normalizations", "recurrent", "nested")
]
