"""Load, summarize, predict and evaluate with the client that openapi-python-client generated in this directory."""

import json
import sys
from pathlib import Path

from layerserve_client import Client
from layerserve_client.api.inference import evaluate, predict
from layerserve_client.api.models import get_summary, load_model
from layerserve_client.models import EvaluateRequest, LoadModelFilesBody, PredictRequest
from layerserve_client.types import File

MODEL_NAME = "api-python"
client_input = json.load(sys.stdin)
client = Client(sys.argv[1])
with Path(client_input["file"]).open("rb") as file:
    load_response = load_model.sync(
        MODEL_NAME, client=client, body=LoadModelFilesBody(files=[File(file, "model.keras")])
    )
summary = get_summary.sync(MODEL_NAME, client=client)
evaluation = evaluate.sync(
    MODEL_NAME, client=client, body=EvaluateRequest(inputs=client_input["inputs"], targets=client_input["targets"])
)
results = {
    "version": load_response.version,
    "inputs": [tensor.name for tensor in summary.inputs],
    "params": summary.params.total,
    "predictions": predict.sync(
        MODEL_NAME, client=client, body=PredictRequest(instances=client_input["inputs"])
    ).predictions,
    "results": evaluation.results.to_dict(),
    "error": predict.sync(MODEL_NAME, client=client, body=PredictRequest(instances=[[1]])).error,
}
print(json.dumps(results))
