"""Op categories that the passes, the engine and training share."""

from layerserve.graph.value import Value

VIEW_OPS = frozenset(("reshape", "transpose", "slice", "broadcast"))
ELEMENTWISE_OPS = frozenset(("map", "clip"))
GEMM_OPS = frozenset(("matmul", "conv", "conv_transpose"))


def is_view(x: Value) -> bool:
    """Return whether the engine can read `x` from the memory of its input, without running a kernel.

    Kernels store booleans as the floats 0 and 1, so the cast from bool to float32 is a view too.
    """
    if x.op == "map":
        return x.attrs["function"] == "cast" and x.inputs[0].dtype == "bool" and x.dtype == "float32"
    return x.op in VIEW_OPS


def is_elementwise(x: Value) -> bool:
    """Return whether a kernel computes each element of `x` from the corresponding elements of its inputs."""
    return x.op in ELEMENTWISE_OPS and not is_view(x)


def is_compute_heavy(x: Value) -> bool:
    """Return whether `x` is a matrix multiplication, a convolution or a scan: the ops that dominate run time."""
    return x.op in GEMM_OPS or x.op == "scan"
