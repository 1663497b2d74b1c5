"""Readers for an image, and for a directory or zip of images. An image's class is the name of a directory above it."""

import random
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO

from layerserve.data.batches import Batch, concatenate_batches
from layerserve.data.images.classes import compute_class_ids, infer_labels, is_class_id
from layerserve.data.images.decoding import decode_images, get_image_layout
from layerserve.data.images.pixels import resolve_interpolation
from layerserve.data.options import BLOCK_BYTES, ModelInfo, ReadOptions
from layerserve.data.readers.archives import open_zip
from layerserve.data.validation import compute_row_size, convert_target_array
from layerserve.errors import InputError, LimitError
from layerserve.spec import ModelSpec, TensorSpec
from layerserve.utils.formatting import format_list

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif")
MAX_BATCH_VALUES = 4 * BLOCK_BYTES


def list_image_names(path: Path) -> list[str] | None:
    """Return the names of the images at `path` in the order of their rows, or None if it is another format."""
    if path.is_dir():
        return [str(path / name) for name in _list_directory_images(path)]
    if path.suffix.lower() == ".zip":
        with path.open("rb") as stream:
            return list_zip_images(stream)
    return [str(path)] if path.suffix.lower() in IMAGE_SUFFIXES else None


def infer_class_names(
    source: Path | IO[bytes], model: ModelInfo, options: ReadOptions | None = None
) -> list[str] | None:
    """Return the labels for a model without any that is fitted on a directory or zip, or None if it needs none."""
    names = _list_directory_images(source) if isinstance(source, Path) else list_zip_images(source)
    return infer_labels(names, model, options.class_order if options else None)


def record_image_metadata(spec: ModelSpec, model: ModelInfo, options: ReadOptions, is_image_format: bool) -> ModelSpec:
    """Return `spec` with the image options of a fit in its metadata, so that predictions read images in the same way.

    Unless `is_image_format`, the data may hold no image files, and only the options that are set are recorded.
    """
    if not any(map(get_image_layout, model.inputs)):
        return spec
    metadata = {
        "pixel_scaling": options.scaling,
        "image_resize": options.resize,
        "interpolation": resolve_interpolation(model, options) if is_image_format else options.interpolation,
    }
    return replace(spec, metadata=spec.metadata | {key: value for key, value in metadata.items() if value})


def get_legacy_image_options(path: Path, model: ModelInfo) -> dict[str, str | None]:
    """Return the options that read the data of a gate as it was read when ReadOptions had no such fields."""
    class_order = None
    if zipfile.is_zipfile(path):
        with suppress(InputError), path.open("rb") as stream:  # an npz file is a zip without images
            are_ids = all(is_class_id(PurePosixPath(name).parent.name, model) for name in list_zip_images(stream))
            class_order = "numeric" if are_ids else "alphabetical"
    return {"interpolation": model.metadata.get("interpolation", "antialias"), "class_order": class_order}


def read_image(stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool) -> Iterator[Batch]:
    if labelled:
        raise InputError(
            "one image has no target; use a directory or zip of images, with a subdirectory for each class"
        )
    content = options.read_stream(stream, "an image file")
    yield Batch([decode_images([content], model, _get_single_input(model), options)])


def read_image_directory(directory: Path, model: ModelInfo, options: ReadOptions, labelled: bool) -> Iterator[Batch]:
    names = _list_directory_images(directory)
    return _read_image_batches(names, lambda name: (directory / name).open("rb"), model, options, labelled)


def read_image_zip(stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool) -> Iterator[Batch]:
    with open_zip(stream, "a zip of images") as archive:
        yield from _read_image_batches(_select_image_names(archive.namelist()), archive.open, model, options, labelled)


def _list_directory_images(directory: Path) -> list[str]:
    # As in Keras, a class directory may be a symbolic link, which rglob would not enter from above.
    paths = (path for child in directory.iterdir() for path in (child.rglob("*") if child.is_dir() else [child]))
    names = [path.relative_to(directory).as_posix() for path in paths if path.is_file()]
    return _select_image_names(names)


def list_zip_images(stream: IO[bytes]) -> list[str]:
    with open_zip(stream, "a zip of images") as archive:
        return _select_image_names(archive.namelist())


def _select_image_names(names: Sequence[str]) -> list[str]:
    """Return the sorted `names` that are images and not hidden. Raises InputError if there are none."""
    visible_names = (name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.split("/")))
    image_names = sorted(name for name in visible_names if name.lower().endswith(IMAGE_SUFFIXES))
    if not image_names:
        raise InputError(f"expected files ending in {format_list(IMAGE_SUFFIXES)}, got none")
    return image_names


def _get_single_input(model: ModelInfo) -> TensorSpec:
    if len(model.inputs) > 1:
        raise InputError(f"image data requires a model with one input, but this model has {len(model.inputs)}")
    return model.inputs[0]


def _read_image_batches(
    names: list[str], open_file: Callable[[str], IO[bytes]], model: ModelInfo, options: ReadOptions, labelled: bool
) -> Iterator[Batch]:
    spec = _get_single_input(model)
    targets = None
    if labelled:
        random.Random(0).shuffle(names)  # fit shuffles only within a window, which must contain several classes
        targets = convert_target_array(compute_class_ids(names, model, options.class_order), model.outputs[0], None)

    def read_row(index: int) -> Batch:
        try:
            with open_file(names[index]) as file:
                pixels = decode_images([options.read_stream(file, "an image file")], model, spec, options)
        except (InputError, LimitError) as error:
            raise type(error)(f"{names[index]}: {error}") from None
        return Batch([pixels], None if targets is None else [targets[index : index + 1]])

    row_size = compute_row_size(spec)
    batch_size = max(1, MAX_BATCH_VALUES // row_size) if row_size else 1
    for _, same_shape_rows in groupby(map(read_row, range(len(names))), lambda batch: batch.inputs[0].shape):
        while rows := list(islice(same_shape_rows, batch_size)):
            yield concatenate_batches(rows)
