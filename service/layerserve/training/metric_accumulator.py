"""Accumulation of losses and metrics over batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from layerserve.errors import InputError
from layerserve.objectives.metric import divide_no_nan
from layerserve.objectives.objective import PackedMetrics
from layerserve.spec import Array, Config


class MetricAccumulator(Mapping[str, Any]):
    """Accumulates metric sums over batches, in float64. As a mapping, it computes each metric's current value."""

    def __init__(self) -> None:
        self._packed_metrics: PackedMetrics | None = None
        self._sums: Array = np.zeros(0)

    def add_sums(self, packed_metrics: PackedMetrics, sums: Array) -> None:
        """Add `sums`, the value of `packed_metrics.vector` for one or more batches."""
        if self._packed_metrics is None:
            self._packed_metrics = packed_metrics
            self._sums = np.zeros(len(sums))
        if len(sums) != len(self._sums):
            raise InputError("cannot accumulate the metrics: the number of classes differs between batches")
        self._sums += sums

    def __getitem__(self, name: str) -> Any:
        if self._packed_metrics is None:
            raise KeyError(name)
        return self._packed_metrics.compute_metric(name, self._sums)

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed_metrics.names if self._packed_metrics else ())

    def __len__(self) -> int:
        return len(self._packed_metrics.names) if self._packed_metrics else 0

    def build_confusion_reports(self, labels: Sequence[str] | None) -> dict[str, Config]:
        """Return the confusion matrix and the per-class metrics of each classification output, by output name."""
        matrices = self._packed_metrics.compute_confusion_matrices(self._sums) if self._packed_metrics else {}
        return {output_name: _build_confusion_report(matrix, labels) for output_name, matrix in matrices.items()}


def _build_confusion_report(matrix: list[list[int]], labels: Sequence[str] | None) -> Config:
    """The last column of `matrix` counts the scores of NaN, which predict no class but count toward the support."""
    if labels and len(labels) == len(matrix):
        class_names = list(labels)
    else:
        class_names = [str(class_id) for class_id in range(len(matrix))]
    counts = np.array(matrix)
    true_positives = counts.diagonal()
    support = counts.sum(axis=1)
    predicted_counts = counts[:, :-1].sum(axis=0)
    columns = {
        "label": class_names,
        "precision": divide_no_nan(true_positives, predicted_counts).tolist(),
        "recall": divide_no_nan(true_positives, support).tolist(),
        "f1": divide_no_nan(2 * true_positives, predicted_counts + support).tolist(),
        "support": support.tolist(),
    }
    classes = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    report: Config = {"labels": class_names, "matrix": counts[:, :-1].tolist(), "classes": classes}
    if nan_count := int(counts[:, -1].sum()):
        report["nan_count"] = nan_count
    return report
