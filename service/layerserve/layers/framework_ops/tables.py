"""Hash tables. Their initializers run once, when the model is loaded, and a prediction only reads them."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import get_storage_dtype, graph_op
from layerserve.layers.framework_ops.dynamic import NodeContext
from layerserve.layers.framework_ops.static import evaluate_constants
from layerserve.layers.preprocessing.byte_strings import ByteStrings, KeyIndex, pack_integers, pack_tokens
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, DType

# The values of key_index and value_index that select no column of a vocabulary file.
_LINE_NUMBER = -1
_WHOLE_LINE = -2


class LookupTable:
    """A mapping from scalars to scalars. `reserved_keys` mark the unused buckets in a saved dense table."""

    def __init__(self, key_dtype: str, value_dtype: str, reserved_keys: Sequence[Any] = ()) -> None:
        self.key_dtype: DType = "string" if key_dtype == "string" else get_storage_dtype(key_dtype)
        self.value_dtype: DType = "string" if value_dtype == "string" else get_storage_dtype(value_dtype)
        self.reserved_keys = reserved_keys
        if self.key_dtype not in ("string", "int32", "int64"):
            raise NotImplementedError(f"a table with {key_dtype} keys")
        self.fill([], [])

    def fill(self, keys: list[Any], values: list[Any]) -> None:
        if len(keys) != len(values):
            raise ShapeError(f"expected one value per key, got {len(keys)} keys and {len(values)} values")
        used_indices = [index for index, key in enumerate(keys) if key not in self.reserved_keys]
        try:
            key_array = np.array(keys, object if self.key_dtype == "string" else np.int64)
            packed_keys = self._pack_keys(key_array[used_indices])
            # The extra element is what the index -1 of a missing key selects.
            self.values = np.array([*values, 0], NUMPY_TYPES[self.value_dtype])[[*used_indices, -1]]
        except (OverflowError, ValueError, TypeError):
            raise ShapeError(f"expected {self.key_dtype} keys and {self.value_dtype} values") from None
        self.index = KeyIndex(packed_keys)

    def _pack_keys(self, keys: Array) -> ByteStrings:
        return pack_tokens(keys) if self.key_dtype == "string" else pack_integers(keys)

    def look_up(self, keys: Array, default: Array) -> Array:
        indices = self.index.find_indices(self._pack_keys(keys))
        return np.where(indices < 0, default.ravel(), self.values[indices]).reshape(keys.shape)


@graph_op("HashTable HashTableV2 MutableHashTable MutableHashTableV2 MutableDenseHashTable MutableDenseHashTableV2")
def create_table(
    *reserved_keys: Array,
    key_dtype: str,
    value_dtype: str,
    value_shape: Sequence[int] = (),
    # These determine a table's identity, which the importer resolves, and its layout in memory.
    container: str = "",
    shared_name: str = "",
    use_node_name_sharing: bool = False,
    initial_num_buckets: int = 0,
    max_load_factor: float = 0.0,
) -> LookupTable:
    if value_shape or any(key.ndim for key in reserved_keys):
        raise NotImplementedError("a table whose keys or values are not scalars")
    return LookupTable(key_dtype, value_dtype, [key.item() for key in reserved_keys])


@graph_op("InitializeTable InitializeTableV2 LookupTableImport LookupTableImportV2")
def initialize_table(table: LookupTable, keys: Value, values: Value, context: NodeContext) -> list[Value]:
    """Fill `table`. The parameter `context`, which is absent at run time, ensures that no request does."""
    if not keys.is_constant or not values.is_constant:
        raise NotImplementedError("filling a table from the inputs")
    table.fill(*(array.ravel().tolist() for array in evaluate_constants([keys, values])))
    return []


@graph_op("InitializeTableFromTextFile InitializeTableFromTextFileV2")
def initialize_table_from_asset(
    table: LookupTable,
    filename: str,
    context: NodeContext,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: str = "\t",
    offset: int = 0,
) -> list[Value]:
    if filename not in context.assets:
        raise ShapeError(f"the vocabulary file {reprlib.repr(filename)} is not among the model's assets")
    text = context.assets[filename].replace(b"\r", b"").decode(errors="surrogateescape")
    lines = text.removesuffix("\n").split("\n") if text else []
    if vocab_size > len(lines):
        raise ShapeError(f"expected vocab_size={vocab_size} lines in {reprlib.repr(filename)}, got {len(lines)}")
    lines = lines if vocab_size < 0 else lines[:vocab_size]

    def read_column(index: int, dtype: DType) -> list[Any]:
        if index == _LINE_NUMBER:
            return list(range(offset, offset + len(lines)))
        parse: Callable[[str], Any] = str if dtype == "string" else float if dtype in FLOAT_DTYPES else int
        try:
            return [parse(line if index == _WHOLE_LINE else line.split(delimiter)[index]) for line in lines]
        except (IndexError, ValueError):
            raise ShapeError(f"expected {dtype} in column {index} of each line of {reprlib.repr(filename)}") from None

    table.fill(read_column(key_index, table.key_dtype), read_column(value_index, table.value_dtype))
    return []


@graph_op("LookupTableFind LookupTableFindV2")
def look_up(table: LookupTable, keys: Value, default: Value) -> Value:
    if (keys.dtype, default.dtype) != (table.key_dtype, table.value_dtype) or default.size not in (1, keys.size):
        raise ShapeError(
            f"expected {table.key_dtype} keys and a {table.value_dtype} default, got {keys!r} and {default!r}"
        )
    return g.host_callback(table.look_up, [keys, default], keys.shape, table.value_dtype, rowwise=default.size == 1)


@graph_op("LookupTableSize LookupTableSizeV2")
def get_table_size(table: LookupTable) -> Value:
    return g.constant(table.index.key_count, "int64")
