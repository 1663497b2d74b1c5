"""No row or column of a table is dropped or reassigned by a guess, and kept columns stay with their rows."""

import csv
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerserve import data
from layerserve.data.kept_columns import KeptColumnQueue
from layerserve.data.writers import PredictionWriter
from layerserve.errors import InputError
from tests.data.stubs import create_spec, create_stub_model, read_rows

MODEL = create_stub_model(create_spec("x", 3))
NAMED_MODEL = create_stub_model(create_spec("x", 3), metadata={"feature_names": ["a", "b", "c"]})
TEXT_MODEL = create_stub_model(create_spec("text", dtype="string"))


def echo_rows(content, format, output_format, model=NAMED_MODEL, batch_size=None, **options):
    """Return the predictions of a model that echoes its input."""
    kept = KeptColumnQueue()
    dataset = data.Dataset(
        content.encode(), format, model, data.ReadOptions(**options), batch_size=batch_size, kept=kept
    )
    writer = PredictionWriter(output_format, ["y"], kept=kept)
    text = b"".join(writer.encode_batch(batch.inputs) for batch in dataset) + writer.encode_footer()
    kept.check_empty()
    return text.decode()


@pytest.mark.parametrize("cell", ["3%", "", "high", "$3", "3"])
def test_read_csv_surplus_column_error_names_columns_and_options(cell):
    with pytest.raises(InputError, match=r'got 4 \("id", "a", "b", "c"\); .*columns.*keep'):
        read_rows(f"id,a,b,c\n100,1,2,{cell}\n101,4,5,{cell}\n", "csv", MODEL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n,,\n7,8,9\n", "line 3 has only separators"),
        ("a;b;c\n;;\n7;8;9\n", "line 2 has only separators"),
        ("a\tb\tc\n1\t2\t3\n\t\t\n\n4\t5\t6\n", "line 3 has only separators"),
        (",,\n1,2,3\n", "line 1 has only separators"),
        ("n/a,,\n1,2,3\n4,5,6\n", 'line 1, column 1: expected a number, got "n/a"'),
        ("100,1,2,3%\n101,4,5,6%\n", 'got 4 (positions "1", "2", "3", "4")'),
        pytest.param("1,2,3,\n" * 50 + "1,2,3,4\n", "line 51, column 4: expected an empty cell", id="late value"),
        ("a;b;c\n1;58.435;3\n2;1.200;4\n", 'line 2, column "b": expected a number, got "58.435"; set decimal'),
        pytest.param("1;2;3\n" * 50 + "1;1.200;3\n", "line 51, column 2", id="late thousands point"),
        ("2021,2022,2023\n4.5,5.5,6.5\n", "set header"),
        ("2020,2010,1995\n4,5,6\n", "set header"),
        ("400,410,420\n0.1,0.2,0.3\n", "set header"),
    ],
)
def test_read_csv_ambiguous_content_raises_input_error(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_rows(content, "csv", MODEL)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1;58.435;3\n", {"decimal": "."}, [[1, 58.435, 3]]),
        ("1;58.435;1.200,5\n", {"decimal": ","}, [[1, 58435, 1200.5]]),
        ("a,b,c\n1,2,3\n,,\n,,\n", {}, [[1, 2, 3]]),
        ("0.5;58.435;3\n", {}, [[0.5, 58.435, 3]]),
        ("2021,2022,2023\n4.5,5,6\n", {"header": True}, [[4.5, 5, 6]]),
        ("2021,2022,2023\n4.5,5,6\n", {"columns": ("2023", "2022", "2021")}, [[6, 5, 4.5]]),
        ("2021,2022,2023\n1990,1991,1992\n", {}, [[2021, 2022, 2023], [1990, 1991, 1992]]),
        ("1,2,3\n4.5,5,6\n", {}, [[1, 2, 3], [4.5, 5, 6]]),
        ("Title\n,,\n1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        ("date;a;b;c\n01.02.2024;1;2;3\n", {"keep": ("date",)}, [[1, 2, 3]]),
    ],
)
def test_read_csv_unambiguous_content_returns_all_rows(content, options, expected):
    np.testing.assert_array_equal(read_rows(content, "csv", MODEL, **options).inputs[0], np.float32(expected))


def test_read_csv_separators_row_at_block_end_raises_input_error(monkeypatch):
    monkeypatch.setattr("layerserve.data.readers.text.BLOCK_BYTES", 12)
    with pytest.raises(InputError, match="line 3 has only separators"):
        read_rows("1,2,3\n4,5,6\n,,\n7,8,9\n", "csv", MODEL)


def test_read_csv_labelled_skips_separators_rows():
    batch = read_rows("a,b,c,target\n1,2,3,0\n,,,\n7,8,9,1\n", "csv", MODEL, labelled=True)
    assert (batch.inputs[0].tolist(), batch.targets[0].ravel().tolist()) == ([[1, 2, 3], [7, 8, 9]], [0, 1])


def test_read_csv_first_record_with_missing_values_is_not_title_or_header():
    model = create_stub_model(create_spec("p", dtype="string"), create_spec("q", dtype="string"))
    assert read_rows("hello,\nx,y\n", "csv", model, header=False).inputs[0].tolist() == ["hello", "x"]
    with pytest.raises(InputError, match="set header"):
        read_rows("ann,paris,\nbob,rome,3\n", "csv", create_stub_model(create_spec("x", 1)), columns=("3",))


