"""The settings that hold for all versions of a model."""

import json

import pytest

from tests.api.management.test_image_classes import ZIP_HEADERS, build_image_archive, upload_classifier
from tests.server import build_linear_model, wait_until
from tests.serving.calls import assert_error_response, get_model_details, parse_response, write_files

CSV_HEADERS = {"content-type": "text/csv"}


def build_named_model(feature_names):
    return build_linear_model(1) | {"metadata.json": json.dumps({"feature_names": list(feature_names)}).encode()}


def predict_reversed_columns(server, model):
    """Return the row that the identity `model` reads from the columns d, c, b, a with the values 4, 3, 2, 1."""
    headers = CSV_HEADERS | {"accept": "application/json"}
    response = server.client.post(f"/v1/models/{model}:predict", content="d,c,b,a\n4,3,2,1\n", headers=headers)
    return parse_response(response)["predictions"][0]


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"feature_names": list("abc")}, ["feature_names", "4 for input", "got 3"]),
        ({"feature_names": list("abca")}, ["feature_names", 'got "a" more than once']),
        ({"interpolation": "lanczos"}, ["interpolation", "bilinear", "lanczos"]),
        ({"exposed_outputs": ["dnse"]}, ["exposed_outputs", "dnse", "dense"]),
    ],
)
def test_set_settings_value_that_does_not_match_model_is_rejected(server, settings, fragments):
    parse_response(server.upload_model("invalid-settings", build_linear_model(1)))
    assert_error_response(server.client.put("/v1/models/invalid-settings/settings", json=settings), 400, *fragments)


def test_settings_feature_names_order_columns_of_every_version(server):
    url = "/v1/models/named-columns"
    settings = {"feature_names": list("abcd"), "interpolation": "nearest", "exposed_outputs": ["dense"]}
    parse_response(server.upload_model("named-columns", build_linear_model(1)))
    parse_response(server.client.put(f"{url}/settings", json=settings))
    parse_response(server.upload_model("named-columns", build_linear_model(1)))
    assert parse_response(server.client.get(f"{url}/settings")).items() >= settings.items()
    response = server.client.post(
        f"{url}:evaluate?loss=mse&target=p,q,r,s",
        content="d,c,b,a,p,q,r,s\n4,3,2,1,1,2,3,4\n",
        headers=CSV_HEADERS,
    )
    assert parse_response(response)["results"] == {"loss": 0}
    assert predict_reversed_columns(server, "named-columns") == [1, 2, 3, 4]


def test_upload_without_feature_names_inherits_those_of_default_version(server):
    parse_response(server.upload_model("inheriting", build_named_model("abcd")))
    for _ in range(2):
        response = parse_response(server.upload_model("inheriting", build_linear_model(1)))
        assert (response["inherited_feature_names"], response["signature_changes"]) == (list("abcd"), [])
    response = parse_response(server.upload_model("inheriting", build_named_model("bacd")))
    assert response["signature_changes"] == ['feature_names changed from ["a", "b", "c", "d"] to ["b", "a", "c", "d"]']
    parse_response(server.upload_model("inheriting", build_named_model("")))
    parse_response(server.client.delete("/v1/models/inheriting/versions/1"))
    rows = [predict_reversed_columns(server, f"inheriting/versions/{number}") for number in (2, 3, 4, 5)]
    assert rows == [[1, 2, 3, 4], [1, 2, 3, 4], [2, 1, 3, 4], [4, 3, 2, 1]]


def test_upload_without_feature_names_is_gated_with_inherited_names(server):
    parse_response(server.upload_model("inheriting-gated", build_named_model("abcd")))
    url = "/v1/models/inheriting-gated/gate?loss=mse&target=p,q,r,s&rules=loss<=0"
    parse_response(server.client.put(url, content="d,c,b,a,p,q,r,s\n4,3,2,1,1,2,3,4\n", headers=CSV_HEADERS))
    assert parse_response(server.upload_model("inheriting-gated", build_linear_model(1)))["default"]


def test_watched_version_without_feature_names_inherits_them_across_restart(start_server, tmp_path):
    directory = tmp_path / "m"
    write_files(directory / "1", build_named_model("abcd"))
    write_files(directory / "2", build_linear_model(1))
    with start_server(directory, "--poll-interval", 0.05) as server:
        assert predict_reversed_columns(server, "m") == [1, 2, 3, 4]
        write_files(directory / "3", build_linear_model(1))
        wait_until(lambda: get_model_details(server, "m")["default"] == 3)
        assert predict_reversed_columns(server, "m") == [1, 2, 3, 4]
    (directory / "1/metadata.json").unlink()
    assert predict_reversed_columns(start_server(directory), "m") == [1, 2, 3, 4]


def test_watched_version_inherits_feature_names_on_read_only_store(start_server, tmp_path):
    write_files(tmp_path / "m/1", build_named_model("abcd"))
    write_files(tmp_path / "m/2", build_linear_model(1))
    write_files(tmp_path / "store", {"work": b""})  # every write requires this directory
    server = start_server(tmp_path / "m")
    assert "changes will fail" in server.read_log()
    assert predict_reversed_columns(server, "m") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("setting", "option", "expected", "received"),
    [("pixel_scaling", "scaling", "-1..1", "0..1"), ("interpolation", "interpolation", "nearest", "bicubic")],
)
def test_fit_image_option_that_contradicts_setting_is_rejected(server, setting, option, expected, received):
    model_url = upload_classifier(server, f"contradicted-{option}", [-5, 5])
    parse_response(server.client.put(f"{model_url}/settings", json={setting: expected}))
    query = {"loss": "sparse_categorical_crossentropy", "optimizer": "sgd", "scaling": "0..1", option: received}
    response = server.client.post(f"{model_url}:fit", params=query, content=build_image_archive(), headers=ZIP_HEADERS)
    assert_error_response(response, 400, f'{option}: expected "{expected}"', f'got "{received}"')
