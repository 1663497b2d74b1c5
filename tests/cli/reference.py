"""Keras's outputs for the digits example."""

import json
from pathlib import Path

import numpy as np
import pytest

KERAS_REFERENCE = json.loads(Path(__file__).with_name("digits_expected.json").read_text())


def approx_array(expected):
    return pytest.approx(np.array(expected), abs=1e-5)
