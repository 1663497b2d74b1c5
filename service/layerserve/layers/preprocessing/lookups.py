"""Vocabularies, and the StringLookup and IntegerLookup layers."""

import reprlib
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.errors import InputError
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.byte_strings import (
    FARMHASH_KEY,
    ByteStrings,
    KeyIndex,
    pack_integers,
    pack_texts,
    pack_tokens,
)
from layerserve.layers.preprocessing.encoding import OUTPUT_MODES, build_ids, encode_ids
from layerserve.layers.preprocessing.hashing import compute_buckets, read_hash_key
from layerserve.layers.preprocessing.numbers import read_float_array
from layerserve.layers.registry import layer
from layerserve.spec import Array, LayerSpec

_UNKNOWN_ID = -1
_DROPPED_ID = -2
# These keys are read only once, when the layer's Vocabulary is created.
_VOCABULARY_KEYS = (
    *("vocabulary", "vocabulary_size", "vocabulary_dtype", "has_input_vocabulary", "idf_weights", "encoding", "salt"),
    *("output_mode", "num_oov_indices", "oov_method", "mask_token", "oov_token", "max_tokens", "pad_to_max_tokens"),
)


class Vocabulary:
    """A mapping from tokens to ids.

    The ids are, in order: the mask token (in int mode only), the out-of-vocabulary buckets, and the saved tokens.
    """

    def __init__(self, options: ConfigReader, spec: LayerSpec) -> None:
        self.error_context = options.error_context
        self.is_text = is_text = spec.class_name != "IntegerLookup"
        self.oov_token = oov_token = options.get("oov_token", "[UNK]" if is_text else -1)
        mask_token = "" if spec.class_name == "TextVectorization" else options.get("mask_token")
        self.mode = options.choice("output_mode", (*OUTPUT_MODES, "tf_idf"), "int")
        self.bucket_count = options.integer("num_oov_indices", 1, low=0, high=2**20)
        self._hashes_integers = options.choice("oov_method", ("floormod", "farmhash"), "floormod") == "farmhash"
        self._hash_key = read_hash_key(options) if is_text or self._hashes_integers else FARMHASH_KEY
        if options.text("encoding", "utf-8").lower().replace("-", "") not in ("utf8", "ascii"):
            options.raise_unsupported(f"the encoding {options.text('encoding')!r}")

        self.first_oov_id = 1 if mask_token is not None and self.mode == "int" else 0
        special_tokens = [mask_token] * self.first_oov_id + [oov_token] * self.bucket_count
        saved_tokens = [str(token) if is_text else int(token) for token in _read_saved_tokens(options, spec)]
        special_count = len(special_tokens)
        self.tokens = saved_tokens if saved_tokens[:special_count] == special_tokens else special_tokens + saved_tokens

        keys: list[Any] = self.tokens[special_count:]
        if not is_text and not all(-(2**63) <= key < 2**63 for key in (min(keys, default=0), max(keys, default=0))):
            options.raise_error("the vocabulary contains a token that does not fit int64")
        has_mask = mask_token is not None and (is_text or _is_int64(mask_token))
        mask_keys: list[Any] = [str(mask_token) if is_text else mask_token] * has_mask
        # The mask is the last key, so that it overrides an equal token. The index -1 selects the id after it.
        all_keys = keys + mask_keys
        self._index = KeyIndex(pack_texts(all_keys) if is_text else pack_integers(np.array(all_keys, np.int64)))
        if self._index.key_count < len(keys) + (has_mask and mask_keys[0] not in keys):
            options.raise_error("the vocabulary contains a duplicate token")
        mask_ids = [0 if self.first_oov_id else _DROPPED_ID] * has_mask
        missing_id = self.first_oov_id if self.bucket_count == 1 else _UNKNOWN_ID
        self._ids = np.append(np.arange(special_count, len(self.tokens)), [*mask_ids, missing_id]).astype(np.int32)

        self.depth = len(self.tokens)
        if options.flag("pad_to_max_tokens"):
            self.depth = options.integer("max_tokens", low=len(self.tokens), high=2**26)
        self.idf_weights: Array | None = None
        if self.mode == "tf_idf":
            self.idf_weights = _read_idf_weights(options, spec, len(self.tokens) - len(saved_tokens))

    def look_up_ids(self, keys: ByteStrings) -> Array:
        """Return the int32 id of each of `keys`, which are packed texts or integers."""
        ids: Array = self._ids.take(self._index.find_indices(keys))
        if self.bucket_count != 1 and (unknown_indices := np.flatnonzero(ids == _UNKNOWN_ID)).size:
            ids[unknown_indices] = self.first_oov_id + self._compute_oov_buckets(keys, unknown_indices)
        return ids

    def _compute_oov_buckets(self, keys: ByteStrings, indices: Array) -> Array:
        integers = None if self.is_text else keys.data.view(np.int64)[indices]
        if not self.bucket_count:
            token = keys.get_bytes(indices[0]).decode(errors="replace") if integers is None else int(integers[0])
            raise InputError(f"{self.error_context}: expected a token of the vocabulary, got {reprlib.repr(token)}")
        if integers is None or self._hashes_integers:
            strings = keys.select_strings(indices) if integers is None else pack_tokens(integers)
            return compute_buckets(strings, self._hash_key, self.bucket_count)
        return np.asarray(integers % self.bucket_count)

    def apply_idf_weights(self, counts: Value) -> Value:
        if self.idf_weights is None:
            return counts
        return counts * g.pad(g.constant(self.idf_weights), [(0, self.depth - len(self.idf_weights))])


