"""Rejection of weights that are NaN or infinite."""

import contextlib
import math

import numpy as np
import pytest

from layerserve import Model
from layerserve.errors import ModelError
from layerserve.serving.repository.weight_checks import check_finite_weights
from layerserve.serving.storage.records import VersionRecord
from layerserve.serving.storage.store import ModelStore, build_key_prefix, open_backend
from layerserve.spec import LayerSpec, Weight
from tests.server import build_linear_model
from tests.serving.calls import assert_error_response, get_versions, parse_response, predict_scale
from tests.topologies import build_functional_topology, build_layer_entry, build_sequential_topology

DENSE = build_layer_entry("Dense", name="dense", units=3)
SOFTMAX = build_layer_entry("Softmax", name="softmax")
NORMALIZATION = build_layer_entry("BatchNormalization", name="norm")
CLASSIFIER = build_sequential_topology([3], build_layer_entry("Dense", name="dense", units=3, activation="softmax"))
MASKED_SUM = build_functional_topology(
    {"x": [3]},
    [(DENSE, ["x"]), (build_layer_entry("Add", name="sum"), ["dense", "x"]), (SOFTMAX, ["sum"])],
    ["softmax"],
)


def build_network(topology, weight_name, value, index=0):
    """Return the network of `topology`, with `value` at `index` of the flattened weight `weight_name`."""
    spec = Model.from_config(topology).spec
    [weight] = [weight for weight in spec.network.list_weights() if weight.name == weight_name]
    array = weight.array.copy()
    array.flat[index] = value
    return spec.replace_weights({weight: array}).network


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("weight_name", ["dense/kernel", "dense/bias", "norm/gamma", "norm/moving_variance"])
def test_check_finite_weights_non_finite_value_raises_error_with_weight_name(weight_name, value):
    network = build_network(build_sequential_topology([3], DENSE, NORMALIZATION, SOFTMAX), weight_name, value)
    with pytest.raises(ModelError, match=f'weight "{weight_name}": expected finite numbers'):
        check_finite_weights(network)


@pytest.mark.parametrize("topology", [CLASSIFIER, build_sequential_topology([3], DENSE, SOFTMAX), MASKED_SUM])
def test_check_finite_weights_softmax_bias_accepts_only_partial_mask(topology):
    check_finite_weights(build_network(topology, "dense/bias", -math.inf))
    for value, index in ((math.inf, 0), (math.nan, 0), (-math.inf, slice(None))):
        with pytest.raises(ModelError, match="dense/bias"):
            check_finite_weights(build_network(topology, "dense/bias", value, index))


def test_check_finite_weights_constant_accepts_infinity_but_not_nan():
    def build_layer(*edges):
        return LayerSpec("Bins", "bins", weights={"edges": Weight("bins/edges", np.array(edges), trainable=False)})

    check_finite_weights(build_layer(-math.inf, 0, math.inf))
    with pytest.raises(ModelError, match="got NaN"):
        check_finite_weights(build_layer(-math.inf, math.nan))


@pytest.mark.parametrize("query", [{}, {"promote": False}])
def test_upload_nan_weights_is_rejected_and_stores_nothing(server, query):
    name = f"diverged-{len(query)}"
    parse_response(server.upload_model(name, build_linear_model(1)))
    assert_error_response(server.upload_model(name, build_linear_model(math.nan), **query), 400, "dense/kernel", "NaN")
    assert list(get_versions(server, name)) == [1]


def test_stored_nan_version_serves_but_is_not_copied_or_promoted(start_server, tmp_path):
    key_prefix = build_key_prefix("old")

    def add_version(record):
        number = record.next_version
        record.versions[number] = VersionRecord(bundle=staging.id, origin="upload", staged=number > 1)
        record.default = 1
        record.next_version += 1

    with contextlib.closing(ModelStore(open_backend(str(tmp_path / "store")))) as store:
        for _ in range(2):
            with store.create_staging_directory(1 << 20) as staging:
                staging.add_files(build_linear_model(math.nan))
                store.put_bundle(key_prefix, staging)
                store.commit_change(key_prefix, add_version)
    server = start_server()
    assert math.isnan(predict_scale(server, "old"))
    assert_error_response(server.client.post("/v1/models/old:edit", json={"edits": [{"op": "freeze"}]}), 400, "NaN")
    assert_error_response(server.client.post("/v1/models/old/versions/2:promote"), 400, "NaN")
    parse_response(server.client.post("/v1/models/old/versions/2:promote?force=true"))
