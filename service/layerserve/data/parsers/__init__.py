"""Compiled parsers for numbers in JSON and CSV text."""

import layerserve.jit  # noqa: F401 - selects the target processor before numba is imported
