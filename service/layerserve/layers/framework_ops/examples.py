"""The raw ops that parse serialized tf.Example messages."""

import math
import reprlib
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.layers.framework_ops.definition import graph_op
from layerserve.layers.framework_ops.dynamic import get_sample_lengths
from layerserve.layers.framework_ops.sparse import allocate_filled, build_row_splits, build_sparse_tensor
from layerserve.layers.framework_ops.static import check_host_size, evaluate_static
from layerserve.layers.framework_ops.strings import build_string_array
from layerserve.layers.preprocessing.byte_strings import encode_tokens
from layerserve.spec import Array, Config

_MESSAGES = {
    "BytesList": "value 1 bytes[]",
    "FloatList": "value 1 float[]",
    "Int64List": "value 1 int64[]",
    "Feature": "bytes_list 1 BytesList, float_list 2 FloatList, int64_list 3 Int64List",
    "Features": "feature 1 Feature{}",
    "Example": "features 1 Features",
}
OLD_PARSER_OPS = ("ParseExample", "ParseSingleExample")
_FIELD_NAMES = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}

# None is an axis of variable size, which can only be the first.
FeatureShape = Sequence[int | None]


@cache
def _get_example_class() -> Any:
    from layerserve.utils.protobuf_schemas import build_message_classes

    return build_message_classes(_MESSAGES, ["Feature"], {})["Example"]


