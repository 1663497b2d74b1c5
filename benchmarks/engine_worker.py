"""The worker process of engine.py. Each loader returns a function that predicts `x`.

The loaders import their engines, because no environment has all of them.
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from benchmarks.contenders import ABSOLUTE_TOLERANCE, SAVED_MODEL
from benchmarks.models import get_model_path, load_examples
from benchmarks.timing import sample_durations
from benchmarks.workers import ParentConnection

PredictFunction: TypeAlias = Callable[[], np.ndarray]


def load_layerserve(model_name: str, x: np.ndarray, thread_count: int, suffix: str = ".keras") -> PredictFunction:
    import layerserve

    return partial(layerserve.load(get_model_path(model_name, suffix), threads=thread_count).predict, x)


def create_onnx_session(model_name: str, thread_count: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session_options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(get_model_path(model_name, ".onnx"), session_options)


def load_onnx_runtime(model_name: str, x: np.ndarray, thread_count: int) -> PredictFunction:
    session = create_onnx_session(model_name, thread_count)
    return lambda: session.run(None, {"x": x})[0]


def load_openvino(model_name: str, x: np.ndarray, thread_count: int) -> PredictFunction:
    sys.modules["openvino_telemetry"] = None  # disables usage reporting, should that package be installed
    import openvino

    core = openvino.Core()
    model = core.read_model(get_model_path(model_name, ".onnx"))
    model.reshape(list(x.shape))
    # By default, OpenVINO computes in bfloat16 on processors that support it.
    config = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x))

    def run_inference() -> np.ndarray:
        request.infer(share_outputs=True)
        return request.get_output_tensor().data

    return run_inference


def load_litert(model_name: str, x: np.ndarray, thread_count: int) -> PredictFunction:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(get_model_path(model_name, ".tflite")), num_threads=thread_count)
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(input_index, x.shape)
    interpreter.allocate_tensors()

    def run_inference() -> np.ndarray:
        interpreter.set_tensor(input_index, x)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return run_inference


def load_tensorflow(model_name: str, x: np.ndarray, thread_count: int) -> PredictFunction:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    tf.config.threading.set_inter_op_parallelism_threads(thread_count)
    model = tf.saved_model.load(str(get_model_path(model_name, ".savedmodel")))
    tensor = tf.constant(x)

    def run_inference() -> np.ndarray:
        (output,) = model.signatures["serving_default"](tensor).values()
        return output.numpy()

    return run_inference


TENSORFLOW = "TensorFlow"
PEER_LOADERS = {"ONNX Runtime": load_onnx_runtime, "OpenVINO": load_openvino, "LiteRT": load_litert}
LOADERS = PEER_LOADERS | {TENSORFLOW: load_tensorflow, SAVED_MODEL: partial(load_layerserve, suffix=".savedmodel")}


def serve_turns(
    parent: ParentConnection, engine_name: str, model_name: str, thread_count: int, batch_size: int, turn_seconds: float
) -> None:
    """Verify the engine's outputs, then send the median seconds per call for each turn."""
    x, expected = load_examples(model_name, batch_size)
    try:
        predict = LOADERS.get(engine_name, load_layerserve)(model_name, x, thread_count)
        np.testing.assert_allclose(predict(), expected, rtol=1e-5, atol=ABSOLUTE_TOLERANCE)
    except Exception as error:
        if engine_name not in PEER_LOADERS:
            raise
        first_line = str(error).strip().partition("\n")[0]
        sys.exit(f'{engine_name} failed on model "{model_name}": {type(error).__name__}: {first_line}')
    while True:
        parent.wait_for_turn()
        parent.send_measurement(statistics.median(sample_durations(predict, turn_seconds)))


if __name__ == "__main__":
    connection = ParentConnection()
    serve_turns(connection, **connection.arguments)
