"""Reading of optimizer configs with each framework's names and semantics, and the order of its saved state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.errors import InputError
from layerserve.formats.keras.dialects import normalize_keys
from layerserve.formats.keras.training_config.settings import (
    build_unsupported_component_error,
    find_class_name,
    get_compile_settings,
    normalize_component_name,
    parse_component,
    reject_unread_keys,
)
from layerserve.optimizers.schedules import SCHEDULES, Schedule
from layerserve.optimizers.update_rules import UPDATE_RULES, Optimizer
from layerserve.spec import Array, Component, Config, Dialect, ModelSpec, Weight

# "legacy" is Keras 2 up to TensorFlow 2.10. Most published .h5 files use its optimizers.
OptimizerFamily: TypeAlias = Dialect | Literal["legacy"]

_KEY_ALIASES = {"lr": "learning_rate", "beta1": "beta_1", "beta2": "beta_2", "use_nesterov": "nesterov"}
_TFJS_IMPLIED_CONFIGS: dict[str, Config] = {
    "Adam": {"epsilon_after_correction": True},
    "SGD": {"accumulates_gradients": True},
    "Adagrad": {"learning_rate": 0.01},
    "Adadelta": {"learning_rate": 1.0, "divides_by_previous_squares": True},
    "Adamax": {"learning_rate": 0.002},
}
# Loss scaling applies only to float16. The other keys control how Keras executes, or apply only with use_ema.
_IGNORED_KEYS = ("jit_compile", "is_legacy_optimizer", "loss_scale_factor", "ema_momentum", "ema_overwrite_frequency")


class OptimizerState(NamedTuple):
    iterations: int
    slots: dict[Weight, dict[str, Array]]  # empty before the first update


@dataclass(frozen=True)
class OptimizerConfig:
    """An optimizer's class and config with the names of Keras 3, and the family that determines its state layout."""

    component: Component
    family: OptimizerFamily

    def build_optimizer(self) -> Optimizer:
        """Return the configured optimizer. Raises InputError for an invalid or unsupported setting."""
        name = self.component.class_name
        options = ConfigReader(self.component.config, f"optimizer {name}", InputError)
        options.ignore_keys(*_IGNORED_KEYS)
        rule = UPDATE_RULES[name](options)
        weight_decay = options.number("weight_decay", 0.004 if name == "AdamW" else 0.0, low=0)
        clip_limits = [options.number(key, 0.0, low=0) for key in ("clipvalue", "clipnorm", "global_clipnorm")]
        schedule = _build_schedule(options, rule.default_learning_rate)
        optimizer = Optimizer(name, rule, schedule, weight_decay, *clip_limits)
        reject_unread_keys(options)
        return optimizer

    def read_state(self, saved_state: dict[str, Array], weights: Sequence[Weight]) -> OptimizerState:
        """Return the state in `saved_state`. As in Keras, it is discarded unless it matches the trainable `weights`."""
        arrays = list(saved_state.values())
        weight_orders = [weights]
        if self.family == "legacy":
            # Up to Keras 2.1, some optimizers saved no iteration count. The earliest releases sorted weights by name.
            if arrays and arrays[0].ndim > 0:
                arrays.insert(0, np.zeros(()))
            weight_orders.append(sorted(weights, key=lambda weight: weight.name))
        if not arrays or arrays[0].size != 1 or not 0 <= arrays[0].item() < 2**31:
            return OptimizerState(0, {})
        scalar_count = 2 if self._has_extra_scalar() else 1
        for slot_order in map(self._compute_slot_order, weight_orders):
            slot_arrays = arrays[scalar_count : scalar_count + len(slot_order)]
            if [array.shape for array in slot_arrays] == [weight.array.shape for weight, _ in slot_order]:
                slots: dict[Weight, dict[str, Array]] = {}
                for (weight, slot), array in zip(slot_order, slot_arrays, strict=True):
                    slots.setdefault(weight, {})[slot] = array
                return OptimizerState(int(arrays[0].item()), slots)
        return OptimizerState(0, {})

    def write_state(self, state: OptimizerState, weights: Sequence[Weight]) -> dict[str, Array]:
        """Return `state` in the order that `family` saves it, keyed by index. Missing slots are zeros."""
        scalars = [np.array(state.iterations, np.int32 if self.family == "tfjs" else np.int64)]
        if self._has_extra_scalar():
            scalars.append(np.array(self.build_optimizer().learning_rate_schedule(state.iterations), np.float32))
        slot_arrays = [
            state.slots[weight][slot] if slot in state.slots.get(weight, ()) else np.zeros_like(weight.array)
            for weight, slot in self._compute_slot_order(weights)
        ]
        return {str(index): array for index, array in enumerate([*scalars, *slot_arrays])}

    def _compute_slot_order(self, weights: Sequence[Weight]) -> list[tuple[Weight, str]]:
        """Return the (weight, slot) pairs in the order that `family` saves them, including slots that it never uses."""
        name = self.component.class_name
        slots = list(self.build_optimizer().rule.slots)
        if self.family == "keras2" and name == "SGD":
            slots = ["momentum"]
        elif self.family == "tfjs" and name == "RMSprop":
            slots = ["squares", "momentum", "mean"] if "mean" in slots else ["squares", "momentum"]
        interleaved_slots = slots[:2] if self.family in ("keras2", "keras3") and name != "RMSprop" else []
        return [
            *((weight, slot) for weight in weights for slot in interleaved_slots),
            *((weight, slot) for slot in slots[len(interleaved_slots) :] for weight in weights),
        ]

    def _has_extra_scalar(self) -> bool:
        """Return whether a scalar follows the iteration count: Keras 3's constant rate, or legacy Nadam's product."""
        if self.family == "legacy":
            return self.component.class_name == "Nadam"
        return self.family == "keras3" and not isinstance(self.component.config.get("learning_rate"), dict)


