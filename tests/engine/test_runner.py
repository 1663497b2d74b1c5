from concurrent.futures import ThreadPoolExecutor

import numpy as np

from layerserve.engine import Engine
from tests.engine.models import create_builder


def test_runner_concurrent_threads_get_correct_outputs():
    builder = create_builder("image")
    x = builder.generate_input(40)
    runner = Engine(2).create_runner(builder)
    (expected,) = runner.run([x])

    def is_output_correct(call_index):
        rows = slice(call_index % 30, call_index % 30 + 1 + call_index % 7)
        return np.array_equal(runner.run([x[rows]])[0], expected[rows])

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(is_output_correct, range(600)))
