"""Keras 2's op layers for indexing, against the outputs that generators/raw_ops_model.py recorded."""

import json
from pathlib import Path

import numpy as np

from layerserve import Model
from layerserve.formats import read_inline_model

RECORDING = json.loads((Path(__file__).parents[2] / "fixtures" / "raw_ops_layers.json").read_text())


def test_predict_embedding_lookup_and_new_axis_matches_keras():
    model = Model(read_inline_model({"modelTopology": RECORDING["topology"]}), threads=1)
    for actual, expected in zip(model.predict(RECORDING["x"]), RECORDING["outputs"], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
