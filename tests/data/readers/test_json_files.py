"""The JSON and NDJSON readers."""

import json
import re

import pytest

from layerserve import data
from layerserve.errors import InputError
from tests.data.stubs import create_spec, create_stub_model, encode_ndjson, read_rows

SINGLE_INPUT_MODEL = create_stub_model(create_spec("features", 2), labels=["a", "b", "c"])
X = [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    "rows",
    [
        [{"inputs": X[0], "targets": 2}, {"targets": 0, "inputs": X[1]}],
        [{"Features": X[0], "label": "c", "id": "p"}, {"Features": X[1], "label": "A", "id": "q"}],
        [{"inputs": {"features": X[0]}, "targets": {"out": 2}}, {"inputs": {"features": X[1]}, "targets": {"out": 0}}],
    ],
)
def test_read_json_labeled_records_return_inputs_and_targets(rows):
    for content, format in ((encode_ndjson(rows), "ndjson"), (json.dumps(rows), "json")):
        batch = read_rows(content, format, SINGLE_INPUT_MODEL, labelled=True)
        assert [array.tolist() for array in batch.arrays] == [X, [2, 0]]


@pytest.mark.parametrize("document", [X, {"instances": X}, {"inputs": X}, {"features": X}, {"inputs": {"features": X}}])
def test_read_json_each_document_form_returns_same_inputs(document):
    assert read_rows("\ufeff" + json.dumps(document), "json", SINGLE_INPUT_MODEL).inputs[0].tolist() == X


def test_read_ndjson_scalar_fields_require_columns_option():
    content = encode_ndjson([{"b": 2, "a": 1.5}, {"a": 3, "b": 4}])
    assert read_rows(content, "ndjson", SINGLE_INPUT_MODEL, columns=("a", "b")).inputs[0].tolist() == X
    with pytest.raises(InputError, match='line 1: missing input "features"'):
        read_rows(content, "ndjson", SINGLE_INPUT_MODEL)


def test_read_ndjson_different_row_lengths_yield_separate_batches():
    content = encode_ndjson([[1, 2], [3, 4], [5, 6, 7]]).encode()
    batches = data.Dataset(content, "ndjson", create_stub_model(create_spec("ids", None, dtype="int32")))
    assert [batch.inputs[0].tolist() for batch in batches] == [[[1, 2], [3, 4]], [[5, 6, 7]]]


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("[1,2,3]", "expected [batch, 2], got [1, 3]"),
        ("[1,null]", "got null"),
        ("[1,", "invalid JSON"),
        ("[1,2],[3,4]", "JSON"),
    ],
)
def test_read_ndjson_invalid_line_error_has_line_number(last_line, message):
    with pytest.raises(InputError, match=f"line 21: .*{re.escape(message)}"):
        read_rows("[1,2]\n" * 20 + last_line, "ndjson", SINGLE_INPUT_MODEL)


def test_read_ndjson_partial_sample_weights_raise_input_error():
    rows = [{"inputs": X[0], "targets": 2, "sample_weight": 3}, {"inputs": X[1], "targets": 0}]
    with pytest.raises(InputError, match="others have none"):
        read_rows(encode_ndjson(rows), "ndjson", SINGLE_INPUT_MODEL, labelled=True)
