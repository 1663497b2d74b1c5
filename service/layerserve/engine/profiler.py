"""Timing of a plan's steps, and the processor's peak rate to compare them with."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from layerserve.engine.plan import EncodedStep
from layerserve.kernels.peak import MULTIPLY_ADDS_PER_ITERATION, get_multiply_add_loop

_PEAK_ITERATION_COUNT = 200_000
_PEAK_SAMPLE_COUNT = 15
_MIN_PROFILE_RUNS = 3
_MIN_PROFILE_SECONDS = 0.3


@dataclass(frozen=True)
class StepProfile:
    layer_name: str
    kernel_name: str
    seconds: float
    multiply_adds: int  # of the direct algorithm, so a Winograd step's fraction of the peak can exceed 1

    def compute_peak_fraction(self, thread_count: int = 1) -> float:
        """Return the step's multiply-add rate as a fraction of the peak rate of `thread_count` cores."""
        return self.multiply_adds / self.seconds / (measure_peak_rate() * thread_count) if self.seconds else 0.0


@cache
def measure_peak_rate() -> float:
    """Return the multiply-adds per second of one core, in a loop that does not access memory."""
    run_multiply_adds = get_multiply_add_loop()
    durations = []
    for _ in range(_PEAK_SAMPLE_COUNT):
        start_time = time.perf_counter()
        run_multiply_adds(_PEAK_ITERATION_COUNT)
        durations.append(time.perf_counter() - start_time)
    return _PEAK_ITERATION_COUNT * MULTIPLY_ADDS_PER_ITERATION / min(durations)


def time_steps(steps: Sequence[EncodedStep], run_step: Callable[[int], object]) -> list[StepProfile]:
    """Return the median time of `run_step(index)` for each step.

    The steps run in plan order, so each one starts with the cache contents that it has in a real run.
    """
    durations_by_run: list[list[float]] = []
    deadline = time.perf_counter() + _MIN_PROFILE_SECONDS
    while len(durations_by_run) < _MIN_PROFILE_RUNS or time.perf_counter() < deadline:
        durations = []
        for index in range(len(steps)):
            start_time = time.perf_counter()
            run_step(index)
            durations.append(time.perf_counter() - start_time)
        durations_by_run.append(durations)
    medians = map(statistics.median, zip(*durations_by_run, strict=True))
    return [
        StepProfile(step.layer_name, step.kernel.name, seconds, step.multiply_adds)
        for step, seconds in zip(steps, medians, strict=True)
    ]