def test_read_csv_text_record_equal_to_header_name_does_not_hide_earlier_rows():
    content = "review\ngood\nlabel\nbad\n"
    assert read_rows(content, "csv", TEXT_MODEL, header=True).inputs[0].tolist() == ["good", "label", "bad"]
    with pytest.raises(InputError, match="set header"):
        read_rows(content, "csv", TEXT_MODEL)


def test_read_csv_int64_column_with_float_cell_stays_exact():
    model = create_stub_model(create_spec("id", dtype="int64"))
    assert read_rows("id\n9007199254740993\n7.0\n", "csv", model).inputs[0].tolist() == [9007199254740993, 7]


def test_feature_names_are_neither_positions_nor_default_targets():
    model = create_stub_model(create_spec("x", 2), metadata={"feature_names": ["1", "target"]})
    with pytest.raises(InputError, match='missing "1" of the model\'s feature_names'):
        read_rows("id,target\n1,2\n", "csv", model)
    batch = read_rows("target,1,label\n5,6,2\n", "csv", model, labelled=True)
    assert [array.tolist() for array in batch.arrays] == [[[6, 5]], [2]]


def test_read_ndjson_feature_named_like_input_uses_feature_names():
    model = create_stub_model(create_spec("input", 2), metadata={"feature_names": ["x", "z"]})
    assert read_rows('{"z": 2, "x": 1}', "ndjson", model).inputs[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("content", "model", "expected"),
    [
        (",c,a,b,label\n0,1,2,3,0\n", MODEL, ["c", "a", "b"]),
        ("a,a,b,label\n1,2,3,0\n", MODEL, None),
        ("1,2,3\n", MODEL, None),
        ("a,b,label\n1,2,0\n", create_stub_model(create_spec("x", None)), None),
    ],
)
def test_apply_dataset_metadata_csv_header_becomes_feature_names(content, model, expected):
    spec = data.Dataset(content.encode(), "csv", model, labelled=True).apply_dataset_metadata(model.spec)
    assert spec.metadata.get("feature_names") == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    ids=st.lists(st.from_regex(r'([0a"é][0a ,;."\n]{0,5})?', fullmatch=True), min_size=1),
    block_bytes=st.integers(60, 200),
    batch_size=st.integers(1, 7),
    output_format=st.sampled_from(["csv", "ndjson"]),
)
def test_keep_any_block_and_batch_size_keeps_text_with_its_row(ids, block_bytes, batch_size, output_format):
    ids = ["007", *ids]
    content = io.StringIO()
    records = [("a", "id", "b", "c"), *((index, text, 0, 0) for index, text in enumerate(ids))]
    csv.writer(content, quoting=csv.QUOTE_NONNUMERIC).writerows(records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerserve.data.readers.text.BLOCK_BYTES", block_bytes)
        text = echo_rows(content.getvalue(), "csv", output_format, MODEL, batch_size, keep=("id",))
    if output_format == "csv":
        rows = [(float(row["y_0"]), row["id"]) for row in csv.DictReader(io.StringIO(text))]
    else:
        rows = [(row["y"][0], row["id"]) for row in map(json.loads, text.splitlines())]
    assert rows == list(enumerate(ids))


def test_keep_csv_output_escapes_formulas_but_not_numbers():
    content = "id;a;b;c\n=1+1;1,5;2;3\n -5 ;1;2;3\n1,5;1;2;3\n"
    expected = 'id,y_0,y_1,y_2\n\'=1+1,1.5,2.0,3.0\n-5,1.0,2.0,3.0\n"1,5",1.0,2.0,3.0\n'
    assert echo_rows(content, "csv", "csv", keep=("id",)) == expected


@pytest.mark.parametrize("literal", ['"007"', "7", "1.10", "9007199254740993", "123456789012345678901234", "null"])
def test_keep_json_field_preserves_source_text(literal):
    record = f'{{"c":3,"id":{literal},"a":1,"b":2}}'
    expected = f'{{"id":{literal},"y":[1.0,2.0,3.0]}}'
    assert echo_rows(f"{record}\n{record}\n", "ndjson", "ndjson", keep=("id",)) == f"{expected}\n{expected}\n"
    assert echo_rows(f'{{"instances":[{record}]}}', "json", "json", keep=("id",)) == f'{{"predictions":[{expected}]}}'


@pytest.mark.parametrize(
    ("content", "format", "keep", "message"),
    [
        ("a,b,c\n1,2,3\n", "csv", "id", 'keep: there is no column "id"'),
        ("a,b,c\n1,2,3\n", "csv", "a", 'not inputs of the model, got "a"'),
        ("y_0,a,b,c\n0,1,2,3\n", "csv", "y_0", "an output has the same name"),
        ('{"id":[1],"x":[1,2,3]}', "ndjson", "id", "expected a string or a number"),
        ('{"id":[1,2],"x":[[1,2,3]]}', "json", "id", "a value for each of 1 rows"),
        ('{"instances":[{"id":1,"x":[1,2,3]}],"top_k":1}', "json", "id", '"top_k"'),
        ("", "npy", "id", "keep: expected CSV, NDJSON or JSON"),
    ],
)
def test_keep_invalid_column_raises_input_error(content, format, keep, message):
    with pytest.raises(InputError, match=re.escape(message)):
        echo_rows(content, format, "csv", keep=(keep,))
