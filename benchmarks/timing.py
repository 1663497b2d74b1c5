"""Timers, and the loop that alternates between contenders."""

import statistics
import time
from collections.abc import Callable, Mapping

MIN_SAMPLE_SECONDS = 50e-6  # faster calls are timed in groups, so that the clock's overhead is negligible


def time_call(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the mean duration of `call_count` consecutive calls, in seconds."""
    call_indices = range(call_count)
    start = time.perf_counter()
    for _ in call_indices:
        function()
    return (time.perf_counter() - start) / call_count


def measure_median_seconds(function: Callable[[], object], sample_count: int) -> float:
    """Return the median duration of `sample_count` calls, after one warm-up call."""
    function()
    return statistics.median(time_call(function) for _ in range(sample_count))


def sample_durations(function: Callable[[], object], total_seconds: float) -> list[float]:
    """Call `function` for `total_seconds` after one warm-up call, and return samples of its duration in seconds.

    If the warm-up call takes more than twice `total_seconds`, it is the only sample.
    """
    warmup_seconds = time_call(function)
    if warmup_seconds > 2 * total_seconds:
        return [warmup_seconds]
    calls_per_sample = max(1, int(MIN_SAMPLE_SECONDS / warmup_seconds))
    deadline = time.perf_counter() + total_seconds
    samples: list[float] = []
    while not samples or time.perf_counter() < deadline:
        samples.append(time_call(function, calls_per_sample))
    return samples


def alternate_turns(
    turn_functions: Mapping[str, Callable[[], float]], turn_count: int, pause_seconds: float = 0
) -> dict[str, list[float]]:
    """Call each function `turn_count` times in round-robin order, and return the measurements by name.

    A period of noise on the machine then affects all contenders equally. Each turn begins after `pause_seconds`.
    """
    measurements: dict[str, list[float]] = {name: [] for name in turn_functions}
    for _ in range(turn_count):
        for name, run_turn in turn_functions.items():
            time.sleep(pause_seconds)
            measurements[name].append(run_turn())
    return measurements
