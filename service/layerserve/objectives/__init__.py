"""Losses and metrics, written in graph ops so that `evaluate` and `fit` share them.

Each loss or metric is a factory that reads its options and returns a function of `LossInputs`. The options are
therefore validated once, at compile time.
"""

# Importing these modules registers their losses and metrics.
from layerserve.objectives import class_metrics, distance_losses, mean_metrics, probabilistic_losses, threshold_metrics

__all__ = ["class_metrics", "distance_losses", "mean_metrics", "probabilistic_losses", "threshold_metrics"]
