"""The JSON parser and serializer, compared with the standard library's."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from layerserve.data import json_codec
from layerserve.data.json_codec import (
    SingleTensorReader,
    convert_arrays_to_lists,
    decode_columnar_tensors,
    decode_json_tensor,
    decode_row_tensors,
    parse_json,
    serialize_json,
)
from layerserve.errors import InputError, LimitError
from layerserve.spec import TensorSpec

hypothesis_settings = settings(
    max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), database=None
)


SHAPES = numpy_strategies.array_shapes(min_dims=1, max_dims=4, max_side=5)
JSON_FORMATTING = st.sampled_from(
    [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t", "separators": (" ,\r", ":")}]
)


@pytest.fixture(autouse=True)
def compiled_parser_for_small_bodies(monkeypatch):
    monkeypatch.setattr(json_codec, "SMALL_BODY_BYTES", 0)


def parse_floats(texts):
    """Return the results of SingleTensorReader and of parse_json for the number literals `texts`."""
    body = f'{{"inputs":[{",".join(texts)}]}}'.encode()
    return SingleTensorReader(()).read_body(body)[1], parse_json(body)["inputs"]


@pytest.mark.parametrize("format_number", [repr, "{:.9g}".format, "{:.18e}".format, "{:.25e}".format, "{:.3E}".format])
def test_parse_json_any_float32_matches_standard_library(format_number):
    values = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    texts = [format_number(value) for value in values[np.isfinite(values)].tolist()]
    with np.errstate(over="ignore"):
        expected = np.array([float(text) for text in texts]).astype(np.float32)
    single_tensor_result, general_result = parse_floats(texts)
    assert single_tensor_result.tobytes() == expected.tobytes()
    assert decode_json_tensor(general_result, "float32", "x").tobytes() == expected.tobytes()


def test_parse_json_doubles_are_bit_exact():
    rng = np.random.default_rng(1)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-30, 14, 20_000)
    assert parse_floats(map(repr, values.tolist()))[1].tolist() == values.tolist()


def test_single_tensor_reader_halfway_values_round_to_even():
    texts = ["16777217", "16777219", "16777217.0", "16777217.000001", "1.000000059604644775390625", "1e39", "-0.0"] * 3
    with np.errstate(over="ignore"):
        assert parse_floats(texts)[0].tobytes() == np.array(list(map(float, texts))).astype(np.float32).tobytes()


@hypothesis_settings
@given(numpy_strategies.arrays(np.float32, SHAPES), JSON_FORMATTING)
def test_json_codec_any_tensor_round_trips(tensor, formatting):
    body = json.dumps({"instances": tensor.tolist()}, **formatting).encode()
    np.testing.assert_array_equal(SingleTensorReader(tensor.shape[1:]).read_body(body)[1], tensor, strict=True)
    np.testing.assert_array_equal(
        decode_json_tensor(parse_json(body)["instances"], "float32", "x"), tensor, strict=True
    )
    np.testing.assert_array_equal(np.array(json.loads(serialize_json(tensor)), np.float32), tensor, strict=True)


@hypothesis_settings
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text('N I["\\],é') | st.just([0.5] * 16) | st.just(float("inf")),
        lambda children: st.lists(children) | st.dictionaries(st.text("NaI"), children),
    ),
    JSON_FORMATTING,
)
def test_parse_json_any_document_matches_standard_library(document, formatting):
    assert convert_arrays_to_lists(parse_json(json.dumps(document, **formatting).encode())) == document


def test_parse_json_corrupt_body_matches_standard_library():
    rng = np.random.default_rng(2)
    reader = SingleTensorReader((3, 2))
    valid_body = json.dumps(
        {"signature_name": "serving_default", "inputs": rng.normal(size=(3, 3, 2)).round(2).tolist()}
    ).encode()
    for _ in range(5000):
        offset = rng.integers(len(valid_body))
        body = (
            valid_body[:offset]
            + bytes(rng.choice(list(b'[],.-+e0 "}N'), rng.integers(3)).tolist())
            + valid_body[offset + 1 :]
        )
        try:
            expected = json.loads(body)
        except ValueError:
            assert reader.read_body(body) is None, body
            with pytest.raises(InputError, match="invalid JSON"):
                parse_json(body)
        else:
            assert convert_arrays_to_lists(parse_json(body)) == expected, body
            if result := reader.read_body(body):
                assert expected["signature_name"] == "serving_default"
                with np.errstate(over="ignore"):
                    np.testing.assert_array_equal(result[1], np.array(expected["inputs"], np.float32), strict=True)


@pytest.mark.parametrize("text", ["", "\\", '"', '\\"', "NaN", "[" * 200, json.dumps([0.5] * 20)])
def test_parse_json_string_content_is_not_parsed_as_tokens(text):
    document = [text, [0.5] * 20, text]
    assert convert_arrays_to_lists(parse_json(json.dumps(document).encode())) == document


@pytest.mark.parametrize("suffix", [b'"', b'"a', b'"a\\', b'"a\\"'])
def test_parse_json_unterminated_string_raises_input_error(suffix):
    with pytest.raises(InputError, match="invalid JSON at line 1"):
        parse_json(b"[%b, %b" % (json.dumps([0.5] * 20).encode(), suffix))


def test_parse_json_body_above_comma_scan_size_returns_all_numbers():
    ones = b"[%b1]" % (b"1," * (9 << 20))
    assert parse_json(ones).sum() == SingleTensorReader(()).read_body(b'{"inputs":%b}' % ones)[1].sum() == (9 << 20) + 1


def test_parse_json_error_after_tensor_reports_line_and_column():
    with pytest.raises(InputError, match=r"line 2, column 3: .* near '.*0.5\],"):
        parse_json(b'{"inputs": %b,\n  x}' % json.dumps([0.5] * 20).encode())


def test_parse_json_ragged_list_rows_are_parsed_as_arrays(monkeypatch):
    monkeypatch.setattr(json_codec, "MAX_OBJECT_COUNT", 200)
    with pytest.raises(InputError, match=r"a list of 1 at \[100\]"):
        decode_json_tensor(parse_json(json.dumps([[0.5] * 30] * 100 + [[1]]).encode()), "float32", "x")


def test_decode_json_tensor_large_integers_are_exact():
    ids = [2**62 + 1, 2**53 + 1, 2**24 + 1, -5] * 5
    assert decode_json_tensor(parse_json(json.dumps(ids).encode()), "int64", "x").tolist() == ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_parse_json_bom_or_utf16_is_accepted(encoding):
    document = {"Name": "é", "inputs": [0.5] * 20}
    assert convert_arrays_to_lists(parse_json(json.dumps(document, ensure_ascii=False).encode(encoding))) == document


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([[1, 2], [3]], "float32", r"ragged: it has a list of 2 at \[0\] but a list of 1 at \[1\]"),
        ([[1] * 20, [1] * 19, [1] * 21], "float32", r"a list of 20 at \[0\] but a list of 19 at \[1\]"),
        ([[1], 2], "float32", r"but 2 at \[1\]"),
        ([[1, None]], "float32", r"at \[0\]\[1\]: expected a number, got null"),
        ([1, "2"], "float32", 'expected a number, got "2"'),
        ([True], "float32", "expected a number, got true"),
        ([10**400], "float32", "too large"),
        ([1.5], "int32", "expected an integer that fits int32, got 1.5"),
        ([2**31] * 20, "int32", "fits int32"),
        ([float("nan")], "int64", "got nan"),
        ([2], "bool", "expected true or false"),
        ([1], "string", "expected a string, got 1"),
        ([{"b64": "/w=="}], "string", "expected UTF-8"),
        ([{"b64": "a$b$c$d$"}], "string", "expected base64"),
    ],
)
def test_decode_json_tensor_invalid_element_error_has_index(value, dtype, message):
    with pytest.raises(InputError, match=message):
        decode_json_tensor(parse_json(json.dumps(value).encode()), dtype, "x")


def test_decode_tensors_row_and_columnar_forms_match_by_name():
    specs = [TensorSpec("a", (None, 2), "float32"), TensorSpec("b", (None,), "string")]
    rows = decode_row_tensors([{"b": "x", "a": [1, 2]}, {"a": [3, 4], "b": {"b64": "eQ=="}}], specs)
    columns = decode_columnar_tensors({"b": ["x", "y"], "a": [[1, 2], [3, 4]], "extra": 1}, specs)
    assert [x.tolist() for x in rows] == [x.tolist() for x in columns] == [[[1, 2], [3, 4]], ["x", "y"]]
    with pytest.raises(InputError, match='example 0: unknown input "c", missing input "b"'):
        decode_row_tensors([{"a": [1, 2], "c": "x"}], specs)


def test_parse_json_excess_depth_or_object_count_is_rejected(monkeypatch):
    with pytest.raises(InputError, match="depth of 100000 exceeds the limit of 100"):
        parse_json(b"[" * 100_000)
    monkeypatch.setattr(json_codec, "MAX_OBJECT_COUNT", 100)
    assert parse_json(json.dumps([0] * 1000).encode()).shape == (1000,)
    with pytest.raises(LimitError):
        parse_json(json.dumps([[]] * 1000).encode())


@pytest.mark.parametrize("shape", [(25,), (7, 3), (2, 30)])
def test_serialize_json_chunked_array_round_trips(monkeypatch, shape):
    monkeypatch.setattr(json_codec, "MAX_UNCHUNKED_SIZE", 10)
    monkeypatch.setattr(json_codec, "SERIALIZE_CHUNK_SIZE", 10)
    tensor = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert json.loads(serialize_json({"y": tensor})) == {"y": tensor.tolist()}


def test_serialize_json_floats_use_shortest_text_and_non_finite_literals():
    assert serialize_json(np.array([0.1, 1, np.nan, -np.inf], np.float32)) == b"[0.1,1.0,NaN,-Infinity]"
    assert (
        serialize_json({"loss": float("inf"), "none": None, "y": np.float32(0.1)})
        == b'{"loss":Infinity,"none":null,"y":0.1}'
    )
