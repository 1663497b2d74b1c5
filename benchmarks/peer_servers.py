"""Two hand-tuned ONNX Runtime servers for the model that $BENCHMARK_MODEL names. They run in the peer environment.

`create_fastapi_app` is an application factory for uvicorn, and running this module starts mosec. Both parse with
simdjson, and validate only the number of values. Both have $WEB_CONCURRENCY workers, as uvicorn names it.
"""

import gc
import os

import mosec
import numpy as np
import orjson
import simdjson

from benchmarks.engine_worker import create_onnx_session

MODEL_NAME = os.environ["BENCHMARK_MODEL"]
ROUTE = "/predict"


class OnnxWorker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.session = create_onnx_session(MODEL_NAME, thread_count=1)
        self.row_shape = self.session.get_inputs()[0].shape[1:]
        self.parser = simdjson.Parser()
        gc.freeze()

    def deserialize(self, body):
        values = self.parser.parse(body)["instances"].as_buffer(of_type="d")
        return np.frombuffer(values).astype("float32").reshape(-1, *self.row_shape)

    def forward(self, batch):
        """Predict one request's array, or with dynamic batching a list of one-row arrays."""
        if not isinstance(batch, list):
            return self.session.run(None, {"x": batch})[0]
        return self.forward(np.concatenate(batch))[:, None]

    def serialize(self, y):
        return orjson.dumps({"predictions": y}, option=orjson.OPT_SERIALIZE_NUMPY)


def create_fastapi_app():
    from fastapi import FastAPI, Response  # not at the top, so that mosec's workers do not import it

    worker = OnnxWorker()

    async def handle_predict(request):
        body = worker.serialize(worker.forward(worker.deserialize(await request.body())))
        return Response(body, media_type="application/json")

    app = FastAPI()
    app.add_route(ROUTE, handle_predict, methods=["POST"])
    return app


def run_mosec():
    max_batch_size = 1 if MODEL_NAME == "mobilenet" else 16
    worker_count = int(os.environ["WEB_CONCURRENCY"])
    server = mosec.Server()
    server.append_worker(OnnxWorker, num=worker_count, max_batch_size=max_batch_size, max_wait_time=1, route=ROUTE)
    server.run()


if __name__ == "__main__":
    run_mosec()
