import numpy as np

from layerserve import graph as g
from tests.kernels.harness import GraphCase


def test_partitioned_executable_alternating_stages_match_reference():
    case = GraphCase()
    words = case.add_input(np.array([["a", "bbb"], ["cc", ""]], object))
    large_integers = case.add_input(np.array([[2**40, 1], [3, -(2**50)]]))
    lengths = g.host_callback(np.vectorize(len), [g.flip(words, 1)], words.shape, "int64")
    scores = g.reduce_sum(g.gather(case.create_weight(4, 5), lengths), 1)
    labels = g.gather(np.array(list("vwxyz"), object), g.argmax(scores))
    flags = case.add_input(np.array([[True, False], [False, True]]))
    case.check_outputs(
        labels, large_integers + lengths, g.cast(large_integers, "float32") * 2.0, flags & (scores[:, :2] > 0), scores
    )
