"""Readers for the options that several losses, metrics and learning rate schedules share."""

from layerserve.config_reader import ConfigReader

MAX_LIST_LENGTH = 100_000


def read_axis(options: ConfigReader) -> int:
    """Read the `axis` option. Its range is validated later, when the rank of the output is known."""
    return options.integer("axis", -1, low=-32, high=32)


def read_ignored_class(options: ConfigReader) -> int | None:
    return options.integer("ignore_class", low=-(2**31)) if options.has_value("ignore_class") else None


def read_numbers(options: ConfigReader, key: str, default: float | None = None) -> list[float]:
    """Read option `key`, which is a number or a list of numbers, as a list."""
    value = options.get(key, default)
    items = value if isinstance(value, list | tuple) else [value]
    if not 0 < len(items) <= MAX_LIST_LENGTH:
        options.raise_invalid_value(key, f"from 1 to {MAX_LIST_LENGTH} numbers")
    return [ConfigReader({key: item}, options.error_context, options.error_class).number(key) for item in items]
