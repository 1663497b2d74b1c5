"""The CSV reader: layout detection, column assignment, number parsing and limits."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerserve import data
from layerserve.errors import InputError, LimitError
from tests.data.stubs import InfiniteStream, create_spec, create_stub_model, read_rows

FLOWER_MODEL = create_stub_model(create_spec("x", 2), labels=["setosa", "versicolor", "Virgínica"])
CLEAN_CSV = "length,width,label\n5.5,-2,setosa\n1250,0.25,Virgínica\n"
EQUIVALENT_CSV_FILES = {
    "clean": CLEAN_CSV,
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no trailing newline": CLEAN_CSV.strip(),
    "empty rows": CLEAN_CSV.replace("\n", "\n  \n\n"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'length,width,label\n"5,5",-2,setosa\n1250,"0,25",Virgínica\n',
    "spaces between thousands": CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1250", "1\u202f250,0"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces after commas": CLEAN_CSV.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN_CSV),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "letter case": CLEAN_CSV.upper(),
    "decomposed accents": CLEAN_CSV.replace("í", "i\u0301"),
    "title": "Flowers, measured\n\n" + CLEAN_CSV,
    "padded title": "Flowers,,\n,,\n" + CLEAN_CSV,
    "quoted padded title": '"Flowers","",""\n"","",""\n' + CLEAN_CSV,
    "sep directive": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "pandas index": ",length,width,label\n0,5.5,-2,setosa\n1,1250,0.25,Virgínica\n",
    "alternative number formats": "length,width,label\n+5.50,\u22122,0\n1.25E3,.25,2.0\n",
    "label first": "label,length,width\nsetosa,5.5,-2\nVirgínica,1250,0.25\n",
}


@pytest.mark.parametrize("name", EQUIVALENT_CSV_FILES)
def test_read_csv_equivalent_layouts_return_same_batch(name):
    batch = read_rows(EQUIVALENT_CSV_FILES[name], "csv", FLOWER_MODEL, labelled=True)
    assert batch.inputs[0].tolist() == [[5.5, -2], [1250, 0.25]]
    assert batch.inputs[0].dtype == np.float32
    assert batch.targets[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("length,width,label\n", "no rows"),
        (CLEAN_CSV + "1,,setosa\n", 'line 4, column "width": expected a number, got an empty cell'),
        (CLEAN_CSV + "1,n/a,setosa\n", 'line 4, column "width": expected a number, got "n/a"'),
        (CLEAN_CSV + "1,2\n", "line 4: expected 3 cells"),
        (CLEAN_CSV + "1,2,setosa,4\n", "line 4: expected 3 cells"),
        (CLEAN_CSV + "1,2,rose\n", 'line 4: targets of output "out": expected a number or one of the labels "setosa"'),
        (CLEAN_CSV + '"1,250",2,setosa\n', "thousands separators"),
        (CLEAN_CSV + '1,2,"setosa\n', "line 4: unexpected end of data"),
        ("length;width;label\n1.250;2,5;0\n", "decimal mark is a comma"),
        ("length,width,label\ncm,cm,\n1,2,0\n", 'line 2, column "length"'),
        (",length,width,label\na,1,2,0\nTotal,1,2,0\n", "line 3 looks like a row of totals"),
        ("a,b,c,label\n1,2,3,0\n", 'expected 2 for "x" [batch, 2], got 3 ("a", "b", "c")'),
        ("a,b\n1,2\n", 'set target to one of "a", "b"'),
        (b"a,b,label\n1,2,caf\xe9\n", "UTF-8"),
    ],
)
def test_read_csv_invalid_content_raises_descriptive_error(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_rows(content, "csv", FLOWER_MODEL, labelled=True)


def test_read_csv_invalid_first_row_is_not_treated_as_header():
    for first_row in ("n/a,2", ",2", "1,oops"):
        with pytest.raises(InputError, match="line 1"):
            read_rows(f"{first_row}\n3,4\n5,6\n", "csv", FLOWER_MODEL)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("0123456789.+-e", max_size=20) | st.sampled_from(["True", "FALSE", "nan", "-inf", "nano", "falsey"]))
def test_read_csv_numeric_cell_matches_python_float(cell):
    content = f"a,b\n1,2\n3,{cell}\n"
    try:
        expected = float({"True": 1, "FALSE": 0}.get(cell, cell))
    except ValueError:
        with pytest.raises(InputError, match="line 3"):
            read_rows(content, "csv", FLOWER_MODEL)
    else:
        with np.errstate(over="ignore"):
            np.testing.assert_equal(
                read_rows(content, "csv", FLOWER_MODEL).inputs[0][1, 1] + 0, np.float32(expected) + 0
            )


def test_read_csv_without_header_uses_column_positions():
    assert read_rows("1 2\n3 4\n", "csv", FLOWER_MODEL).inputs[0].tolist() == [[1, 2], [3, 4]]
    batch = read_rows("2,1,5\n0,3,4\n", "csv", FLOWER_MODEL, labelled=True, target=("1",))
    assert batch.inputs[0].tolist() == [[1, 5], [3, 4]]
    assert batch.targets[0].tolist() == [2, 0]


def test_read_csv_integer_range_first_row_requires_header_option():
    model = create_stub_model(create_spec("x", 4))
    content = "0,1,2,3\n5,6,7,8\n"
    with pytest.raises(InputError, match="set header"):
        read_rows(content, "csv", model)
    assert read_rows(content, "csv", model, header=True).row_count == 1
    assert read_rows(content, "csv", model, header=False).row_count == 2
    assert read_rows(",0,1,2,3\n0,5,6,7,8\n", "csv", model).inputs[0].tolist() == [[5, 6, 7, 8]]


def test_read_csv_named_columns_are_assigned_by_name():
    specs = (
        create_spec("Age", 1),
        create_spec("city", 1, dtype="string"),
        create_spec("id", dtype="int64"),
        create_spec("v", 2),
    )
    content = "v_1,zip,ID,city,age,v_0,price,sample_weight\n4,x,9007199254740993,007,30,3,1.5,2\n"
    batch = read_rows(content, "csv", create_stub_model(*specs, outputs=[create_spec("price", 1)]), labelled=True)
    assert [x.tolist() for x in batch.arrays] == [[[30]], [["007"]], [9007199254740993], [[3, 4]], [[1.5]], [2]]
    with pytest.raises(InputError, match='expected a column "Age"'):
        read_rows("a,b\n1,2\n", "csv", create_stub_model(*specs))


def test_read_csv_feature_names_or_columns_option_selects_inputs():
    content = "b,id,a\n1,7,2\n"
    model = create_stub_model(create_spec("x", 2), metadata={"feature_names": ["a", "b"]})
    assert read_rows(content, "csv", model).inputs[0].tolist() == [[2, 1]]
    batch = read_rows(content, "csv", create_stub_model(create_spec("x", 2)), columns=("A", "id"))
    assert batch.inputs[0].tolist() == [[2, 7]]


def test_read_csv_feature_names_without_header_uses_file_order():
    model = create_stub_model(create_spec("x", 2), metadata={"feature_names": ["a", "b"]})
    assert read_rows("1,2\n", "csv", model).inputs[0].tolist() == [[1, 2]]


def test_read_csv_numeric_labels_are_not_treated_as_class_ids():
    batch = read_rows(
        "a,label\n0,2\n0,1\n", "csv", create_stub_model(create_spec("x", 1), labels=["1", "2", "3"]), labelled=True
    )
    assert batch.targets[0].tolist() == [1, 0]


def test_read_csv_variable_integer_input_takes_all_columns_and_rejects_fractions():
    model = create_stub_model(create_spec("ids", None, dtype="int32"))
    assert read_rows("4,5,6\n7,8,9\n", "csv", model).inputs[0].tolist() == [[4, 5, 6], [7, 8, 9]]
    with pytest.raises(InputError, match=r"line 2: .*an integer"):
        read_rows("4,5,6\n7,8.5,9\n", "csv", model)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text(' aé,;"\n', max_size=8), min_size=1), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_read_csv_quoted_text_round_trips(texts, quoting):
    content = io.StringIO()
    csv.writer(content, quoting=quoting).writerows([("text", "label"), *((text, 1) for text in texts)])
    batch = read_rows(content.getvalue(), "csv", create_stub_model(create_spec("text", dtype="string")), labelled=True)
    assert batch.inputs[0].tolist() == [text.strip() for text in texts]


@pytest.mark.parametrize(
    ("content", "has_header", "expected"),
    [
        ('text\na\n""\nb\n', None, ["a", "", "b"]),
        ('text\n""\n', None, [""]),
        ('text\n""\n\n  \n" "\n"\n"\na\n""', None, ["", "", "", "a", ""]),
        ('""\na\n', False, ["", "a"]),
        ('""\n""\n', None, ["", ""]),
        ('""\ntext\na\n', True, ["a"]),  # rows above the header are skipped
    ],
)
def test_read_csv_quoted_empty_cell_in_text_column_is_row(content, has_header, expected):
    model = create_stub_model(create_spec("text", dtype="string"))
    batch = read_rows(content, "csv", model, header=has_header)
    assert batch.inputs[0].tolist() == expected


def test_read_csv_quoted_empty_cells_form_row():
    model = create_stub_model(create_spec("a", dtype="string"), create_spec("b", dtype="string"))
    batch = read_rows('a,b\n"",""\n\nx,y\n"",\n', "csv", model)
    assert [array.tolist() for array in batch.inputs] == [["", "x", ""], ["", "y", ""]]


def test_read_csv_quoted_empty_text_beside_number_is_row():
    model = create_stub_model(create_spec("text", dtype="string"), create_spec("n"))
    batch = read_rows('text,n\n"",1\n\na,2\n', "csv", model)
    assert [array.tolist() for array in batch.inputs] == [["", "a"], [1, 2]]


@pytest.mark.parametrize(
    ("content", "column_count", "line_number"),
    [
        ('1\n""\n2\n', 1, 2),
        ('""\n1\n2\n', 1, 1),
        ('1\n2\n""\n""\n', 1, 3),
        ('x\n""\n1\n', 1, 2),
        ('""\n', 1, 1),
        pytest.param("1\n" * 100 + '""\n', 1, 101, id="after the sampled rows"),
        ('1,2\n"",""\n3,4\n', 2, 2),
    ],
)
def test_read_csv_quoted_empty_cell_in_numeric_column_raises_input_error(content, column_count, line_number):
    with pytest.raises(InputError, match=f"^line {line_number}, column .*: expected a number, got an empty cell"):
        read_rows(content, "csv", create_stub_model(create_spec("x", column_count)))


def test_read_csv_text_only_file_requires_known_or_declared_header():
    model = create_stub_model(create_spec("text", dtype="string"))
    assert read_rows("Text\ngood\nbad\n", "csv", model).inputs[0].tolist() == ["good", "bad"]
    with pytest.raises(InputError, match="set header"):
        read_rows("review\ngood\n", "csv", model)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(st.floats(width=32), st.text(' ab,"\n', max_size=5), st.floats(width=32)), min_size=1),
    block_bytes=st.integers(60, 200),
    batch_size=st.integers(1, 7),
)
def test_read_csv_any_block_and_batch_size_returns_exact_values(rows, block_bytes, batch_size):
    lines = ['{!r},"a{}",{!r}\n'.format(a, note.replace('"', '""'), b) for a, note, b in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerserve.data.readers.text.BLOCK_BYTES", block_bytes)
        content = "".join(["a,note,b\n1,first,2\n", *lines]).encode()
        batches = list(
            data.Dataset(content, "csv", FLOWER_MODEL, data.ReadOptions(columns=("a", "b")), batch_size=batch_size)
        )
    assert {batch.row_count for batch in batches[:-1]} <= {batch_size}
    np.testing.assert_array_equal(data.concatenate_batches(batches).inputs[0], [(1, 2), *((a, b) for a, _, b in rows)])


def test_read_csv_oversized_input_is_rejected():
    with pytest.raises(LimitError, match="1,000,000 columns"):
        read_rows("1," * 10**6 + "1", "csv", FLOWER_MODEL)
    with pytest.raises(InputError, match="check its quotes"):
        read_rows(CLEAN_CSV + "1,2,setosa\n" * 50 + '"a\n",' * 10**6, "csv", FLOWER_MODEL)
    options = data.ReadOptions(max_bytes=100_000)
    with pytest.raises(LimitError, match="line length exceeds"):
        data.Dataset(InfiniteStream(b"1,"), "csv", FLOWER_MODEL, options).read_all_rows()
    with pytest.raises(LimitError, match="a batch of"):
        next(iter(data.Dataset(InfiniteStream(b"1,2\n"), "csv", FLOWER_MODEL, options, batch_size=10**9)))
