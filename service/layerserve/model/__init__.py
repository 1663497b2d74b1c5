"""The Python interface: load, summarize, predict, evaluate, fit, edit and save a model."""

from layerserve.model.model import Model, load

__all__ = ["Model", "load"]