class _ExampleBatch:
    """Parsed examples, from which each method reads one feature."""

    def __init__(self, serialized: Array) -> None:
        from google.protobuf.message import DecodeError

        self._batch_shape = serialized.shape
        self._features: list[Any] = []
        for index, content in enumerate(encode_tokens(serialized.ravel().tolist())):
            try:
                self._features.append(_get_example_class().FromString(content).features.feature)
            except DecodeError:
                raise ShapeError(
                    f"expected a serialized tf.Example in row {index}, got {reprlib.repr(content)}"
                ) from None

    def _read_values(self, key: str, dtype: str) -> tuple[list[int | None], Array]:
        """Return the value count in each example, or None if it lacks the feature, and all values."""
        expected_field = _FIELD_NAMES[dtype]
        rows = []
        for index, features in enumerate(self._features):
            field = features[key].WhichOneof("value") if key in features else None
            if field not in (None, expected_field):
                raise ShapeError(f'feature "{key}" in row {index}: expected {expected_field}, got {field}')
            rows.append(getattr(features[key], field).value if field else None)
        items = chain.from_iterable(filter(None, rows))
        values = build_string_array(items) if dtype == "string" else np.fromiter(items, dtype)
        return [None if row is None else len(row) for row in rows], values

    def read_ragged(self, key: str, dtype: str) -> tuple[list[int], Array]:
        lengths, values = self._read_values(key, dtype)
        return [length or 0 for length in lengths], values

    def read_sparse(self, key: str, dtype: str) -> list[Array]:
        indices, values, shape = build_sparse_tensor(*self.read_ragged(key, dtype))
        return [indices, values, shape] if self._batch_shape else [indices[:, 1:], values, shape[1:]]

    def read_dense(self, key: str, shape: FeatureShape, default: Array) -> Array:
        """Return a feature of `shape`. `default` pads a variable axis, or else replaces a missing feature."""
        lengths, values = self._read_values(key, _get_feature_dtype(default))
        is_variable = None in shape[:1]
        sizes = [size for size in shape if size is not None]
        item_size = math.prod(sizes)
        for index, length in enumerate(lengths):
            if length is None and not is_variable and not default.size and item_size:
                raise ShapeError(f'feature "{key}" in row {index}: expected {item_size} value(s), got none')
            if length is not None and (length % item_size if is_variable else length != item_size):
                expected = f"a multiple of {item_size}" if is_variable else item_size
                raise ShapeError(f'feature "{key}" in row {index}: expected {expected} value(s), got {length}')
        counts = np.array([length or 0 for length in lengths], np.int64)
        width = int(counts.max(initial=0)) if is_variable else item_size
        dense = allocate_filled([len(counts), width], default.ravel() if default.size else 0, default.dtype)
        dense[np.arange(width) < counts[:, None]] = values
        return dense.reshape([*self._batch_shape, *([width // item_size] if is_variable else []), *sizes])


def _get_feature_dtype(default: Array) -> str:
    return "string" if default.dtype == object else default.dtype.name


def _serialize_samples(
    index: int, shape: Sequence[int], list_dtypes: dict[str, str], dense_features: dict[str, tuple[FeatureShape, Array]]
) -> Array:
    """Return an array of `shape` with examples that have every feature, in the lengths of sample `index`."""

    lengths = get_sample_lengths(index, math.prod(shape))

    @cache
    def serialize_example(length: int) -> bytes:
        features = {key: (dtype, length) for key, dtype in list_dtypes.items()}
        for key, (feature_shape, default) in dense_features.items():
            features[key] = (
                _get_feature_dtype(default),
                math.prod(length if size is None else size for size in feature_shape),
            )
        check_host_size([sum(count for _, count in features.values()), lengths.count(length)])
        example = _get_example_class()()
        for key, (dtype, count) in features.items():
            value_list = getattr(example.features.feature[key], _FIELD_NAMES[dtype])
            value_list.value.extend([b"1" if dtype == "string" else 1] * count)
        return bytes(example.SerializeToString())

    return build_string_array(map(serialize_example, lengths)).reshape(shape)


def _sample_examples(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    serialized, _, sparse_keys, dense_keys, ragged_keys, *defaults = operands
    list_dtypes = [*attributes["sparse_types"], *attributes.get("ragged_value_types", ())]
    samples = _serialize_samples(
        index,
        serialized.shape,
        dict(zip([*sparse_keys, *ragged_keys], list_dtypes, strict=True)),
        dict(zip(dense_keys, zip(attributes["dense_shapes"], defaults, strict=True), strict=True)),
    )
    return [samples, *operands[1:]]


@graph_op("ParseExampleV2", _sample_examples)
def parse_examples(
    serialized: Array,
    names: Array,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    ragged_keys: Sequence[str],
    *defaults: Array,
    num_sparse: int = 0,
    sparse_types: Sequence[str] = (),
    dense_shapes: Any = (),
    ragged_value_types: Sequence[str] = (),
    ragged_split_types: Sequence[str] = (),
) -> list[Array]:
    """Return the indices, values and shapes of the sparse features, the dense ones, and ragged values and splits."""
    batch = _ExampleBatch(serialized)
    sparse = [batch.read_sparse(*feature) for feature in zip(sparse_keys, sparse_types, strict=True)]
    ragged = [batch.read_ragged(*feature) for feature in zip(ragged_keys, ragged_value_types, strict=True)]
    return [
        *chain.from_iterable(zip(*sparse, strict=True)),
        *(batch.read_dense(*feature) for feature in zip(dense_keys, dense_shapes, defaults, strict=True)),
        *(values for _, values in ragged),
        *(build_row_splits(lengths, dtype) for (lengths, _), dtype in zip(ragged, ragged_split_types, strict=True)),
    ]


def upgrade_parser(op: str, inputs: Sequence[Any], attributes: Config) -> tuple[list[Any], Config]:
    """Return the inputs and attributes of the ParseExampleV2 that is equivalent to an older parser."""
    dense_count = len(attributes["dense_shapes"])
    defaults = inputs[len(inputs) - dense_count :]
    if op == "ParseSingleExample":
        keys = [*attributes["sparse_keys"], *attributes["dense_keys"]]
    else:
        keys = evaluate_static(list(inputs[2 : len(inputs) - dense_count]))
    sparse_count = len(keys) - dense_count
    key_vectors = [g.constant(part, "string") for part in ([], keys[:sparse_count], keys[sparse_count:], [])]
    return [inputs[0], *key_vectors, *defaults], {key: attributes[key] for key in ("sparse_types", "dense_shapes")}
