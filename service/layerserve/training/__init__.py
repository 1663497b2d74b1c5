"""The evaluate and fit loops, their options and their callbacks.

The command line imports `options` to build its flags, so the modules imported here must not import NumPy.
"""

from layerserve.training.callbacks import Callback, Progress, ProgressBar
from layerserve.training.results import Evaluation, History

__all__ = ["Callback", "Evaluation", "History", "Progress", "ProgressBar"]