def read_optimizer(spec: ModelSpec) -> OptimizerConfig:
    """Return the optimizer in the compile settings of `spec`. Raises InputError if it is missing or unsupported."""
    value = get_compile_settings(spec).get("optimizer")
    if value is None:
        raise InputError(
            'the model was saved with no optimizer. Send one, such as "optimizer": "adam" or '
            '{"class_name": "SGD", "config": {"learning_rate": 0.01, "momentum": 0.9}}'
        )
    component = parse_component(value, "optimizer")
    if normalize_component_name(component.class_name).startswith("lossscaleoptimizer"):
        component = parse_component(component.config.get("inner_optimizer"), "inner_optimizer")
    class_name = find_class_name(component.class_name, [*UPDATE_RULES, "Momentum"])
    if class_name is None:
        raise build_unsupported_component_error("optimizer", component.class_name, UPDATE_RULES)
    if class_name == "Momentum":  # tfjs's class for SGD with momentum
        class_name = "SGD"

    config = {_KEY_ALIASES.get(key, key): item for key, item in normalize_keys(component.config).items()}
    family: OptimizerFamily = spec.dialect
    if family == "keras2" and (config.get("is_legacy_optimizer") or "decay" in config or "schedule_decay" in config):
        family = "legacy"
    return OptimizerConfig(Component(class_name, _apply_family_semantics(class_name, config, family)), family)


def _apply_family_semantics(class_name: str, config: Config, family: OptimizerFamily) -> Config:
    """Return `config` with the implicit behavior of `family` as explicit keys.

    The key `decay` is replaced: it is `rho` in tfjs's RMSprop, `schedule_decay` in the legacy Nadam, and an inverse
    time decay of the learning rate elsewhere.
    """
    decay = config.pop("decay", None)
    if family == "tfjs":
        config = _TFJS_IMPLIED_CONFIGS.get(class_name, {}) | config
        if class_name == "RMSprop":
            return {"rho": decay} | config
    if family == "keras2" and class_name == "Lion":
        config.setdefault("learning_rate", 1e-4)
    if family == "legacy":
        if class_name == "Adagrad" or (class_name == "RMSprop" and not config.get("momentum")):
            config["epsilon_outside_root"] = True
        if class_name == "Nadam":
            return {"schedule_decay": decay or 0.004} | config
    if decay:
        learning_rate = config.get("learning_rate", 0.01 if class_name == "SGD" else 0.001)
        schedule_config = {"initial_learning_rate": learning_rate, "decay_steps": 1, "decay_rate": decay}
        config["learning_rate"] = {"class_name": "InverseTimeDecay", "config": schedule_config}
    return config


def _build_schedule(optimizer_options: ConfigReader, default_learning_rate: float) -> Schedule:
    if not isinstance(optimizer_options.get("learning_rate"), dict):
        learning_rate = optimizer_options.number("learning_rate", default_learning_rate, low=0)
        return lambda step: learning_rate
    component = parse_component(optimizer_options.get("learning_rate"), "learning_rate")
    if component.class_name not in SCHEDULES:
        raise build_unsupported_component_error("learning-rate schedule", component.class_name, SCHEDULES)
    options = ConfigReader(component.config, f"schedule {component.class_name}", InputError)
    schedule = SCHEDULES[component.class_name](options)
    reject_unread_keys(options)
    return schedule
