"""Records the results of Keras and tfjs. Requires tensorflow, keras, tf_keras, and @tensorflow/tfjs on NODE_PATH."""

import json
import subprocess
import warnings
from pathlib import Path

import keras
import numpy as np
import tf_keras

from tests.fixtures import get_fixture_case
from tests.training.reference import (
    CLASS_COUNT,
    EVALUATE_SCENARIOS,
    EXPECTED_RESULTS_PATH,
    FIT_SCENARIOS,
    LAYER_FAMILIES,
    MODELS_DIRECTORY,
    RESUMED_OPTIMIZERS,
    STEP_COUNT,
    generate_array,
    generate_scenario_arguments,
    get_model_path,
)

FRAMEWORKS = {"keras2": tf_keras, "keras3": keras}


def get_framework(name):
    """Return the Keras module for a model whose `name` starts with its dialect."""
    return FRAMEWORKS[name.partition("-")[0]]


def build_keras_model(framework, model_type):
    layers = framework.layers
    regularizers = framework.regularizers
    constraints = framework.constraints
    framework.utils.set_random_seed(1)
    if model_type == "deep":  # tests the order in which the optimizer saves its slots
        ids = framework.Input((STEP_COUNT,))
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Reshape((STEP_COUNT, 1))(ids))
        x = layers.MultiHeadAttention(2, 2)(x, x)
        nested_model = framework.Sequential(
            [layers.Dense(4, trainable=False), layers.BatchNormalization(), layers.Dense(4, "tanh")]
        )
        return framework.Model(ids, layers.Dense(CLASS_COUNT)(nested_model(layers.GlobalAveragePooling1D()(x))))
    if model_type == "masked":
        embedding = layers.Embedding(6, 4, mask_zero=True)
        return framework.Sequential([framework.Input((STEP_COUNT,)), embedding, layers.Dense(CLASS_COUNT, "softmax")])
    if model_type == "regularized":
        stack = [
            layers.Dense(4, trainable=False, kernel_regularizer=regularizers.L2(0.1)),
            layers.Dense(4, activity_regularizer=regularizers.L1(0.05), kernel_constraint=constraints.MaxNorm(0.7)),
            layers.Dense(
                4, kernel_regularizer=regularizers.OrthogonalRegularizer(0.3), bias_constraint=constraints.NonNeg()
            ),
            layers.Dense(
                CLASS_COUNT, kernel_constraint=constraints.UnitNorm(), bias_regularizer=regularizers.L1L2(0.1, 0.1)
            ),
        ]
    elif model_type == "sequence":
        stack = [layers.Dense(STEP_COUNT * CLASS_COUNT), layers.Reshape((STEP_COUNT, CLASS_COUNT))]
    else:  # the model type is the output activation
        stack = [layers.Dense(5, "tanh"), layers.Dense(CLASS_COUNT, model_type)]
    return framework.Sequential([framework.Input((4,)), *stack])


def deserialize_config(module, value):
    """Return `value` with each {"class_name", "config"} replaced by an instance of that class of `module`."""
    if isinstance(value, list):
        return [deserialize_config(module, item) for item in value]
    if not isinstance(value, dict):
        return value
    schedules = getattr(module, "schedules", None)
    config = {key: deserialize_config(schedules, item) for key, item in value["config"].items()}
    return getattr(module, value["class_name"])(**config)


def serialize_array(value):
    return np.asarray(value, float).round(7).tolist()


def serialize_metrics(metrics):
    return {name: serialize_array(value) for name, value in metrics.items()}


def record_fit(model, x, y, **options):
    history = model.fit(x, y, verbose=0, **{"shuffle": False, "batch_size": 5} | options).history
    return {"history": serialize_metrics(history), "predictions": serialize_array(model(x[:3]))}


