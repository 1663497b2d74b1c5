"""Recognition of the files that users send by mistake, so that an error can say what they are."""

import re
from collections.abc import Iterable

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.files import ModelFile

_SOURCE_HINT = "Send the Keras file or the SavedModel that it was converted from"
_FRAMEWORK_HINT = "Only Keras, TensorFlow and TensorFlow.js models are supported"
_EXPORT_HINT = 'Restore it into its model, and save that with model.save("model.keras") or model.export()'
# A description, a hint, a pattern for the first bytes and a pattern for the name. The first match is used.
_FOREIGN_FORMATS = (
    ("a TensorFlow Lite model", _SOURCE_HINT, rb"....TFL3", r"\.tflite$"),
    ("an ONNX model", _SOURCE_HINT, rb"\x08[\x03-\x1f](\x12[\x00-\x40][ -~]*[\x1a\x22\x28\x32\x3a]|\x3a)", r"\.onnx$"),
    # PyTorch writes a zip archive with data.pkl or, before 1.6, a pickle that starts with a magic number.
    ("a PyTorch file", _FRAMEWORK_HINT, rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", r"/data\.pkl$|\.pt[h2]?$"),
    ("a safetensors file, which contains only weights", _FRAMEWORK_HINT, rb'....\0\0\0\0\{"', r"\.safetensors$"),
    ("a GGUF model", _FRAMEWORK_HINT, rb"GGUF", r"\.gguf$"),
    ("a TensorFlow checkpoint, which contains only weights", _EXPORT_HINT, None, r"\.(index|ckpt|data-\d+-of-\d+)$"),
    (
        "a Python pickle, which is never loaded because it can run any code",
        'Save a Keras model with model.save("model.keras")',
        rb"\x80[\x02\x03][c}\](]|\x80[\x04\x05]\x95",
        r"\.(pkl|pickle|joblib)$",
    ),
)


def reject_foreign_files(files: Iterable[ModelFile]) -> None:
    """Raise ModelError if one of `files` is a Git LFS pointer, a model in an unsupported format, or a web page."""
    files = list(files)
    for file in files:
        file.reject_lfs_pointer()
    for description, hint, header_pattern, name_pattern in _FOREIGN_FORMATS:
        for file in files:
            has_header = header_pattern is not None and re.match(header_pattern, file.header, re.DOTALL)
            if has_header or (re.search(name_pattern, file.name.lower()) and not _is_web_page(file)):
                name = file.directory.rstrip("/").rpartition("/")[0] if file.base_name == "data.pkl" else file.name
                raise UnsupportedError(f'"{name or file.name}" is {description}. {hint}')
    for file in filter(_is_web_page, files):
        raise ModelError(f'"{file.name}" is a web page, not a model. Download the raw file')


def _is_web_page(file: ModelFile) -> bool:
    return file.header.lstrip().lower().startswith((b"<!doctype html", b"<html"))
