"""Reverse-mode differentiation as a graph transform. Gradients are ordinary ops, so training uses the same engine."""

from layerserve.graph.autodiff.backward import compute_gradients

__all__ = ["compute_gradients"]
