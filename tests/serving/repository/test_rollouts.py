"""Which version receives traffic after uploads, rollbacks, deletions and restarts."""

import json
import random

import pytest

from layerserve.serving.storage.records import ModelRecord, VersionRecord
from tests.server import build_linear_model, wait_until
from tests.serving.calls import (
    GATE_DATA,
    assert_error_response,
    get_model_details,
    get_versions,
    parse_response,
    predict_scale,
    wait_for_job,
    write_files,
)


def test_upload_with_label_is_staged_and_must_pass_gate(server):
    parse_response(server.upload_model("labeled", build_linear_model(1)))
    parse_response(server.client.put("/v1/models/labeled/gate", json=GATE_DATA | {"rules": ["loss <= 1"]}))
    assert not parse_response(server.upload_model("labeled", build_linear_model(2), label="canary"))["default"]
    assert_error_response(server.upload_model("labeled", build_linear_model(3), label="canary"), 409, "quality gate")
    assert_error_response(server.upload_model("labeled", build_linear_model(1), label="a b"), 400, "label")
    assert (predict_scale(server, "labeled"), predict_scale(server, "labeled/labels/canary")) == (1, 2)
    assert list(get_versions(server, "labeled")) == [2, 1]


def test_delete_default_returns_to_previous_default_and_reports_it(server):
    url = "/v1/models/reverted"
    for scale in (1, 2):
        parse_response(server.upload_model("reverted", build_linear_model(scale)))
    parse_response(server.client.post(f"{url}/versions/1:promote"))
    parse_response(server.upload_model("reverted", build_linear_model(3)))
    response = parse_response(server.client.delete(f"{url}/versions/3"))
    assert response == {"name": "reverted", "deleted": [3], "default": 1, "previous_default": 3, "traffic_moved": True}
    assert predict_scale(server, "reverted") == 1
    assert "'reverted': traffic moved from the removed version 3 to version 1" in server.read_log()

    response = parse_response(server.client.delete(f"{url}/versions/1"))
    assert (response["default"], response["traffic_moved"]) == (None, False)
    assert predict_scale(server, "reverted") == 404


def test_default_history_record_without_field_omits_versions_above_default():
    versions = {number: VersionRecord(bundle="b", origin="upload", staged=number == 2) for number in range(1, 5)}
    record = ModelRecord(versions=versions, default=3, next_version=5)
    assert record.get_default_history() == [1, 3]
    assert [number for number in range(1, 6) if record.is_excluded(number)] == [4]


@pytest.mark.parametrize("seed", range(20))
def test_default_history_random_promotions_never_contain_staged_or_rolled_back_version(seed):
    generator = random.Random(seed)
    record = ModelRecord()
    rolled_back_numbers = set()
    for new_number in range(1, 30):
        record.versions[new_number] = VersionRecord(bundle="b", origin="upload", staged=True)
        number = generator.choice([new_number, generator.randint(1, new_number)])
        previous_default = record.default
        is_first_promotion = record.versions[number].staged
        if not is_first_promotion and number < previous_default:
            rolled_back_numbers.add(previous_default)
        rolled_back_numbers.discard(number)
        record.set_default(number)
        history = record.get_default_history()
        assert history[-1] == number
        if is_first_promotion and previous_default is not None:
            assert history[-2] == previous_default
        assert not any(record.versions[item].staged or item in rolled_back_numbers for item in history)


def test_example_model_survives_uploads_and_restarts_until_deleted(start_server):
    with start_server() as server:
        parse_response(server.upload_model("other", build_linear_model(1)))
    with start_server() as server:
        assert parse_response(server.client.get("/v1/models"))["models"] == ["digits", "other"]
        assert get_model_details(server, "digits")["default"] == 1
        for name in ("digits", "other"):
            parse_response(server.client.delete(f"/v1/models/{name}"))
    assert parse_response(start_server().client.get("/v1/models"))["models"] == []


def test_startup_models_config_under_path_logs_warning(start_server, tmp_path):
    write_files(tmp_path / "models/m/1", build_linear_model(1))
    write_files(tmp_path / "models", {"models.config": b"model_config_list {}"})
    assert "models.config is ignored" in start_server(tmp_path / "models").read_log()


def test_changed_signature_is_reported_by_upload_job_promotion_and_log(server):
    parse_response(server.upload_model("reshaped", build_linear_model(1)))
    assert parse_response(server.upload_model("reshaped", build_linear_model(2)))["signature_changes"] == []
    wider_model = build_linear_model(1, width=5)
    changes = parse_response(server.upload_model("reshaped", wider_model, promote=False))["signature_changes"]
    assert changes == [
        'inputs changed from "dense_input" float32 [batch, 4] to "dense_input" float32 [batch, 5]',
        'outputs changed from "dense" float32 [batch, 4] to "dense" float32 [batch, 5]',
    ]
    accepted = parse_response(server.upload_model("reshaped", wider_model, promote=False, wait=False), 202)
    assert wait_for_job(server, accepted)["signature_changes"] == changes
    assert parse_response(server.client.post("/v1/models/reshaped/versions/3:promote"))["signature_changes"] == changes
    assert f"'reshaped' version 3 has a different signature: {changes[0]}" in server.read_log()


def test_watched_versions_with_nan_weights_or_changed_signature_are_reported(start_server, tmp_path):
    write_files(tmp_path / "m/1", build_linear_model(1))
    write_files(tmp_path / "m/2", build_linear_model(float("nan")))
    server = start_server(tmp_path / "m", "--poll-interval", 0.05)
    write_files(tmp_path / "m/3", build_linear_model(float("nan")))
    wait_until(lambda: "got NaN" in get_versions(server, "m").get(3, {}).get("error", ""))
    assert "got NaN" in get_versions(server, "m")[2]["error"]
    assert predict_scale(server, "m") == 1
    write_files(tmp_path / "m/4", build_linear_model(1, width=5))
    wait_until(lambda: "'m' version 4 has a different signature: inputs changed" in server.read_log())


def test_upload_reports_interpolation_only_if_it_differs_from_default(server):
    def upload_with_interpolation(interpolation):
        files = build_linear_model(1) | {"metadata.json": json.dumps({"interpolation": interpolation}).encode()}
        return parse_response(server.upload_model("resampled", files))["signature_changes"]

    parse_response(server.upload_model("resampled", build_linear_model(1)))
    assert upload_with_interpolation("bilinear") == []
    assert upload_with_interpolation("nearest") == ['interpolation changed from "bilinear" to "nearest"']
