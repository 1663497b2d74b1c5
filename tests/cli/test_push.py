"""`layerserve push`."""

from pathlib import Path

import numpy as np

from tests.cli.reference import KERAS_REFERENCE, approx_array
from tests.server import find_free_port


def test_push_with_label_stages_version_unless_promoted(cli, server):
    arguments = ("push", "digits", "--url", server.url, "--name", "pushed-canary")
    cli(*arguments)
    assert cli(*arguments, "--label", "canary", "--label", "beta").out == "pushed-canary version 2 is staged\n"
    details = server.client.get("/v1/models/pushed-canary/versions").json()
    assert (details["default"], details["labels"]) == (1, {"canary": 2, "beta": 2})
    assert cli(*arguments, "--label", "stable", "--promote").out == "pushed-canary version 3 is the default\n"


def test_push_uploads_versions_and_reports_errors(cli, server):
    result = cli("push", "digits", "--url", server.url, "--name", "pushed", "--label", "stable", "--json").json
    assert (result["name"], result["version"]) == ("pushed", 1)
    assert (
        cli("push", "digits", "--url", server.url, "--name", "pushed", "--stage").out == "pushed version 2 is staged\n"
    )
    response = server.client.post("/v1/models/pushed/labels/stable:predict", content=Path("request.json").read_bytes())
    assert np.array(response.json()["predictions"]) == approx_array([KERAS_REFERENCE["seven"]])
    assert "returned status 400" in cli("push", "request.json", "--url", server.url, status=1).err
    assert "no response from" in cli("push", "digits", "--url", f"127.0.0.1:{find_free_port()}", status=1).err
