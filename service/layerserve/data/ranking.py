"""Ranks the classes of a model's outputs by score, for `top_k` and for the v2 classification extension."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from layerserve.data.json_codec import serialize_json
from layerserve.errors import InputError, LimitError
from layerserve.spec import Array
from layerserve.utils.working_memory import require_working_bytes

_ENTRY_BYTES = 600  # a dict, its values, and their text
MAX_TOP_K_ENTRIES = 1_000_000  # per batch: each entry is several Python objects
NO_CLASS_INDEX = -1  # for a score of NaN

# "classes" is one score per class. The others are one number per row: the probability or the logit of the second of
# two classes, or a value that is not a score, such as a regression result or a class id.
ScoreType: TypeAlias = Literal["classes", "probability", "logit", "value"]
TopKRows: TypeAlias = list[list[dict[str, Any]]]
Output: TypeAlias = Array | TopKRows


class Ranking(NamedTuple):
    indices: Array  # [rows, min(k, classes)], by descending score
    scores: Array
    labels: Sequence[str] | None  # by class index


@dataclass(frozen=True)
class ClassRanker:
    """Selects each row's top `k` classes. `labels` apply to the outputs that have that many classes."""

    k: int
    labels: Sequence[str] | None
    output_names: Sequence[str]
    score_types: Sequence[ScoreType]

    def rank_outputs(self, outputs: Sequence[Array]) -> list[Output]:
        """Replace each output that holds float scores with its top classes. If there is none, rank every output."""
        has_scores = [
            score_type == "probability" or (score_type != "value" and output.ndim == 2 and output.dtype.kind == "f")
            for output, score_type in zip(outputs, self.score_types, strict=True)
        ]
        return [
            _build_entries(self._rank_output(index, output)) if has_scores[index] or not any(has_scores) else output
            for index, output in enumerate(outputs)
        ]

    def classify_rows(self, output: Array) -> Array:
        """Return the top classes of the only output, with its rows flattened, as `score:index[:label]`."""
        rows = output.reshape(len(output), math.prod(output.shape[1:])) if output.ndim else output.reshape(1, 1)
        indices, scores, labels = self._rank_output(0, rows)
        score_format = ".6f" if scores.dtype.kind == "f" else "d"
        texts = [
            f"{score:{score_format}}:{index}" + (f":{labels[index]}" if labels and index != NO_CLASS_INDEX else "")
            for score, index in zip(scores.ravel().tolist(), indices.ravel().tolist(), strict=True)
        ]
        return np.array(texts, object).reshape(indices.shape)

    def _rank_output(self, output_index: int, output: Array) -> Ranking:
        score_type = self.score_types[output_index]
        error_prefix = f'top k of output "{self.output_names[output_index]}": expected'
        if self.k < 1:
            raise InputError(f"{error_prefix} k to be at least 1, got {self.k}")
        if score_type == "value":
            raise InputError(
                f"{error_prefix} class scores, a probability or a logit, got one value per row that is none of these, "
                "such as a regression result or a class id; request the output itself"
            )
        if score_type != "classes":
            sort_keys, output = _expand_single_score(output.reshape(-1, 1), is_logit=score_type == "logit")
        elif output.ndim == 2 and output.dtype.kind in "biuf":
            sort_keys = -output if output.dtype.kind == "f" else -output.astype(np.int64)
        else:
            raise InputError(f"{error_prefix} scores of shape [batch, classes], got an output of {list(output.shape)}")
        row_count, class_count = output.shape
        if (entry_count := row_count * min(self.k, class_count)) > MAX_TOP_K_ENTRIES:
            raise LimitError(
                f"top k result of {entry_count:,} entries exceeds the limit of {MAX_TOP_K_ENTRIES:,} per batch; "
                "reduce k or the row count"
            )
        require_working_bytes(_ENTRY_BYTES * entry_count + 8 * output.size, "the top k result")  # and the sort order
        has_nan = np.isnan(sort_keys).any()
        if self.k == 1 and output.size and not has_nan:
            indices = sort_keys.argmin(axis=1, keepdims=True)
        else:
            indices = np.argsort(sort_keys, axis=1, kind="stable")[:, : self.k]  # ties keep their order; NaN is last
        scores = output[np.arange(row_count)[:, None], indices]
        if has_nan:
            indices = np.where(np.isnan(scores), NO_CLASS_INDEX, indices)
        return Ranking(indices, scores, self.labels if self.labels and len(self.labels) == class_count else None)


def _expand_single_score(column: Array, *, is_logit: bool) -> tuple[Array, Array]:
    """Return the ascending sort keys and the probabilities of two classes, from the score of the second class."""
    if is_logit:
        # The logits are the keys, because the probabilities of a logit near 0 both round to 0.5.
        sort_keys = np.concatenate([column, -column], axis=1)
        with np.errstate(over="ignore"):
            return sort_keys, (1 / (1 + np.exp(sort_keys.astype(np.float64)))).astype(column.dtype)
    column = column.clip(0, 1)  # as Keras's crossentropy does with an output that has no activation
    probabilities = np.concatenate([1 - column, column], axis=1)
    return -probabilities, probabilities


def _build_entries(ranking: Ranking) -> TopKRows:
    """Return the index, label and score of each ranked class. A score of NaN has None as its index and label."""
    indices, scores, labels = ranking

    def build_entry(index: int, score: float) -> dict[str, Any]:
        if index == NO_CLASS_INDEX:
            return {"index": None, "label": None, "score": score} if labels else {"index": None, "score": score}
        return {"index": index, "label": labels[index], "score": score} if labels else {"index": index, "score": score}

    # Converting through the shortest text keeps a float32 of 0.9 from being written as 0.8999999761581421.
    values = json.loads(serialize_json(scores))
    return [list(map(build_entry, *row)) for row in zip(indices.tolist(), values, strict=True)]
