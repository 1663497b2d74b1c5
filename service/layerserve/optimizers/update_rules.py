"""Optimizer update rules in graph ops. Each computes a new weight and new slots from a weight, gradient and slots."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.optimizers.schedules import Schedule
from layerserve.spec import Array

Slots: TypeAlias = Mapping[str, Value]
# Maps (weight, gradient, slots) to (new weight, new slots).
WeightUpdate: TypeAlias = Callable[[Value, Value, Slots], tuple[Value, Slots]]
# Takes (learning rate, 1-based step index), and computes the terms that all weights share once per step.
UpdateFactory: TypeAlias = Callable[[Value, Value], WeightUpdate]


class UpdateRule(NamedTuple):
    slots: dict[str, float]  # the name and initial value of each per-weight state array
    create_update: UpdateFactory
    default_learning_rate: float = 0.001


def _read_fraction(options: ConfigReader, key: str, default: float) -> float:
    return options.number(key, default, low=0, high=1)


def _read_epsilon(options: ConfigReader) -> float:
    return options.number("epsilon", 1e-7, low=0)


def _read_betas(options: ConfigReader, default_beta_2: float = 0.999) -> tuple[float, float]:
    return _read_fraction(options, "beta_1", 0.9), _read_fraction(options, "beta_2", default_beta_2)


def _update_moving_average(average: Value, value: Value, decay: float) -> Value:
    return average + (value - average) * (1 - decay)


def _update_moments(gradient: Value, slots: Slots, beta_1: float, beta_2: float) -> dict[str, Value]:
    return {
        "momentum": _update_moving_average(slots["momentum"], gradient, beta_1),
        "velocity": _update_moving_average(slots["velocity"], gradient * gradient, beta_2),
    }


def _compute_bias_correction(decay: float, step: Value) -> Value:
    """Return `1 - decay ** step`, the divisor that removes the bias of a zero-initialized moving average."""
    return -g.expm1(step * math.log(decay)) if decay else g.constant(1.0, "float32")


def _create_stable_sqrt(options: ConfigReader) -> Callable[[Value], Value]:
    """Return a square root function that adds `epsilon` to its argument, or to its result if `epsilon_outside_root`."""
    epsilon = _read_epsilon(options)
    is_epsilon_outside = options.flag("epsilon_outside_root")
    return lambda x: g.sqrt(x) + epsilon if is_epsilon_outside else g.sqrt(x + epsilon)


def sgd(options: ConfigReader) -> UpdateRule:
    momentum = _read_fraction(options, "momentum", 0.0)
    uses_nesterov = options.flag("nesterov")
    # The slot accumulates either raw gradients, or updates that include the learning rate and the sign.
    accumulates_gradients = options.flag("accumulates_gradients")

    def update_weight(learning_rate: Value, weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
        if not momentum:
            return weight - gradient * learning_rate, {}
        increment = gradient if accumulates_gradients else gradient * -learning_rate
        velocity = slots["momentum"] * momentum + increment
        delta = velocity * momentum + increment if uses_nesterov else velocity
        new_weight = weight - delta * learning_rate if accumulates_gradients else weight + delta
        return new_weight, {"momentum": velocity}

    return UpdateRule({"momentum": 0.0} if momentum else {}, _create_step_independent_factory(update_weight), 0.01)


def adam(options: ConfigReader) -> UpdateRule:
    beta_1, beta_2 = _read_betas(options)
    epsilon = _read_epsilon(options)
    uses_amsgrad = options.flag("amsgrad")
    is_epsilon_after_correction = options.flag("epsilon_after_correction")

    def create_update(learning_rate: Value, step: Value) -> WeightUpdate:
        correction = g.sqrt(_compute_bias_correction(beta_2, step))
        step_size = -learning_rate * correction / _compute_bias_correction(beta_1, step)
        step_epsilon = epsilon * correction if is_epsilon_after_correction else epsilon

        def update_weight(weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
            new_slots = _update_moments(gradient, slots, beta_1, beta_2)
            velocity = new_slots["velocity"]
            if uses_amsgrad:
                velocity = new_slots["peak"] = g.maximum(slots["peak"], velocity)
            return weight + new_slots["momentum"] / (g.sqrt(velocity) + step_epsilon) * step_size, new_slots

        return update_weight

    return UpdateRule({"momentum": 0.0, "velocity": 0.0} | ({"peak": 0.0} if uses_amsgrad else {}), create_update)


def _compute_nadam_log_products(schedule_decay: float) -> Array:
    """Return the log of the cumulative product of Nadam's momentum schedule at each step, without the beta_1 factors.

    The product converges before the last element, which therefore applies to all later steps.
    """
    steps = np.arange(1, 500 / schedule_decay + 2)
    return np.cumsum(np.log1p(-0.5 * 0.96 ** (schedule_decay * steps))).astype(np.float32)


def compute_nadam_momentum_product(beta_1: float, step_count: int) -> Array:
    """Return the product of Nadam's momentum schedule over `step_count` steps, which Keras 3 saves as a variable."""
    log_product = _compute_nadam_log_products(1.0)[:step_count].min(initial=0)
    return np.array(beta_1**step_count * math.exp(log_product), np.float32)


