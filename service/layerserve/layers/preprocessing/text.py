"""The TextVectorization layer. As in TensorFlow, case, punctuation and whitespace are those of ASCII."""

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.preprocessing.byte_strings import Tokenizer
from layerserve.layers.preprocessing.encoding import build_ids, count_ids
from layerserve.layers.preprocessing.lookups import get_vocabulary
from layerserve.layers.registry import layer
from layerserve.spec import Array

STANDARDIZATIONS = ("lower_and_strip_punctuation", "lower", "strip_punctuation")
SPLITS = ("whitespace", "character")
MAX_NGRAM_WIDTH = 32


def _read_builtin_name(layer: Layer, key: str, choices: tuple[str, ...]) -> str:
    """Return the name of the function in `key`, or "" if it is null. A missing key selects `choices[0]`."""
    name = layer.get(key, "" if key in layer.config else choices[0])
    if name not in ("", *choices):
        layer.raise_unsupported(f"a custom {key} function (the file contains only its name, not its code)")
    return str(name)


def _read_ngram_widths(layer: Layer) -> tuple[int, ...]:
    """Return the n-gram widths. A scalar n means every width from 1 to n."""
    widths = layer.integers("ngrams", 1, high=MAX_NGRAM_WIDTH)
    if not 0 < len(widths) <= MAX_NGRAM_WIDTH:
        layer.raise_invalid_value("ngrams", f"1 to {MAX_NGRAM_WIDTH} widths")
    return widths if isinstance(layer.get("ngrams"), list | tuple) else tuple(range(1, widths[0] + 1))


def _build_tokenizer(layer: Layer) -> Tokenizer:
    standardization = _read_builtin_name(layer, "standardize", STANDARDIZATIONS)
    split = _read_builtin_name(layer, "split", SPLITS)
    return Tokenizer("lower" in standardization, "strip" in standardization, split, _read_ngram_widths(layer))


@layer("TextVectorization")
def text_vectorization(layer: Layer, x: Value) -> Value:
    if x.dtype != "string":
        layer.raise_error(f"expected text, got {x.dtype}")
    if layer.flag("ragged"):
        layer.raise_unsupported("ragged output")
    splits_text = bool(_read_builtin_name(layer, "split", SPLITS))
    if splits_text and x.rank > 1 and x.shape[-1] != 1:
        layer.raise_error(f"expected one text per row to split, got shape {list(x.shape)}")
    texts = x[..., None] if x.rank == 1 else x
    tokenize_rows = _build_tokenizer(layer).tokenize_rows
    vocabulary = get_vocabulary(layer)

    def count_tokens(texts: Array) -> Array:
        lengths, tokens = tokenize_rows(texts)
        ids = vocabulary.look_up_ids(tokens)
        row_indices = np.repeat(np.arange(len(lengths)), lengths)
        return count_ids(row_indices, ids, (*texts.shape[:-1], vocabulary.depth), binary=vocabulary.mode == "multi_hot")

    if vocabulary.mode != "int":
        if texts.rank > 2 or vocabulary.mode == "one_hot":
            layer.raise_unsupported(f"output_mode {vocabulary.mode} on an input of shape {list(x.shape)}")
        return vocabulary.apply_idf_weights(
            g.host_callback(count_tokens, [texts], (*texts.shape[:-1], vocabulary.depth), "float32")
        )

    if layer.has_value("output_sequence_length"):
        length = layer.integer("output_sequence_length")
    elif splits_text:
        length = layer.add_dynamic_dimension(lambda texts: int(tokenize_rows(texts)[0].max(initial=0)), texts)
    else:
        length = sum(max(texts.shape[-1] - width + 1, 0) for width in _read_ngram_widths(layer))

    def build_sequences(texts: Array) -> Array:
        lengths, tokens = tokenize_rows(texts, length)
        padded = np.zeros((len(lengths), length), np.int32)
        padded[np.arange(length) < lengths[:, None]] = vocabulary.look_up_ids(tokens)
        return padded.reshape(*texts.shape[:-1], length)

    y = build_ids(build_sequences, [texts], (*texts.shape[:-1], length))
    return y[:, 0] if x.rank == 1 and not splits_text and length == 1 else y
