"""ConfigReader: typed access to a config dict.

Configs come from model files and requests, so each value is validated when it is read.
"""

import math
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

from layerserve.errors import LayerserveError, ModelError, UnsupportedError
from layerserve.spec import Component, Config

MAX_INT32 = 2**31 - 1


class ConfigReader:
    """Reads and validates the values of `config`, and records which keys were read.

    A missing key and a null both select the default, and are an error if there is no default. Errors are instances of
    `error_class`, and their messages start with `error_context`.
    """

    def __init__(self, config: Config, error_context: str, error_class: type[LayerserveError] = ModelError) -> None:
        self.config = config
        self.error_context = error_context
        self.error_class = error_class
        self._read_keys: set[str] = set()

    def raise_error(self, message: str) -> NoReturn:
        raise self.error_class(f"{self.error_context}: {message}")

    def raise_unsupported(self, feature: str) -> NoReturn:
        """Raise an error for a `feature` that is valid in Keras and not implemented here."""
        error_class = UnsupportedError if self.error_class is ModelError else self.error_class
        raise error_class(f"{self.error_context}: {feature} is not supported")

    def raise_invalid_value(self, key: str, expectation: str) -> NoReturn:
        self.raise_error(f"expected {key} to be {expectation}, got {reprlib.repr(self.config.get(key))}")

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key` without validating it."""
        self._read_keys.add(key)
        value = self.config.get(key)
        return default if value is None else value

    def has_value(self, key: str) -> bool:
        return self.get(key) is not None

    def ignore_keys(self, *keys: str) -> None:
        """Mark `keys` as read, because they do not affect the result."""
        self._read_keys.update(keys)

    def get_unread_keys(self) -> list[str]:
        """Return the keys that were not read, except those whose value is null, false, zero or empty."""
        return [key for key, value in self.config.items() if key not in self._read_keys and not _is_disabled(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        """Return the value of `key` as a boolean. The integers 0 and 1 are accepted."""
        value = self.get(key, default)
        if not isinstance(value, int) or value not in (0, 1):
            self.raise_invalid_value(key, "true or false")
        return bool(value)

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_INT32) -> int:
        """Return the value of `key` as an integer from `low` to `high`, inclusive."""
        value = self.get(key, default)
        if not _is_integer_in_range(value, low, high):
            self.raise_invalid_value(key, f"an integer from {low} to {high}")
        return int(value)

    def integers(
        self, key: str, default: Any = None, *, count: int | None = None, low: int = 1, high: int = MAX_INT32
    ) -> tuple[int, ...]:
        """Return the value of `key` as integers from `low` to `high`, exactly `count` of them if `count` is set.

        A scalar is repeated `count` times, or once if `count` is None.
        """
        value = self.get(key, default)
        items = value if isinstance(value, list | tuple) else [value] * (count or 1)
        if count not in (None, len(items)) or not all(_is_integer_in_range(item, low, high) for item in items):
            quantity = f"{count} integer(s)" if count else "a list of integers"
            self.raise_invalid_value(key, f"{quantity} from {low} to {high}")
        return tuple(map(int, items))

    def number(
        self, key: str, default: float | None = None, *, low: float = -math.inf, high: float = math.inf
    ) -> float:
        """Return the value of `key` as a float from `low` to `high`, inclusive."""
        value = self.get(key, default)
        is_number = isinstance(value, float) or _is_integer_in_range(value, -(2**64), 2**64)
        if not is_number or not low <= value <= high:
            is_bounded = (low, high) != (-math.inf, math.inf)
            self.raise_invalid_value(key, f"a number from {low} to {high}" if is_bounded else "a number")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.raise_invalid_value(key, "a string")
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.raise_invalid_value(key, f"one of {', '.join(choices)}")
        return value

    def axes(self, key: str, rank: int, default: Any = None) -> tuple[int, ...]:
        """Return the value of `key`, one axis or a list, as distinct non-negative axes in their original order."""
        axes = tuple(axis % rank for axis in self.integers(key, default, low=-rank, high=rank - 1))
        if len(set(axes)) < len(axes):
            self.raise_invalid_value(key, "distinct axes")
        return axes

    def axis(self, key: str, rank: int, default: int | None = None) -> int:
        """Return the value of `key` as a non-negative axis of a tensor with `rank` axes."""
        return self.integers(key, default, count=1, low=-rank, high=rank - 1)[0] % rank

    def get_component(self, key: str, default: str | Config | None = None) -> Component | None:
        """Return the value of `key`, a name or a class name with its config, as a Component. Return None if unset."""
        match self.get(key, default):
            case None:
                return None
            case str(name) | {"class_name": "function", "config": str(name)}:
                return Component(name)
            case {"class_name": str(name), **rest} if isinstance(config := rest.get("config") or {}, dict):
                return Component(name, config)
        self.raise_invalid_value(key, "a name, or a class_name with a config")


def _is_integer_in_range(value: Any, low: int, high: int) -> bool:
    return type(value) in (int, float) and low <= value <= high and value == int(value)


def _is_disabled(value: Any) -> bool:
    return value is None or (isinstance(value, int | float | str | list | dict) and not value)
