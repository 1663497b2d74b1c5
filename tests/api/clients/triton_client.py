"""Call a server with tritonclient.http, with default options unless specified, and print the results as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as triton

MODEL_NAME = "api-triton"
client_input = json.load(sys.stdin)
client = triton.InferenceServerClient(sys.argv[1])
client.load_model(MODEL_NAME, config="{}", files={"file:1/model.keras": Path(client_input["file"]).read_bytes()})
metadata = client.get_model_metadata(MODEL_NAME)
assert client.get_model_config(MODEL_NAME)["max_batch_size"] > 0
input_name = metadata["inputs"][0]["name"]
output_name = metadata["outputs"][0]["name"]


def run_inference(inputs, use_binary=True, **options):
    tensor = triton.InferInput(input_name, list(inputs.shape), triton.np_to_triton_dtype(inputs.dtype))
    return (
        client.infer(MODEL_NAME, [tensor.set_data_from_numpy(inputs, use_binary)], **options)
        .as_numpy(output_name)
        .tolist()
    )


inputs = np.array(client_input["inputs"], np.float32)
results = {
    "binary": run_inference(inputs),
    "json": run_inference(
        inputs, False, outputs=[triton.InferRequestedOutput(output_name, binary_data=False)], model_version="1"
    ),
    "gzip": run_inference(inputs, request_compression_algorithm="gzip", response_compression_algorithm="gzip"),
    "float16": run_inference(inputs.astype(np.float16), request_id="1", priority=1, timeout=30_000_000),
    "top_classes": [
        int(top_class.split(b":")[1])
        for (top_class,) in run_inference(inputs, outputs=[triton.InferRequestedOutput(output_name, class_count=1)])
    ],
    "index": [entry for entry in client.get_model_repository_index() if entry["name"] == MODEL_NAME],
    "ready": [client.is_server_live(), client.is_server_ready(), client.is_model_ready(MODEL_NAME)],
}
try:
    run_inference(inputs[:, :3].copy())
except triton.InferenceServerException as error:
    results["error"] = error.message()
for change_model_state in (client.unload_model, client.load_model):
    change_model_state(MODEL_NAME)
    results["ready"].append(client.is_model_ready(MODEL_NAME))
print(json.dumps(results))
