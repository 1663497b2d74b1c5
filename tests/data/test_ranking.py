"""ClassRanker."""

import numpy as np
import pytest

from layerserve.data.ranking import ClassRanker
from layerserve.errors import InputError


def rank_indices(scores, score_type, k=1):
    [rows] = ClassRanker(k, None, ["y"], [score_type]).rank_outputs([scores])
    return [[entry["index"] for entry in row] for row in rows]


def test_rank_outputs_applies_only_labels_of_matching_length():
    scores = np.float32([[0.1, 0.9, 0], [0.4, 0.2, 0.4]])
    assert ClassRanker(1, ["a", "b", "c"], ["y"], ["classes"]).rank_outputs([scores]) == [
        [[{"index": 1, "label": "b", "score": 0.9}], [{"index": 0, "label": "a", "score": 0.4}]]
    ]
    assert ClassRanker(1, ["a"], ["y"], ["classes"]).rank_outputs([scores[1:]]) == [[[{"index": 0, "score": 0.4}]]]


@pytest.mark.parametrize("k", [1, 3, 9])
def test_rank_outputs_random_scores_with_nan_ranks_only_numbers(k):
    scores = np.random.default_rng(k).choice(np.float32([np.nan, np.nan, -np.inf, -1, 0, 2, np.inf]), (300, 4))
    for row, indices in zip(scores, rank_indices(scores, "classes", k), strict=True):
        expected = sorted(np.flatnonzero(~np.isnan(row)).tolist(), key=lambda index: -row[index])
        assert indices == (expected + [None] * (4 - len(expected)))[:k]


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 1, 1)])
def test_rank_outputs_logit_of_any_magnitude_ranks_by_sign(shape):
    rng = np.random.default_rng(0)
    logits = np.float32([0, np.inf, -np.inf, *rng.choice([-1, 1], 200) * 10 ** rng.uniform(-30, 30, 200)])
    assert rank_indices(logits.reshape(shape), "logit", 2) == [[1, 0] if logit > 0 else [0, 1] for logit in logits]


def test_rank_outputs_regression_output_is_unchanged_beside_scores_and_rejected_alone():
    values = np.float32([[250]])
    ranked, unranked = ClassRanker(1, None, ["a", "b"], ["probability", "value"]).rank_outputs([values / 1000, values])
    assert ranked == [[{"index": 0, "score": 0.75}]]
    assert unranked is values
    with pytest.raises(InputError, match='output "y": expected class scores'):
        rank_indices(values, "value")
