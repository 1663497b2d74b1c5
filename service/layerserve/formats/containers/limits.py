"""Limits on the sizes that model files declare. Each limit is checked before the memory is allocated."""

from dataclasses import dataclass

from layerserve.errors import LimitError


@dataclass(frozen=True)
class LoadLimits:
    # Applies to the decompressed files and, separately, to the decoded weights.
    max_bytes: int = 16 * 2**30
    max_json_bytes: int = 128 * 2**20
    max_json_depth: int = 100
    max_layers: int = 10_000
    # Counts files, archive members, HDF5 objects, manifest entries, saved layer calls and the graph nodes in use.
    max_entries: int = 100_000
    # Applies to the nodes that are searched, used or not, and, separately, to a graph with its calls expanded.
    max_graph_nodes: int = 1_000_000
    max_call_depth: int = 50


class LimitTracker:
    """Running totals for one model load. Each method raises LimitError when its total exceeds `limits`."""

    def __init__(self, limits: LoadLimits) -> None:
        self.limits = limits
        self.file_bytes = 0
        self.weight_bytes = 0
        self.bound_weight_bytes = 0
        self.layer_count = 0
        self.entry_count = 0
        self.graph_node_count = 0

    def add_file(self, name: str, size_bytes: int) -> None:
        self.file_bytes += size_bytes
        _check_limit(self.file_bytes, self.limits.max_bytes, f'bytes of files, including "{name}"')

    def add_weight(self, name: str, size_bytes: int) -> None:
        self.weight_bytes += size_bytes
        _check_limit(self.weight_bytes, self.limits.max_bytes, f'bytes of weights, including "{name}"')

    def add_bound_weight(self, name: str, size_bytes: int) -> None:
        """Count one use of a stored array. Many nodes of a graph can refer to one, and each may need a copy."""
        self.bound_weight_bytes += size_bytes
        _check_limit(self.bound_weight_bytes, self.limits.max_bytes, f'bytes of weights, including "{name}"')

    def add_layer(self) -> None:
        self.layer_count += 1
        _check_limit(self.layer_count, self.limits.max_layers, "layers")

    def add_entries(self, count: int) -> None:
        self.entry_count += count
        _check_limit(self.entry_count, self.limits.max_entries, "files and stored objects")

    def add_graph_nodes(self, count: int) -> None:
        self.graph_node_count += count
        _check_limit(self.graph_node_count, self.limits.max_graph_nodes, "graph nodes")


def _check_limit(total: int, limit: int, unit: str) -> None:
    if total > limit:
        raise LimitError(f"the model is too large: it has at least {total:,} {unit}, and the limit is {limit:,}")
