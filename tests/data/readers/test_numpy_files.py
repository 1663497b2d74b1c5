"""The npy and npz readers and writers."""

import io
import zipfile

import numpy as np
import pytest

from layerserve import data
from layerserve.errors import InputError, LimitError
from tests.data.stubs import create_spec, create_stub_model, encode_npz, read_rows

SINGLE_INPUT_MODEL = create_stub_model(create_spec("features", 2), labels=["a", "b", "c"])
TWO_INPUT_MODEL = create_stub_model(
    create_spec("left", 1), create_spec("right", 2), outputs=[create_spec("kind", 3), create_spec("score", 1)]
)
X = [[1.5, 2], [3, 4]]


def test_stream_npz_arrays_are_assigned_by_name():
    arrays = {"right": np.array(X), "left": [7, 8], "score": [0.5, 1], "kind": [2, 1], "other": np.zeros(9)}
    batch = read_rows(encode_npz(**arrays), "npz", TWO_INPUT_MODEL, labelled=True)
    assert [array.tolist() for array in batch.arrays] == [[[7], [8]], X, [2, 1], [[0.5], [1]]]
    assert (
        read_rows(
            encode_npz(x_test=X, y_test=[1, 2]),
            "npz",
            SINGLE_INPUT_MODEL,
            True,
            columns=("x_test",),
            target=("y_test",),
        ).row_count
        == 2
    )
    with pytest.raises(InputError, match="same number of rows"):
        read_rows(encode_npz(x=X, y=[1]), "npz", SINGLE_INPUT_MODEL, labelled=True)


@pytest.mark.parametrize("array", [np.array(X), np.array(X, ">f4"), np.asfortranarray(X), np.array(X, "float16")])
def test_read_npy_any_order_or_dtype_returns_same_values(array):
    content = data.write_npy(array)
    assert data.read_npy(content).tolist() == read_rows(content, "npy", SINGLE_INPUT_MODEL).inputs[0].tolist() == X


def test_stream_npy_large_file_is_chunked_and_reiterable():
    x = np.random.default_rng(0).random((700_001, 2), np.float32)
    dataset = data.Dataset(data.write_npy(x), "npy", SINGLE_INPUT_MODEL)
    assert len(list(dataset)) > 1
    assert np.array_equal(dataset.read_all_rows().inputs[0], x)


def test_write_npy_text_array_round_trips():
    words = np.array(["é", "two"], object)
    assert data.read_npz(data.write_npz({"file": words}), 1000)["file"].tolist() == ["é", "two"]
    assert (
        read_rows(data.write_npy(words), "npy", create_stub_model(create_spec("t", dtype="string"))).inputs[0].dtype
        == object
    )


def test_numpy_readers_pickle_or_invalid_size_is_rejected():
    stream = io.BytesIO()
    np.save(stream, np.array([{}], object))
    with pytest.raises(InputError, match="pickles are never read"):
        data.read_npy(stream.getvalue())
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**9)})
    with pytest.raises(InputError, match="does not match its shape"):
        data.read_npy(stream.getvalue())
    with pytest.raises(LimitError):
        read_rows(stream.getvalue(), "npy", SINGLE_INPUT_MODEL)
    with pytest.raises(LimitError):
        data.read_npz(encode_npz(x=np.zeros(10**6)), 10**6)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_BZIP2) as zip_file:
        zip_file.writestr("x.npy", data.write_npy(np.array(X)))
    with pytest.raises(InputError, match="stored or deflated"):
        read_rows(archive.getvalue(), "npz", SINGLE_INPUT_MODEL)
