"""The body of a load request."""

from tests.api.wire import assert_error_response


def test_load_oversized_source_body_reports_limit(server):
    response = server.client.post("/v1/models/api-long-source", json={"source": "a" * 70_000})
    assert '"source" exceeds the limit of 65,536 bytes' in assert_error_response(response)
