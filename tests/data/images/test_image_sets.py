"""Directories and zip archives of images."""

import shutil

import numpy as np

from layerserve import data
from tests.data.images.samples import PIXELS, RGB_MODEL, encode_image
from tests.data.stubs import create_stub_model


def test_image_set_directory_or_zip_uses_subdirectories_as_classes(tmp_path):
    for value, name in enumerate(["cat", "Dog", "eel"]):
        (tmp_path / "set" / name).mkdir(parents=True)
        (tmp_path / "set" / name / "1.PNG").write_bytes(encode_image(np.full_like(PIXELS, value)))
        (tmp_path / "set" / name / "._1.PNG").write_bytes(b"macOS resource fork")
    archive = tmp_path / shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    for source, labels, expected_ids in (
        (tmp_path / "set", ["eel", "dog", "cat"], [2, 1, 0]),
        (archive, None, [1, 0, 2]),
    ):
        classifier = create_stub_model(*RGB_MODEL.inputs, labels=labels)
        batch = data.Dataset(
            source, "images", classifier, data.ReadOptions(scaling="0..255"), labelled=True
        ).read_all_rows()
        assert batch.targets[0][batch.inputs[0][:, 0, 0, 0].argsort()].tolist() == expected_ids


def test_image_set_linked_directory_and_all_keras_formats_are_read(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "target").mkdir()
    (tmp_path / "set/cat").symlink_to(tmp_path / "target")
    for format in ("bmp", "gif", "jpeg", "png"):
        (tmp_path / f"target/1.{format}").write_bytes(encode_image(PIXELS, format))
    dataset = data.Dataset(tmp_path / "set", "images", RGB_MODEL, data.ReadOptions(scaling="0..255"))
    assert dataset.read_all_rows().row_count == 4
