"""The compiled loop of image resizing. The kernel cache hashes this directory, so it calls nothing outside it."""

import numpy as np

from layerserve.jit.compiler import jit_dispatcher
from layerserve.spec import Array


@jit_dispatcher
def interpolate_rows(
    source: Array, row_indices: Array, row_weights: Array, value_indices: Array, value_weights: Array, output: Array
) -> None:
    """Resample `source` [rows, values] horizontally and then vertically, into the float32 `output`.

    The row tables have shape [output rows, taps], and the value tables [taps, output values]. Each sum is over
    differences from the first tap, as in TensorFlow's bilinear filter, so a flat region stays exact.
    """
    tap_count, value_count = value_indices.shape
    lines = np.empty((tap_count, value_count), np.float32)
    first_values = np.empty(value_count, np.float32)
    for y in range(len(output)):
        for row_tap in range(tap_count):
            row = source[row_indices[y, row_tap]]
            line = lines[row_tap]
            for x in range(value_count):
                first_values[x] = line[x] = row[value_indices[0, x]]
            for tap in range(1, tap_count):
                for x in range(value_count):
                    line[x] += (np.float32(row[value_indices[tap, x]]) - first_values[x]) * value_weights[tap, x]
        for x in range(value_count):
            output[y, x] = lines[0, x]
        for tap in range(1, tap_count):
            weight = row_weights[y, tap]
            for x in range(value_count):
                output[y, x] += (lines[tap, x] - lines[0, x]) * weight
