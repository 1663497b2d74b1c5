"""The passes that a graph goes through before the engine plans it."""

from layerserve.graph.passes.crop_propagation import propagate_crops
from layerserve.graph.passes.decomposition import decompose_ops
from layerserve.graph.passes.embedding_folding import fold_embeddings
from layerserve.graph.passes.fusion import fuse_ops
from layerserve.graph.passes.id_narrowing import narrow_ids
from layerserve.graph.passes.one_hot_folding import fold_one_hot
from layerserve.graph.value import Graph


def optimize_graph(graph: Graph) -> Graph:
    """Return an equivalent graph that runs faster, and has only ops for which the engine has emitters."""
    return decompose_ops(propagate_crops(fold_one_hot(fold_embeddings(fuse_ops(narrow_ids(graph))))))
