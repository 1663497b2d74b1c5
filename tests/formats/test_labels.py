"""Class labels from labels.txt, metadata.json and the model's own metadata."""

import pytest

from layerserve.errors import InputError
from layerserve.formats import read_model
from layerserve.formats.labels import check_labels_file
from tests.formats.model_files import H5_FILES, KERAS_FILES, TFJS_CASE, create_zip


@pytest.mark.parametrize(
    ("label_files", "expected_labels"),
    [
        ({"labels.txt": b"0 Class 1\n1 cat\n2 3 legged dog\n"}, ["Class 1", "cat", "3 legged dog"]),
        ({"labels.txt": "\ufeff10 km\r\n20 km\r\ncafé\r\n\r\n".encode()}, ["10 km", "20 km", "café"]),
        ({"labels.txt": b"0\n1\n2"}, ["0", "1", "2"]),
        ({"metadata.json": b'{"packageName": "@teachablemachine/image", "labels": ["a", "b", "c"]}'}, ["a", "b", "c"]),
    ],
    ids=["indexed-lines", "byte-order-mark-and-crlf", "numeric-labels", "teachable-machine-metadata"],
)
def test_read_model_label_file_in_archive_sets_labels(label_files, expected_labels):
    assert read_model({"converted.zip": create_zip(H5_FILES | label_files)}).labels == expected_labels


def test_read_model_label_file_next_to_keras_file_sets_labels():
    assert read_model(KERAS_FILES | {"labels.txt": b"a\nb\nc"}).labels == ["a", "b", "c"]
    assert read_model(KERAS_FILES | {"metadata.json": b'{"labels": ["a", "b"]}'}).labels == ["a", "b"]


def test_read_model_tfjs_user_metadata_sets_labels():
    assert read_model(TFJS_CASE.files).labels == ["red", "green", "blue"]


@pytest.mark.parametrize("name", ["new.keras", "model.json", "."])
def test_check_labels_file_rejects_only_different_labels(tmp_path, name):
    check_labels_file(tmp_path / name, ["cat", "dog"])
    (tmp_path / "labels.txt").write_text("0 cat\n1 dog\n")
    check_labels_file(tmp_path / name, ["cat", "dog"])
    check_labels_file(tmp_path / name, None)
    with pytest.raises(InputError, match=r"labels.txt.* expected \['dog', 'cat'\], got \['cat', 'dog'\]"):
        check_labels_file(tmp_path / name, ["dog", "cat"])
