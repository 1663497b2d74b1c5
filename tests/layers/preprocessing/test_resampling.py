"""Resampling tables of the image layers."""

import numpy as np

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.layers.preprocessing.resampling import resize


def test_resize_area_nan_reaches_only_the_pixels_of_tensorflow():
    x = g.placeholder((1, 12, 12, 1), "float32")
    image = np.ones(x.shape, np.float32)
    image[0, 5, 6] = np.nan
    (actual,) = Engine(1).compile_graph(g.Graph([x], [resize(x, (36, 36), "area")])).run([image])
    expected = np.zeros((36, 36), bool)
    expected[15:18, 18:21] = True  # from tf.image.resize(image, (36, 36), "area") in TensorFlow 2.22
    np.testing.assert_array_equal(np.isnan(actual[0, :, :, 0]), expected)
