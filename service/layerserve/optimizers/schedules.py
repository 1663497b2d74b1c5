"""Learning rate schedules: functions of the completed step count. They run on the host, since a step needs a scalar."""

import bisect
import math
from collections.abc import Callable
from typing import TypeAlias

from layerserve.config_reader import ConfigReader
from layerserve.objectives.settings import read_numbers

Schedule: TypeAlias = Callable[[int], float]


def _read_initial_rate(options: ConfigReader) -> float:
    return options.number("initial_learning_rate", low=0)


def _create_period_counter(options: ConfigReader) -> Callable[[int], float]:
    """Return a function that computes `step / decay_steps`, rounded down if `staircase` is set."""
    decay_steps = options.number("decay_steps", low=1e-9)
    is_staircase = options.flag("staircase")
    return lambda step: step // decay_steps if is_staircase else step / decay_steps


def _create_exponential_decay(options: ConfigReader) -> Schedule:
    initial_rate = _read_initial_rate(options)
    count_periods = _create_period_counter(options)
    decay_rate = options.number("decay_rate", low=0)
    return lambda step: initial_rate * math.pow(decay_rate, count_periods(step))


def _create_inverse_time_decay(options: ConfigReader) -> Schedule:
    initial_rate = _read_initial_rate(options)
    count_periods = _create_period_counter(options)
    decay_rate = options.number("decay_rate", low=0)
    return lambda step: initial_rate / (1 + decay_rate * count_periods(step))


def _create_piecewise_constant_decay(options: ConfigReader) -> Schedule:
    boundaries = read_numbers(options, "boundaries")
    rates = read_numbers(options, "values")
    if len(rates) != len(boundaries) + 1:
        options.raise_invalid_value("values", f"{len(boundaries) + 1} numbers, one more than boundaries")
    return lambda step: rates[bisect.bisect_left(boundaries, step)]


def _create_polynomial_decay(options: ConfigReader) -> Schedule:
    initial_rate = _read_initial_rate(options)
    end_rate = options.number("end_learning_rate", 1e-4, low=0)
    decay_steps = options.number("decay_steps", low=1e-9)
    power = options.number("power", 1.0, low=0)
    is_cyclic = options.flag("cycle")

    def compute_rate(step: int) -> float:
        cycle_count = max(math.ceil(step / decay_steps), 1) if is_cyclic else 1
        progress = step / (decay_steps * cycle_count)
        return (initial_rate - end_rate) * math.pow(max(1 - progress, 0), power) + end_rate

    return compute_rate


def _compute_cosine_factor(progress: float) -> float:
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def _create_cosine_decay(options: ConfigReader) -> Schedule:
    initial_rate = _read_initial_rate(options)
    decay_steps = options.number("decay_steps", low=1e-9)
    alpha = options.number("alpha", 0.0)
    peak_rate = options.number("warmup_target", initial_rate, low=0)
    warmup_steps = options.number("warmup_steps", 0, low=0)
    if not options.has_value("warmup_target"):
        warmup_steps = 0

    def compute_rate(step: int) -> float:
        if step < warmup_steps:
            return initial_rate + (peak_rate - initial_rate) * step / warmup_steps
        return peak_rate * ((1 - alpha) * _compute_cosine_factor((step - warmup_steps) / decay_steps) + alpha)

    return compute_rate


def _create_cosine_decay_restarts(options: ConfigReader) -> Schedule:
    initial_rate = _read_initial_rate(options)
    first_decay_steps = options.number("first_decay_steps", low=1e-9)
    alpha = options.number("alpha", 0.0)
    period_factor = options.number("t_mul", 2.0, low=1)
    rate_factor = options.number("m_mul", 1.0, low=0)

    def compute_rate(step: int) -> float:
        elapsed_periods = step / first_decay_steps  # in units of the first period
        restart_count, progress = divmod(elapsed_periods, 1)
        if period_factor != 1:
            restart_count = math.floor(math.log(1 + elapsed_periods * (period_factor - 1), period_factor) + 1e-12)
            period_start = (period_factor**restart_count - 1) / (period_factor - 1)
            progress = (elapsed_periods - period_start) / period_factor**restart_count
        amplitude = (1 - alpha) * math.pow(rate_factor, restart_count)
        return initial_rate * (amplitude * _compute_cosine_factor(progress) + alpha)

    return compute_rate


SCHEDULES: dict[str, Callable[[ConfigReader], Schedule]] = {
    "ExponentialDecay": _create_exponential_decay,
    "InverseTimeDecay": _create_inverse_time_decay,
    "PiecewiseConstantDecay": _create_piecewise_constant_decay,
    "PolynomialDecay": _create_polynomial_decay,
    "CosineDecay": _create_cosine_decay,
    "CosineDecayRestarts": _create_cosine_decay_restarts,
}
