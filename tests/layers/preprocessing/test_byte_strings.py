import gc
import json
import pickle
import random

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import InputError, LimitError, ModelError
from layerserve.jit.compiler import CompiledFunction
from layerserve.layers import lower_model
from layerserve.layers.preprocessing.byte_strings import KeyIndex, Tokenizer, pack_integers, pack_texts
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.working_memory import WorkingMemoryScope
from tests.fixtures.string_cases import OUTPUTS_PATH, build_cases
from tests.topologies import build_initialized_spec, build_layer_entry, build_single_call_topology

CASES = build_cases()


def run_layer(class_name, config, x):
    entry = build_layer_entry(class_name, **json.loads(json.dumps(config)))
    topology = build_single_call_topology(entry, [x.shape[1:]], "2.15.0", g.infer_dtype(x))
    lowered = lower_model(build_initialized_spec(topology).network, [x.shape])
    return Engine(1).compile_graph(g.Graph(lowered.inputs, lowered.outputs)).run([x])[0]


@pytest.mark.parametrize("index", range(len(CASES)))
def test_string_layers_seeded_case_matches_keras(index):
    with np.load(OUTPUTS_PATH) as outputs:
        np.testing.assert_array_equal(run_layer(*CASES[index]), outputs[f"arr_{index}"])


@pytest.mark.parametrize(
    ("class_name", "x", "token"),
    [
        ("StringLookup", np.array([["a"], ["né"]], object), "'né'"),
        ("IntegerLookup", np.array([[5], [2**53 + 1]]), "9007199254740993"),
    ],
)
def test_lookup_unknown_token_without_oov_bucket_is_named(class_name, x, token):
    with pytest.raises(InputError, match=f"expected a token of the vocabulary, got {token}"):
        run_layer(class_name, {"vocabulary": x[0].tolist(), "num_oov_indices": 0}, x)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"vocabulary": [3, 4, 3]}, "duplicate token"),
        ({"vocabulary": [3, 4, 3], "mask_token": 0}, "duplicate token"),
        ({"vocabulary": [3, 2**63]}, "does not fit int64"),
    ],
)
def test_lookup_invalid_vocabulary_is_rejected(config, message):
    with pytest.raises(ModelError, match=message):
        run_layer("IntegerLookup", config, np.array([[3]]))


@pytest.mark.parametrize("key_count", [0, 1, 2, 5, 3000])
def test_key_index_random_texts_match_dict(key_count):
    rng = random.Random(key_count)
    texts = ["".join(rng.choices("ab\0é", [20, 1, 1, 1], k=rng.randrange(26))) for _ in range(key_count + 500)]
    expected = {key: index for index, key in enumerate(texts[:key_count])}
    index = pickle.loads(pickle.dumps(KeyIndex(pack_texts(texts[:key_count]))))
    assert index.key_count == len(expected)
    assert index.find_indices(pack_texts(texts)).tolist() == [expected.get(text, -1) for text in texts]


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_precompile_string_kernels_only_for_callbacks_on_text_or_int64(monkeypatch, dtype):
    names = set()
    monkeypatch.setattr(CompiledFunction, "precompile", lambda function: names.add(function.name))
    x = g.placeholder((1,), dtype)
    engine = Engine(1)
    engine.compile_graph(g.Graph([x], [g.host_callback(np.sign, [x], x.shape, "int32")]))
    engine.precompile_batch_kernels()
    assert ({"_hash_strings", "_find_keys", "_split_tokens", "_list_ngrams"} <= names) == (dtype == "int64")


def test_key_index_keys_with_equal_low_bits_get_scattered_secret_slots():
    keys = pack_integers(np.arange(20_000) << 40)
    first_slots, second_slots = (KeyIndex(keys)._arrays[0] for _ in range(2))
    assert (first_slots != second_slots).any()
    assert np.diff(np.flatnonzero(first_slots == 0)).max() < 200  # the longest probe sequence


def test_key_index_memory_is_counted_until_freed():
    keys = pack_integers(np.arange(100_000))
    index = KeyIndex(keys)
    gc.collect()
    used_bytes = memory_budget.used_bytes
    del index
    assert used_bytes - memory_budget.used_bytes > 2 * keys.data.nbytes


@pytest.mark.parametrize("text", ["", "a b", "é\udcff", "\0"])
def test_tokenizer_any_split_stays_within_its_buffers(text):
    texts = np.array([[text * 50]] * 3, object)
    for split in ("", "whitespace", "character"):
        counts, ngrams = Tokenizer(True, True, split, (1, 2)).tokenize_rows(texts)
        assert counts.sum() == len(ngrams.ends)
        assert ngrams.ends.max(initial=0) + 8 <= len(ngrams.data)


def test_tokenizer_ngrams_above_memory_budget_are_rejected(monkeypatch):
    monkeypatch.setattr(memory_budget, "limit_bytes", memory_budget.used_bytes + (64 << 20))
    monkeypatch.setattr(memory_budget, "is_enforced", True)
    tokenizer = Tokenizer(False, False, "whitespace", range(1, 33))
    with WorkingMemoryScope(0.1), pytest.raises(LimitError, match="the n-grams of the texts"):
        tokenizer.tokenize_rows(np.array([["a " * 10**6]], object))


def test_pack_texts_unpaired_surrogate_leaves_other_texts_unchanged():
    strings = pack_texts(["\udcff", "\ud800", "é"])
    assert list(map(strings.get_bytes, range(3))) == [b"\xff", b"\xed\xa0\x80", "é".encode()]
