"""Class ids from directory names."""

import random

import pytest

from layerserve.data.images.classes import compute_class_ids, infer_labels
from layerserve.errors import InputError
from tests.data.images.samples import RGB_MODEL
from tests.data.stubs import create_spec, create_stub_model

NUMBERS = [str(number) for number in range(12)]
# The class_names of keras.utils.image_dataset_from_directory for those directories.
KERAS_CLASS_NAMES = ["0", "1", "10", "11", "2", "3", "4", "5", "6", "7", "8", "9"]


def create_classifier(class_count, labels=None):
    return create_stub_model(*RGB_MODEL.inputs, outputs=[create_spec("out", class_count)], labels=labels)


def get_class_ids(directories, class_count, class_order=None, labels=None):
    names = [f"{directory}/1.png" for directory in directories]
    return compute_class_ids(names, create_classifier(class_count, labels), class_order).tolist()


@pytest.mark.parametrize(
    ("directories", "class_count", "labels"),
    [
        (NUMBERS, 12, None),
        (NUMBERS, 12, list("abcdefghijkl")),
        (["0", "2"], 12, None),
        (["5", "10", "20"], 3, None),
        (NUMBERS[1:], 11, None),
    ],
)
def test_compute_class_ids_orders_differ_raises_input_error(directories, class_count, labels):
    with pytest.raises(InputError, match=r"class_order.*alphabetical.*numeric"):
        get_class_ids(directories, class_count, labels=labels)


@pytest.mark.parametrize(
    ("directories", "class_count", "expected"),
    [
        (NUMBERS[:10], 10, list(range(10))),
        (["02", "11"], 12, [2, 11]),
        (["3", "7"], 10, [3, 7]),
        (["1", "2", "3"], 3, [0, 1, 2]),
        (["10", "9", "x"], 3, [0, 1, 2]),
    ],
)
def test_compute_class_ids_orders_agree_needs_no_option(directories, class_count, expected):
    assert get_class_ids(directories, class_count) == expected


def test_compute_class_ids_any_subset_follows_class_order_or_labels():
    rng = random.Random(0)
    for count in range(1, 13):
        directories = rng.sample(NUMBERS, count)
        keras_ids = [KERAS_CLASS_NAMES.index(name) for name in directories]
        assert get_class_ids(directories, 12, "alphabetical") == keras_ids
        assert get_class_ids(directories, 12, labels=KERAS_CLASS_NAMES) == keras_ids
        assert get_class_ids(directories, 12, "numeric") == list(map(int, directories))


def test_compute_class_ids_numeric_order_of_words_raises_input_error():
    with pytest.raises(InputError, match=r"class_order=numeric: .*cat"):
        get_class_ids(["1", "cat"], 2, "numeric")


@pytest.mark.parametrize(
    ("directories", "labels", "expected"),
    [
        (["set/cat/b", "set/cat/c", "set/dog/a", "set/dog"], None, [0, 0, 1, 1]),
        (["cat/b", "dog/a"], ["dog", "cat"], [1, 0]),
        (["test/dog", "train/cat"], ["cat", "dog"], [1, 0]),
    ],
)
def test_compute_class_ids_nested_directories_uses_level_that_matches_model(directories, labels, expected):
    assert get_class_ids(directories, 2, labels=labels) == expected


def test_compute_class_ids_two_levels_match_model_raises_input_error():
    with pytest.raises(InputError, match="or their subdirectories"):
        get_class_ids(["cat/b", "dog/a"], 2)


@pytest.mark.parametrize(
    ("class_count", "class_order", "expected"),
    [(12, "alphabetical", KERAS_CLASS_NAMES), (12, "numeric", NUMBERS), (10, None, None)],
)
def test_infer_labels_numbered_directories_records_ambiguous_order(class_count, class_order, expected):
    names = [f"{directory}/1.png" for directory in NUMBERS[:class_count]]
    assert infer_labels(names, create_classifier(class_count), class_order) == expected
