"""The results of evaluate and fit."""

from typing import Any


class Evaluation(dict[str, Any]):
    """The loss and the metrics by name. The value of a metric with several thresholds or classes is a list."""

    samples: int = 0
    # With `confusion_matrix=True`, by output name: {"labels", "matrix", "classes"}. The matrix has a row for each true
    # class and a column for each predicted class.
    confusion: dict[str, dict[str, Any]] | None = None

    def build_report(self) -> dict[str, Any]:
        """Return the JSON object that the HTTP API and the command line report."""
        document: dict[str, Any] = {"results": dict(self), "samples": self.samples}
        if self.confusion:
            document["confusion"] = self.confusion
        return document


class History(dict[str, list[Any]]):
    """The values of the loss and of each metric, one per epoch."""

    stopped = False  # by a callback
    stopped_early = False  # by early stopping

    @property
    def history(self) -> "History":
        """This object, for compatibility with Keras's `History.history`."""
        return self