def nadam(options: ConfigReader) -> UpdateRule:
    beta_1, beta_2 = _read_betas(options)
    epsilon = _read_epsilon(options)
    schedule_decay = options.number("schedule_decay", 1.0, low=1e-3)
    log_products = _compute_nadam_log_products(schedule_decay)

    def create_update(learning_rate: Value, step: Value) -> WeightUpdate:
        current_momentum, next_momentum = (
            beta_1 * (1.0 - 0.5 * g.exp(step_index * (schedule_decay * math.log(0.96))))
            for step_index in (step, step + 1.0)
        )
        beta_1_power = 1.0 - _compute_bias_correction(beta_1, step)
        product = beta_1_power * g.exp(g.gather(log_products, g.minimum(step, float(len(log_products))) - 1.0))
        momentum_scale = learning_rate * next_momentum / (1.0 - product * next_momentum)
        gradient_scale = learning_rate * (1.0 - current_momentum) / (1.0 - product)
        correction = _compute_bias_correction(beta_2, step)

        def update_weight(weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
            new_slots = _update_moments(gradient, slots, beta_1, beta_2)
            delta = new_slots["momentum"] * momentum_scale + gradient * gradient_scale
            return weight - delta / (g.sqrt(new_slots["velocity"] / correction) + epsilon), new_slots

        return update_weight

    return UpdateRule({"momentum": 0.0, "velocity": 0.0}, create_update)


def lamb(options: ConfigReader) -> UpdateRule:
    beta_1, beta_2 = _read_betas(options)
    epsilon = _read_epsilon(options)

    def create_update(learning_rate: Value, step: Value) -> WeightUpdate:
        momentum_correction = _compute_bias_correction(beta_1, step)
        velocity_correction = _compute_bias_correction(beta_2, step)

        def update_weight(weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
            new_slots = _update_moments(gradient, slots, beta_1, beta_2)
            momentum = new_slots["momentum"] / momentum_correction
            delta = momentum / (g.sqrt(new_slots["velocity"] / velocity_correction) + epsilon)
            weight_norm = _compute_l2_norm([weight])
            delta_norm = _compute_l2_norm([delta])
            trust_ratio = g.where((weight_norm > 0.0) & (delta_norm > 0.0), weight_norm / delta_norm, 1.0)
            return weight - delta * (learning_rate * trust_ratio), new_slots

        return update_weight

    return UpdateRule({"momentum": 0.0, "velocity": 0.0}, create_update)


def adamax(options: ConfigReader) -> UpdateRule:
    beta_1, beta_2 = _read_betas(options)
    epsilon = _read_epsilon(options)

    def create_update(learning_rate: Value, step: Value) -> WeightUpdate:
        step_size = learning_rate / _compute_bias_correction(beta_1, step)

        def update_weight(weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
            momentum = _update_moving_average(slots["momentum"], gradient, beta_1)
            norm = g.maximum(slots["norm"] * beta_2, g.absolute(gradient))
            return weight - momentum * step_size / (norm + epsilon), {"momentum": momentum, "norm": norm}

        return update_weight

    return UpdateRule({"momentum": 0.0, "norm": 0.0}, create_update)


def _create_step_independent_factory(
    update_weight: Callable[[Value, Value, Value, Slots], tuple[Value, Slots]],
) -> UpdateFactory:
    """Wrap `update_weight(learning_rate, weight, gradient, slots)`, which does not depend on the step index."""
    return lambda learning_rate, step: partial(update_weight, learning_rate)


def adagrad(options: ConfigReader) -> UpdateRule:
    compute_sqrt = _create_stable_sqrt(options)

    def update_weight(learning_rate: Value, weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
        squares = slots["squares"] + gradient * gradient
        return weight - gradient * learning_rate / compute_sqrt(squares), {"squares": squares}

    initial_value = options.number("initial_accumulator_value", 0.1, low=0)
    return UpdateRule({"squares": initial_value}, _create_step_independent_factory(update_weight))


def adadelta(options: ConfigReader) -> UpdateRule:
    rho = _read_fraction(options, "rho", 0.95)
    compute_sqrt = _create_stable_sqrt(options)
    divides_by_previous_squares = options.flag("divides_by_previous_squares")

    def update_weight(learning_rate: Value, weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
        squares = _update_moving_average(slots["squares"], gradient * gradient, rho)
        divisor_squares = slots["squares"] if divides_by_previous_squares else squares
        delta = compute_sqrt(slots["changes"]) * gradient / compute_sqrt(divisor_squares)
        new_weight = weight - delta * learning_rate
        return new_weight, {"squares": squares, "changes": _update_moving_average(slots["changes"], delta * delta, rho)}

    return UpdateRule({"squares": 0.0, "changes": 0.0}, _create_step_independent_factory(update_weight))


def rmsprop(options: ConfigReader) -> UpdateRule:
    rho = _read_fraction(options, "rho", 0.9)
    momentum = _read_fraction(options, "momentum", 0.0)
    compute_sqrt = _create_stable_sqrt(options)
    is_centered = options.flag("centered")

    def update_weight(learning_rate: Value, weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
        new_slots = {"squares": _update_moving_average(slots["squares"], gradient * gradient, rho)}
        second_moment = new_slots["squares"]
        if is_centered:
            new_slots["mean"] = _update_moving_average(slots["mean"], gradient, rho)
            second_moment = second_moment - new_slots["mean"] * new_slots["mean"]
        delta = gradient * learning_rate / compute_sqrt(second_moment)
        if momentum:
            delta = new_slots["momentum"] = slots["momentum"] * momentum + delta
        return weight - delta, new_slots

    initial_slots = {"squares": 0.0}
    if momentum:
        initial_slots["momentum"] = 0.0
    if is_centered:
        initial_slots["mean"] = 0.0
    return UpdateRule(initial_slots, _create_step_independent_factory(update_weight))


def lion(options: ConfigReader) -> UpdateRule:
    beta_1, beta_2 = _read_betas(options, default_beta_2=0.99)

    def update_weight(learning_rate: Value, weight: Value, gradient: Value, slots: Slots) -> tuple[Value, Slots]:
        direction = g.sign(_update_moving_average(slots["momentum"], gradient, beta_1))
        new_weight = weight - direction * learning_rate
        return new_weight, {"momentum": _update_moving_average(slots["momentum"], gradient, beta_2)}

    return UpdateRule({"momentum": 0.0}, _create_step_independent_factory(update_weight))


UPDATE_RULES: dict[str, Callable[[ConfigReader], UpdateRule]] = {
    "SGD": sgd,
    "Adam": adam,
    "AdamW": adam,
    "Nadam": nadam,
    "Lamb": lamb,
    "Adamax": adamax,
    "Adagrad": adagrad,
    "Adadelta": adadelta,
    "RMSprop": rmsprop,
    "Lion": lion,
}


def _compute_l2_norm(tensors: Sequence[Value]) -> Value:
    """Return the L2 norm over all elements of `tensors`."""
    return g.sqrt(g.reduce_sum(g.stack([g.reduce_sum(tensor * tensor) for tensor in tensors])))


@dataclass(frozen=True)
class Optimizer:
    """An update rule with its schedule, weight decay and gradient clipping. A `clip_*` value of 0 disables it."""

    class_name: str
    rule: UpdateRule
    learning_rate_schedule: Schedule
    weight_decay: float
    clip_value: float
    clip_norm: float
    clip_global_norm: float

    def apply_gradients(
        self,
        learning_rate: Value,
        step: Value,
        weights: Sequence[Value],
        gradients: Sequence[Value],
        slots: Sequence[Slots],
    ) -> list[tuple[Value, Slots]]:
        """Return (new weight, new slots) for each of `weights`. `step` is 1-based."""
        if self.weight_decay:
            decay = learning_rate * self.weight_decay
            weights = [weight - weight * decay for weight in weights]
        update_weight = self.rule.create_update(learning_rate, step)
        gradients = self._clip_gradients(gradients)
        return [update_weight(*arguments) for arguments in zip(weights, gradients, slots, strict=True)]

    def _clip_gradients(self, gradients: Sequence[Value]) -> Sequence[Value]:
        if self.clip_norm:
            gradients = [
                gradient * (self.clip_norm / g.maximum(_compute_l2_norm([gradient]), self.clip_norm))
                for gradient in gradients
            ]
        if self.clip_global_norm:
            scale = self.clip_global_norm / g.maximum(_compute_l2_norm(gradients), self.clip_global_norm)
            gradients = [gradient * scale for gradient in gradients]
        if self.clip_value:
            gradients = [g.clip(gradient, -self.clip_value, self.clip_value) for gradient in gradients]
        return gradients
