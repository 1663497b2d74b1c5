"""Early stopping, which ends a fit when a monitored metric no longer improves."""

import math
from collections.abc import Collection
from typing import Any

from layerserve.config_reader import ConfigReader
from layerserve.errors import InputError
from layerserve.objectives.objective import Objective
from layerserve.training.callbacks import Logs
from layerserve.utils.formatting import format_repr


class EarlyStopping:
    """The stopping rule of Keras's EarlyStopping callback.

    `config` is the patience, or a dict with the arguments of that callback. With mode "auto", the direction is
    that of the monitored metric of `objective`.
    """

    def __init__(self, config: Any, objective: Objective, has_validation: bool) -> None:
        reader = ConfigReader(
            config if isinstance(config, dict) else {"patience": config}, "early_stopping", InputError
        )
        self._monitor = reader.text("monitor", "val_loss" if has_validation else "loss")
        self._patience = reader.integer("patience", 0, low=0)
        self._start_from_epoch = reader.integer("start_from_epoch", 0, low=0)
        self._min_delta = abs(reader.number("min_delta", 0.0))
        self.restore_best_weights = reader.flag("restore_best_weights")
        mode = reader.choice("mode", ("auto", "min", "max"), "auto")
        if mode == "auto":
            metric_name = self._monitor.removeprefix("val_") if has_validation else self._monitor
            # The name of a metric, or of its output, can itself begin with "val_".
            is_maximized = not objective.maximized_metric_names.isdisjoint([metric_name, self._monitor])
        else:
            is_maximized = mode == "max"
        self._sign = -1.0 if is_maximized else 1.0  # multiplies each value, so that lower is always better
        self._baseline = self._sign * reader.number("baseline") if reader.has_value("baseline") else math.inf
        if unknown_keys := reader.get_unread_keys():
            reader.raise_unsupported(f"the setting {format_repr(unknown_keys[0])}")
        self._best_value = math.inf
        self._stalled_epoch_count = 0
        self.should_stop = False

    def check_monitor(self, metric_names: Collection[str]) -> None:
        """Raise InputError if the monitored metric is not in `metric_names`."""
        if self._monitor not in metric_names:
            raise InputError(
                f"early_stopping: expected monitor to be one of {list(metric_names)}, got {format_repr(self._monitor)}"
            )

    def record_epoch(self, epoch: int, logs: Logs) -> bool:
        """Update `should_stop` from the `logs` of `epoch`, and return whether it is the best epoch so far."""
        self.check_monitor(logs)
        if not isinstance(logs[self._monitor], float):
            raise InputError(f"early_stopping: expected {self._monitor} to be a scalar, got a list")
        if epoch < self._start_from_epoch:
            return False
        value = self._sign * logs[self._monitor]
        self._stalled_epoch_count += 1
        if value + self._min_delta < self._best_value:
            self._best_value = value
            if value + self._min_delta < self._baseline:
                self._stalled_epoch_count = 0
            return True
        self.should_stop = self._stalled_epoch_count >= self._patience and epoch > 0
        return False
