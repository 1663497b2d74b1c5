"""The inputs that a TensorFlow graph can have and a Keras model cannot: those without a batch axis or a rank.

Like any input of a graph, they take any bytes if their dtype is string.
"""

from layerserve.spec import BinaryInputSpec


class UnbatchedInputSpec(BinaryInputSpec):
    """An input whose axis 0 is not a batch axis, so its size need not match that of the other inputs."""


class ScalarInputSpec(UnbatchedInputSpec):
    """A scalar input. It has the shape (1,), and also accepts a value without axes."""


class AnyRankInputSpec(BinaryInputSpec):
    """An input that declares no rank. `shape` has one rank that the graph accepts, which files are read in."""
