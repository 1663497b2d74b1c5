"""PredictionWriter."""

import json

import numpy as np
import pytest

from layerserve.data.ranking import ClassRanker
from layerserve.data.writers import PredictionWriter
from layerserve.errors import InputError

SCORES = np.array([[0.25, 0.75], [0.9, 0.1]], np.float32)


def encode_row_by_row(format, outputs, names, **options):
    writer = PredictionWriter(format, names, **options)
    chunks = [writer.encode_batch([y[index : index + 1] for y in outputs]) for index in range(2)]
    return (b"".join(chunks) + writer.encode_footer()).decode()


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2, 2), (3, 1, 2, 1), (3, 0)])
def test_prediction_writer_ndjson_any_shape_writes_one_line_per_row(shape):
    y = np.arange(np.prod(shape)).reshape(shape)
    lines = PredictionWriter("ndjson", ["%s", "b"]).encode_batch([y, y + 1]).splitlines()
    assert [json.loads(line) for line in lines] == [{"%s": row.tolist(), "b": (row + 1).tolist()} for row in y]


def test_prediction_writer_json_multiple_batches_form_one_document():
    assert encode_row_by_row("json", [SCORES], ["y"]) == '{"predictions":[[0.25,0.75],[0.9,0.1]]}'


def test_prediction_writer_csv_writes_header_and_escapes_text():
    assert encode_row_by_row("csv", [SCORES, np.array([1, 2])], ["y", "n"]) == "y_0,y_1,n\n0.25,0.75,1\n0.9,0.1,2\n"
    text = encode_row_by_row(
        "csv", [SCORES], ["y"], labels=["=cmd()", "a,b"], ranker=ClassRanker(1, ["=cmd()", "a,b"], ["y"], ["classes"])
    )
    assert text == 'index_1,label_1,score_1\n1,"a,b",0.75\n0,\'=cmd(),0.9\n'


def test_prediction_writer_different_row_counts_raise_input_error():
    with pytest.raises(InputError, match="one row for each example"):
        PredictionWriter("json", ["a", "b"]).encode_batch([SCORES, SCORES[:1]])
