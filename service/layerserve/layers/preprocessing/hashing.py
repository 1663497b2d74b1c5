"""Layers that assign text and integers to buckets by hash."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.byte_strings import FARMHASH_KEY, ByteStrings, hash_strings, pack_tokens
from layerserve.layers.preprocessing.encoding import OUTPUT_MODES, build_ids, encode_ids
from layerserve.layers.registry import layer
from layerserve.spec import Array

# The default key of tf.sparse.cross_hashed.
CROSSING_KEY = 0xDECAFCAFFE


def read_hash_key(options: ConfigReader) -> Array:
    """Return the key for `hash_strings`: SipHash's if the config has a salt, and FarmHash's otherwise."""
    if not options.has_value("salt"):
        return FARMHASH_KEY
    return np.array(options.integers("salt", count=2, low=0, high=2**64 - 1), np.uint64)


def compute_buckets(strings: ByteStrings, hash_key: Array, bucket_count: int) -> Array:
    return (hash_strings(strings, hash_key) % bucket_count).astype(np.int64)


@layer("Hashing")
def hashing(layer: Layer, x: Value) -> Value:
    bucket_count = layer.integer("num_bins")
    hash_key = read_hash_key(layer)
    mask_value = layer.get("mask_value")
    if not isinstance(mask_value, str | int | float | None):
        layer.raise_invalid_value("mask_value", "a string or a number")
    reserved_count = 1 if mask_value is not None and bucket_count > 1 else 0

    def hash_values(x: Array) -> Array:
        buckets = compute_buckets(pack_tokens(x), hash_key, bucket_count - reserved_count).reshape(x.shape)
        return np.where(x == mask_value, 0, buckets + 1) if reserved_count else buckets

    ids = build_ids(hash_values, [x], x.shape)
    return encode_ids(ids, layer.choice("output_mode", OUTPUT_MODES, "int"), bucket_count)


@layer("HashedCrossing")
def hashed_crossing(layer: Layer, features: Sequence[Value]) -> Value:
    bucket_count = layer.integer("num_bins")
    shape = features[0].shape
    if shape[1:] not in ((), (1,)) or any(x.shape != shape or x.dtype == "float32" for x in features):
        layer.raise_error(f"expected text or integers, all of shape [batch] or [batch, 1], got {list(features)}")

    def cross_features(*columns: Array) -> Array:
        crossed: Any = reduce(concatenate_fingerprints, map(compute_fingerprints, columns), CROSSING_KEY)
        return np.asarray(crossed % bucket_count, np.int64).reshape(shape)

    ids = build_ids(cross_features, features, shape)
    return encode_ids(ids, layer.choice("output_mode", OUTPUT_MODES[:2], "int"), bucket_count)


def compute_fingerprints(column: Array) -> Array:
    """Return the fingerprint of each element. An integer is its own fingerprint."""
    return hash_strings(pack_tokens(column)) if column.dtype.kind in "OU" else column.ravel().astype(np.uint64)


def concatenate_fingerprints(first: Any, second: Array) -> Any:
    """Combine two uint64 fingerprints into one, as TensorFlow's FingerprintCat64 does."""
    factor = 0xC6A4A7935BD1E995
    return _shift_mix(_shift_mix((first ^ factor ^ _shift_mix(second * factor) * factor) * factor) * factor)


def _shift_mix(words: Array) -> Array:
    return np.asarray(words ^ words >> 47)
