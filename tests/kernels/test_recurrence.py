"""The scan op."""

import pytest

from layerserve import graph as g
from tests.kernels.harness import GraphCase


def build_lstm(case, x, units, create_weight, reverse=False):
    recurrent_kernel = create_weight(units, 4 * units) * 0.3

    def compute_step(states, items):
        i, f, c, o = g.split(items[0] + states[0] @ recurrent_kernel, 4)
        cell = g.sigmoid(f) * states[1] + g.sigmoid(i) * g.tanh(c)
        hidden = g.where(items[1], g.sigmoid(o) * g.tanh(cell), states[0])
        return [hidden, cell], [hidden, cell * 2.0]

    states = [g.full((x.shape[0], units)), case.add_random_input(x.shape[0], units)]
    return g.scan(compute_step, states, [x @ create_weight(x.shape[-1], 4 * units), x[..., :1] > -1], reverse)


@pytest.mark.parametrize(("row_count", "length", "units"), [(1, 1, 3), (1, 8, 32), (5, 7, 17)])
@pytest.mark.parametrize("has_constant_weights", [True, False])
def test_scan_bidirectional_lstm_matches_reference(row_count, length, units, has_constant_weights):
    case = GraphCase()
    create_weight = case.create_weight if has_constant_weights else case.add_random_input
    x = case.add_random_input(row_count, length, 6)
    (_, cell), (forward, _) = build_lstm(case, x, units, create_weight)
    (hidden, _), (backward, doubled) = build_lstm(case, x, units, create_weight, reverse=True)
    merged = g.concatenate([forward, backward])
    (final_hidden, _), _ = build_lstm(case, merged, units, create_weight)
    case.check_outputs(merged, cell, hidden, doubled, final_hidden)


def test_scan_swapped_or_unchanged_states_match_reference():
    case = GraphCase()
    outer = case.add_random_input(2, 3)

    def compute_step(states, items):
        return [states[1], states[0] + items[0], states[2], outer], [states[0], items[0], outer]

    initial_states = [case.add_random_input(2, 3) for _ in range(4)]
    final_states, sequences = g.scan(compute_step, initial_states, [g.flip(case.add_random_input(2, 5, 3), 1)])
    case.check_outputs(*final_states, *sequences)


def test_scan_different_weights_or_constants_do_not_share_cached_body():
    case = GraphCase()
    x = case.add_random_input(2, 5, 8)

    def build_scan(weights, factor):
        return g.scan(lambda h, items: ([g.tanh(items[0] + h[0] @ weights) * factor], []), [g.full((2, 8))], [x])[0][0]

    shared_weights = case.create_weight(8, 8)
    case.check_outputs(
        build_scan(shared_weights, 1.5),
        build_scan(shared_weights, 1.5),
        build_scan(shared_weights, 2.5),
        build_scan(case.create_weight(8, 8), 1.5),
    )