def record_keras_scenario(dialect, scenario, should_evaluate):
    framework = FRAMEWORKS[dialect]
    framework.backend.clear_session()
    path = get_model_path(dialect, scenario.model_type)
    if not path.exists():
        build_keras_model(framework, scenario.model_type).save(path)
    model = framework.models.load_model(path, compile=False)
    modules = {"loss": framework.losses, "optimizer": framework.optimizers}
    settings = {
        key: deserialize_config(modules.get(key, framework.metrics), value)
        for key, value in scenario.compile_settings.items()
    }
    model.compile(**settings, run_eagerly=True)
    x, y, options = generate_scenario_arguments(scenario)
    if "early_stopping" in options:
        options["callbacks"] = [framework.callbacks.EarlyStopping(**options.pop("early_stopping"))]
    record = {}
    if should_evaluate:
        record["results"] = serialize_metrics(model.evaluate(x, y, verbose=0, return_dict=True, **options))
    return record | record_fit(model, x, y, **options)


def record_resumed_fit(name, optimizer_config):
    framework = get_framework(name)
    model_type = "deep" if "deep" in name else "linear"
    model = build_keras_model(framework, model_type)
    x = generate_array(model_type, "inputs")
    y = generate_array(model_type, "normal")
    optimizers = framework.optimizers.legacy if "legacy" in name else framework.optimizers
    model.compile(deserialize_config(optimizers, optimizer_config), "mse", run_eagerly=True)
    record_fit(model, x, y)
    model.save(MODELS_DIRECTORY / name)
    return record_fit(model, x, y)


def record_layer_family(name):
    case = get_fixture_case(name)
    framework = get_framework(name)
    model = framework.models.load_model(case.path, compile=False)
    for layer in model._flatten_layers():  # layerserve's dropout masks differ from Keras's
        assert not any(getattr(layer, key, 0) for key in ("rate", "dropout", "recurrent_dropout")), layer.name
    model.compile(framework.optimizers.SGD(0.1, global_clipnorm=1.0), ["mse"] * len(case.outputs), run_eagerly=True)
    x = case.inputs[0] if len(case.inputs) == 1 else case.inputs
    zeros = [0 * y for y in case.outputs]
    loss = model.fit(x, zeros[0] if len(zeros) == 1 else zeros, verbose=0, shuffle=False).history["loss"]
    last_values = np.concatenate([np.ravel(y)[-3:] for y in keras.tree.flatten(model(x))])
    return serialize_metrics({"loss": loss, "last_values": last_values})


def build_tfjs_job(model_type, target_type, **fields):
    x = generate_array(model_type, "inputs")
    y = generate_array(model_type, target_type)
    return {"activation": model_type, "x": x.tolist(), "y": y.tolist(), **fields}


def record_tfjs_scenarios(scenarios):
    jobs = {
        f"tfjs {name}": build_tfjs_job(
            scenario.model_type,
            scenario.target_type,
            compileSettings=scenario.compile_settings,
            callOptions=scenario.call_options,
            shouldEvaluate=name in EVALUATE_SCENARIOS,
        )
        for name, scenario in scenarios.items()
        if "tfjs" in scenario.dialects
    }
    for name, optimizer_config in RESUMED_OPTIMIZERS.items():
        if name.startswith("tfjs"):
            jobs[name] = build_tfjs_job("linear", "normal", resumedOptimizer=optimizer_config)
    command = ["node", str(Path(__file__).with_suffix(".cjs")), str(MODELS_DIRECTORY)]
    process = subprocess.run(command, input=json.dumps(jobs), text=True, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def main():
    warnings.simplefilter("ignore")
    MODELS_DIRECTORY.mkdir(exist_ok=True)
    scenarios = EVALUATE_SCENARIOS | FIT_SCENARIOS
    records = record_tfjs_scenarios(scenarios)
    for name, scenario in scenarios.items():
        for dialect in sorted(FRAMEWORKS.keys() & scenario.dialects):
            records[f"{dialect} {name}"] = record_keras_scenario(dialect, scenario, name in EVALUATE_SCENARIOS)
    for name, optimizer_config in RESUMED_OPTIMIZERS.items():
        if name.startswith("keras"):
            records[name] = record_resumed_fit(name, optimizer_config)
    records |= {name: record_layer_family(name) for name in LAYER_FAMILIES}
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    EXPECTED_RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