def _is_int64(token: Any) -> bool:
    return isinstance(token, int | float) and -(2**63) <= token < 2**63 and token == int(token)


def _read_saved_tokens(options: ConfigReader, spec: LayerSpec) -> list[Any]:
    """Return the tokens in the config or the assets. A vocabulary path is never opened: Keras saves its tokens too."""
    configured_tokens = options.get("vocabulary")
    assets = spec.assets
    if isinstance(configured_tokens, list | tuple | np.ndarray):
        return list(configured_tokens)
    if isinstance(content := assets.get("vocabulary.txt"), bytes):
        try:
            return content.decode().replace("\r\n", "\n").split("\n")
        except UnicodeDecodeError:
            options.raise_error("vocabulary.txt is not UTF-8; save the model again with PYTHONUTF8=1")
    for array in assets.values():
        if isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind != "f":
            return [token.decode() if isinstance(token, bytes) else token for token in array.tolist()]
    options.raise_error("the file contains no vocabulary; adapt the layer, and save the model as .keras")


def _read_idf_weights(options: ConfigReader, spec: LayerSpec, missing_count: int) -> Array:
    """Return the idf weights. If the config omits the first `missing_count` tokens, they get the mean weight."""
    if options.has_value("idf_weights"):
        if (weights := read_float_array(options, "idf_weights")).ndim != 1 or not weights.size:
            options.raise_invalid_value("idf_weights", "a number for each token")
        return np.concatenate([np.full(missing_count, weights.mean()), weights])
    for array in spec.assets.values():
        if isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind == "f":
            return array
    options.raise_error("the file contains no idf_weights")


def get_vocabulary(layer: Layer) -> Vocabulary:
    layer.ignore_keys(*_VOCABULARY_KEYS)
    return layer.get_cached("vocabulary", lambda: Vocabulary(layer, layer.spec))


@layer("StringLookup", "IntegerLookup")
def lookup(layer: Layer, x: Value) -> Value:
    vocabulary = get_vocabulary(layer)
    inverts = layer.flag("invert")
    is_text = vocabulary.is_text
    oov_token = vocabulary.oov_token
    if (x.dtype == "string") != (is_text and not inverts):
        layer.raise_error(f"expected {'integers' if x.dtype == 'string' else 'text'}, got {x.dtype}")
    if inverts:
        tokens = layer.get_cached(
            "tokens", lambda: np.array([*vocabulary.tokens, oov_token], object if is_text else int)
        )

        def look_up_tokens(ids: Array) -> Array:
            return tokens[np.where((ids >= 0) & (ids < len(tokens)), ids, -1).astype(np.int64)]

        return g.host_callback(look_up_tokens, [x], x.shape, "string" if is_text else "int64")

    def look_up_ids(x: Array) -> Array:
        return vocabulary.look_up_ids(pack_tokens(x) if is_text else pack_integers(x)).reshape(x.shape)

    mode = "count" if vocabulary.mode == "tf_idf" else vocabulary.mode
    ids = build_ids(look_up_ids, [x], x.shape)
    return vocabulary.apply_idf_weights(encode_ids(ids, mode, vocabulary.depth))
