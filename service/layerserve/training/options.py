"""The options of compile, evaluate and fit: the single definition of their names, types, defaults and ranges.

`Model` validates its keyword arguments with these classes. The HTTP schemas, the query parameters and the command-line
flags are generated from `get_option_specs`. `layerserve --help` imports this module, so it must not import NumPy.
"""

# ruff: noqa: RUF009 (the _declare_* functions return dataclass fields, not shared default values)

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import NoneType
from typing import Any, TypeAlias, get_args

from layerserve.defaults import DEFAULT_BATCH_SIZE
from layerserve.errors import InputError
from layerserve.utils.formatting import format_repr

_MAX_INT32 = 2**31 - 1

# A name, a dict {"class_name", "config"}, or a dict of either by output name.
_Identifier: TypeAlias = str | dict[str, Any]


@dataclass(frozen=True)
class OptionSpec:
    """The definition of one option. `annotation` is the type of its JSON value."""

    name: str
    annotation: Any
    default: Any
    description: str
    minimum: int | None = None
    maximum: int | None = None
    is_maximum_exclusive: bool = False
    is_repeatable: bool = False  # a query or a command line can give the list one item at a time

    @functools.cached_property
    def scalar_type(self) -> type | None:
        """`bool`, `int` or `float` if every value other than None has that type, and otherwise None."""
        member_types = set(get_args(self.annotation) or [self.annotation]) - {NoneType}
        return next((scalar for scalar in (bool, int, float) if member_types == {scalar}), None)

    def validate_value(self, value: Any) -> Any:
        """Return a scalar `value` as its built-in type, or the default for None. Raises InputError if it is invalid.

        Other values are returned unchanged, because their validity depends on the model.
        """
        if self.scalar_type is bool:
            return bool(value)
        if value is None:
            return self.default
        if self.scalar_type is None:
            return value
        if not self._is_valid_number(value):
            type_name = "an integer" if self.scalar_type is int else "a number"
            bound = "less than " if self.is_maximum_exclusive else ""
            raise InputError(
                f"expected {self.name} to be {type_name} from {self.minimum} to {bound}{self.maximum}, "
                f"got {format_repr(value)}"
            )
        return self.scalar_type(value)

    def _is_valid_number(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return False
        number: Any = value
        minimum = -math.inf if self.minimum is None else self.minimum
        maximum = math.inf if self.maximum is None else self.maximum
        if not minimum <= number <= maximum or (self.is_maximum_exclusive and number == maximum):
            return False
        return self.scalar_type is float or bool(number % 1 == 0)


def _declare_option(default: Any, description: str, **constraints: Any) -> Any:
    """Return a dataclass field. `constraints` are the remaining fields of OptionSpec."""
    return field(default=default, metadata={"description": description, **constraints})


def _declare_count_option(default: int | None, description: str) -> Any:
    return _declare_option(default, description, minimum=1, maximum=_MAX_INT32)


def get_option_specs(options_class: type) -> Mapping[str, OptionSpec]:
    """Return the definition of each option of `options_class`, by name."""
    return _build_option_specs(options_class)


@functools.cache
def _build_option_specs(options_class: type) -> Mapping[str, OptionSpec]:
    return {
        option.name: OptionSpec(option.name, option.type, option.default, **option.metadata)
        for option in fields(options_class)
    }


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions:
    """The losses and metrics. None selects the model's saved setting."""

    loss: _Identifier | list[Any] | None = _declare_option(None, "The loss. Default: the model's saved loss")
    metrics: _Identifier | list[Any] | None = _declare_option(
        None, "Metrics that ignore the sample weights. Default: the model's saved metrics", is_repeatable=True
    )
    weighted_metrics: _Identifier | list[Any] | None = _declare_option(
        None, "Metrics that use the sample weights. Default: the model's saved weighted metrics", is_repeatable=True
    )
    loss_weights: float | list[float] | dict[str, float] | None = _declare_option(
        None, "The factor of each output's loss: one number, a list, or an object by output name"
    )

    def __post_init__(self) -> None:
        for name, spec in get_option_specs(type(self)).items():
            if spec.scalar_type is not None:
                object.__setattr__(self, name, spec.validate_value(getattr(self, name)))

    def get_compile_settings(self) -> dict[str, Any]:
        """Return the options that are arguments of `Model.compile` and are not None."""
        values = {name: getattr(self, name, None) for name in get_option_specs(CompileOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class CompileOptions(ObjectiveOptions):
    """The options of `Model.compile`."""

    optimizer: _Identifier | None = _declare_option(
        None, "The optimizer. Default: the model's saved optimizer, which resumes from its saved state"
    )


def _declare_batch_size_option() -> Any:
    return _declare_count_option(
        None, f"Rows per batch. Default: the model's fixed batch size, or {DEFAULT_BATCH_SIZE}"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ObjectiveOptions):
    """The options of `Model.evaluate`. Quality gates store these names."""

    batch_size: int | None = _declare_batch_size_option()
    steps: int | None = _declare_count_option(None, "The maximum number of batches")
    confusion_matrix: bool = _declare_option(False, "Add the confusion matrix and per-class metrics")


@dataclass(frozen=True, kw_only=True)
class TrainOnBatchOptions(CompileOptions):
    """The options of one training step."""

    class_weight: dict[str, float] | None = _declare_option(None, 'Weights by class id or label, such as {"1": 5}')
    seed: int = _declare_option(0, "The seed for shuffling and dropout", minimum=0, maximum=_MAX_INT32)


@dataclass(frozen=True, kw_only=True)
class FitOptions(TrainOnBatchOptions):
    """The options of `Model.fit`."""

    epochs: int = _declare_count_option(1, "The number of passes over the data")
    batch_size: int | None = _declare_batch_size_option()
    steps_per_epoch: int | None = _declare_count_option(None, "The maximum number of batches per epoch")
    shuffle: bool = _declare_option(True, "Shuffle the rows in each epoch")
    validation_split: float = _declare_option(
        0.0,
        "The fraction of the rows, taken from the end, to use as validation data",
        minimum=0,
        maximum=1,
        is_maximum_exclusive=True,
    )
    early_stopping: int | dict[str, Any] | None = _declare_option(
        None, "The patience in epochs, or an object with the arguments of Keras's EarlyStopping"
    )
