"""Assignment of a file's columns, keys or arrays to the model's inputs, targets and sample weights."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from layerserve.data.options import ModelInfo, ReadOptions, normalize_name
from layerserve.data.readers.csv_layout import CsvLayout
from layerserve.data.validation import compute_row_size, format_spec_shape
from layerserve.errors import InputError
from layerserve.spec import TensorSpec
from layerserve.utils.formatting import format_list, quote_value

DEFAULT_TARGET_NAMES = ("targets", "target", "labels", "label")
DEFAULT_WEIGHT_NAME = "sample_weight"


class ColumnAssignment(NamedTuple):
    """Column indices: a list for each input and, for labeled data, a list for each output and the weight column."""

    inputs: list[list[int]]
    targets: list[list[int]] | None = None
    weight: int | None = None
    kept: tuple[int, ...] = ()  # copied to the predictions
    padding: tuple[int, ...] = ()  # unnamed, and excluded from the inputs only because their sampled cells are empty

    @property
    def used_columns(self) -> list[int]:
        """The distinct indices, in the order inputs, targets, weight."""
        weight_columns = [] if self.weight is None else [self.weight]
        return list(dict.fromkeys(chain(*self.inputs, *(self.targets or ()), weight_columns)))


class NameIndex:
    """A case-insensitive lookup of the names in a CSV header, an npz archive or a JSON record."""

    def __init__(self, names: Sequence[str], noun: str, column_count: int = 0) -> None:
        """`noun` is used in error messages. With a `column_count`, `resolve_name` also accepts 1-based positions."""
        self.names = names
        self._noun = noun
        self._column_count = column_count
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._indices_by_name.setdefault(normalize_name(name), []).append(index)

    def find_index(self, *candidates: str) -> int | None:
        """Return the index of the first of `candidates` that exists, or None. Raises InputError if it is ambiguous."""
        for name in candidates:
            if indices := self._indices_by_name.get(normalize_name(name)):
                matches = indices if len(indices) == 1 else [index for index in indices if self.names[index] == name]
                if len(matches) != 1:
                    raise InputError(f"{len(indices)} {self._noun}s are named {quote_value(name)}; rename all but one")
                return matches[0]
        return None

    def resolve_name(self, name: str) -> int:
        """Return the index for a name or a 1-based position. Raises InputError if there is none."""
        if (index := self.find_index(name)) is not None:
            return index
        if re.fullmatch(r"[0-9]{1,9}", name) and 1 <= int(name) <= self._column_count:
            return int(name) - 1
        if not self.names:
            raise InputError(
                f"the file has no header: expected a position from 1 to {self._column_count}, got {quote_value(name)}"
            )
        raise InputError(f"there is no {self._noun} {quote_value(name)}; the file has {format_list(self.names)}")

    def format_names(self, indices: Sequence[int]) -> str:
        """Return the quoted names at `indices`, or their 1-based positions if there is no header."""
        return format_list([self.names[index] if self.names else str(index + 1) for index in indices])

    def find_numbered_columns(self, name: str) -> list[int]:
        """Return the indices of name_0, name_1 and so on (or name0, name.0, name[0]), sorted by their suffix."""
        pattern = re.compile(re.escape(normalize_name(name)) + r"[_.\[ ]?([0-9]{1,9})\]?")
        numbered = [
            (int(match[1]), index)
            for normalized_name, indices in self._indices_by_name.items()
            if (match := pattern.fullmatch(normalized_name))
            for index in indices
        ]
        return [index for _, index in sorted(numbered)]


def get_feature_names(model: ModelInfo) -> list[str]:
    """Return the input columns that the model's metadata lists, if any."""
    feature_names = model.metadata.get("feature_names")
    return [str(name) for name in feature_names] if isinstance(feature_names, list) else []


def has_feature_fields(tensors: Any, model: ModelInfo, columns: Sequence[str]) -> bool:
    """Return whether the JSON rows or object `tensors` are keyed by `columns` or feature_names, not by input names."""
    record = tensors[0] if isinstance(tensors, list) and tensors else tensors
    if not isinstance(record, dict) or record.keys() == {"b64"}:
        return False
    has_input_names = record.keys() == {spec.name for spec in model.inputs}
    return bool(columns) or (not has_input_names and not record.keys().isdisjoint(get_feature_names(model)))


def collect_header_names(model: ModelInfo, options: ReadOptions) -> set[str]:
    """Return the normalized names that identify a CSV row as the header."""
    tensor_names = [spec.name for spec in (*model.inputs, *model.outputs)]
    input_names = options.columns or get_feature_names(model)
    option_names = [*input_names, *options.target, *options.keep, options.weight or DEFAULT_WEIGHT_NAME]
    return {normalize_name(name) for name in (*tensor_names, *option_names, *DEFAULT_TARGET_NAMES)}


def assign_csv_columns(layout: CsvLayout, model: ModelInfo, options: ReadOptions, labelled: bool) -> ColumnAssignment:
    """Assign columns by name where `options` or the model names them, and otherwise in file order."""
    header = NameIndex(layout.column_names or (), "column", layout.column_count)
    weight = _find_weight_column(header, model, options)
    targets = _find_target_columns(header, model, options)
    kept = _find_kept_columns(header, options)
    padding: list[int] = []
    if (inputs := _find_named_input_columns(header, model, options)) is None:
        excluded = {*targets, *kept, weight}
        padding = [index for index in _find_padding_columns(layout) if index not in excluded]
        excluded.update(padding)
        if layout.column_names and _is_unnamed(layout.column_names[0]):  # a pandas row index
            excluded.add(0)
        columns = [index for index in range(layout.column_count) if index not in excluded]
        target_hint = "the targets with target" if labelled else "others with keep or target"
        hint = f"list the input columns in the columns option, or exclude {target_hint}"
        inputs = _distribute_input_columns(columns, model.inputs, header, hint)
    _check_kept_columns(kept, inputs, header)
    if not labelled:
        return ColumnAssignment(inputs, kept=kept, padding=tuple(padding))
    return ColumnAssignment(inputs, _distribute_target_columns(targets, model, header), weight, padding=tuple(padding))


def infer_feature_names(layout: CsvLayout, model: ModelInfo, options: ReadOptions) -> list[str] | None:
    """Return the header cells of the input columns, or None if they cannot identify the inputs in other files."""
    if not layout.column_names or any(compute_row_size(spec) is None for spec in model.inputs):
        return None  # a fixed list would drop the columns of a longer sequence
    columns = chain(*assign_csv_columns(layout, model, options, labelled=False).inputs)
    names = [layout.column_names[index] for index in columns]
    return None if any(map(_is_unnamed, names)) or len(set(map(normalize_name, names))) < len(names) else names


def list_legacy_input_columns(layout: CsvLayout, model: ModelInfo, options: ReadOptions) -> tuple[str, ...]:
    """Return the `columns` option that selects the same inputs as release 0.1.0, which dropped surplus text columns."""
    with suppress(InputError):
        assign_csv_columns(layout, model, options, labelled=False)
        return options.columns
    if all(spec.dtype != "string" for spec in model.inputs):
        names = [name or str(index + 1) for index, name in enumerate(layout.column_names or [""] * layout.column_count)]
        text_names = tuple(name for index, name in enumerate(names) if index not in layout.numeric_columns)
        with suppress(InputError):  # the reader reports it
            assignment = assign_csv_columns(layout, model, replace(options, keep=text_names), labelled=False)
            return tuple(names[index] for index in chain(*assignment.inputs))
    return options.columns


def assign_named_tensors(fields: NameIndex, model: ModelInfo, options: ReadOptions, labelled: bool) -> ColumnAssignment:
    """Assign the fields of a JSON record or an npz archive, which are unordered and each hold a full tensor."""
    has_one_input = len(model.inputs) == 1
    aliases = ("inputs", "instances", "x") if has_one_input else ()
    indices = [fields.find_index(spec.name, f"x{position}", *aliases) for position, spec in enumerate(model.inputs)]
    feature_names = get_feature_names(model)
    has_all_features = all(fields.find_index(name) is not None for name in feature_names)
    if has_one_input and list(fields.names) == ["arr_0"] and not options.columns:  # numpy.savez's default name
        inputs = [[0]]
    elif options.columns or (feature_names and (has_all_features or None in indices)):
        features = _resolve_feature_columns(fields, model, options)
        if len(features) == len(model.inputs):
            inputs = [[index] for index in features]
        else:
            inputs = _distribute_input_columns(features, model.inputs, fields, _get_feature_count_hint(options))
    else:
        inputs = [[index] for index in indices if index is not None]
        if len(inputs) < len(indices):
            raise InputError(
                f'missing input "{model.inputs[indices.index(None)].name}": the data has {format_list(fields.names)}; '
                "name a field after the input, or list the input fields in the columns option"
            )
    if not labelled:
        kept = _find_kept_columns(fields, options)
        _check_kept_columns(kept, inputs, fields)
        return ColumnAssignment(inputs, kept=kept)
    targets = _find_target_columns(fields, model, options, allow_y_names=True)
    weight = _find_weight_column(fields, model, options)
    return ColumnAssignment(inputs, _distribute_target_columns(targets, model, fields), weight)


def _find_named_input_columns(header: NameIndex, model: ModelInfo, options: ReadOptions) -> list[list[int]] | None:
    """Return the columns of each input by their names, or None if columns are to be assigned in file order."""
    if not options.columns:
        feature_names = get_feature_names(model) if header.names else []
        if all(header.find_index(name) is None for name in feature_names):
            inputs = _find_columns_by_input_name(header, model.inputs)
            if inputs or not feature_names:
                return inputs
    columns = _resolve_feature_columns(header, model, options)
    return _distribute_input_columns(columns, model.inputs, header, _get_feature_count_hint(options))


def _resolve_feature_columns(header: NameIndex, model: ModelInfo, options: ReadOptions) -> list[int]:
    """Return the indices of `options.columns`, or else of the model's feature_names, which are never positions."""
    if options.columns:
        return [header.resolve_name(name) for name in options.columns]
    feature_names = get_feature_names(model)
    if missing_names := [name for name in feature_names if header.find_index(name) is None]:
        raise InputError(
            f"missing {format_list(missing_names)} of the model's feature_names: the data has "
            f"{format_list(header.names)}; rename them, or list the input columns in the columns option"
        )
    return [header.resolve_name(name) for name in feature_names]


def _get_feature_count_hint(options: ReadOptions) -> str:
    return "correct the columns option" if options.columns else "correct feature_names, or set the columns option"


def _find_kept_columns(header: NameIndex, options: ReadOptions) -> tuple[int, ...]:
    try:
        return tuple(dict.fromkeys(map(header.resolve_name, options.keep)))
    except InputError as error:
        raise InputError(f"keep: {error}") from None


def _check_kept_columns(kept: Sequence[int], inputs: list[list[int]], header: NameIndex) -> None:
    if kept and (shared := sorted(set(kept).intersection(chain(*inputs)))):
        raise InputError(f"keep: expected columns that are not inputs of the model, got {header.format_names(shared)}")


def _collect_input_names(model: ModelInfo, options: ReadOptions) -> set[str]:
    """Return the normalized names of inputs, which are never taken as targets or weights by default."""
    names = [*(spec.name for spec in model.inputs), *(options.columns or get_feature_names(model))]
    return set(map(normalize_name, names))


def _find_weight_column(header: NameIndex, model: ModelInfo, options: ReadOptions) -> int | None:
    if options.weight:
        return header.resolve_name(options.weight)
    is_input = DEFAULT_WEIGHT_NAME in _collect_input_names(model, options)
    return None if is_input else header.find_index(DEFAULT_WEIGHT_NAME)


def _find_target_columns(
    header: NameIndex, model: ModelInfo, options: ReadOptions, *, allow_y_names: bool = False
) -> list[int]:
    """Return the columns of `options.target`, or else one per output by its default names, or else none.

    With `allow_y_names`, the default names include y, y0, y1 and so on.
    """
    if options.target:
        return [header.resolve_name(name) for name in options.target]
    input_names = _collect_input_names(model, options)
    indices = []
    for position, spec in enumerate(model.outputs):
        candidates = [f"targets.{spec.name}", spec.name]
        if allow_y_names:
            candidates.append(f"y{position}")
        if len(model.outputs) == 1:
            candidates += DEFAULT_TARGET_NAMES
            if allow_y_names:
                candidates.append("y")
        indices.append(header.find_index(*(name for name in candidates if normalize_name(name) not in input_names)))
    return [] if None in indices else [index for index in indices if index is not None]


def _find_columns_by_input_name(header: NameIndex, specs: Sequence[TensorSpec]) -> list[list[int]] | None:
    """Return the columns named after each input, or None if columns are to be assigned in file order."""
    inputs = []
    for spec in specs:
        row_size = compute_row_size(spec)
        index = header.find_index(spec.name)
        columns = [index] if index is not None and row_size in (1, None) else header.find_numbered_columns(spec.name)
        if not columns or row_size not in (None, len(columns)):
            if len(specs) == 1 or not header.names:
                return None
            expected = quote_value(spec.name) if row_size == 1 else f'"{spec.name}_0", "{spec.name}_1" and so on'
            raise InputError(
                f'input "{spec.name}" {format_spec_shape(spec)}: expected a column {expected}, '
                f"got {format_list(header.names)}; rename them, or list them in input order in the columns option"
            )
        inputs.append(columns)
    return inputs


def _is_unnamed(column_name: str) -> bool:
    return not column_name or column_name.startswith("Unnamed: ")


def _find_padding_columns(layout: CsvLayout) -> list[int]:
    """Return the columns with neither a name nor a sampled value. Without a header, only the last one qualifies."""
    if layout.column_names:
        return [index for index in sorted(layout.empty_columns) if _is_unnamed(layout.column_names[index])]
    last_index = layout.column_count - 1
    return [last_index] if last_index and last_index in layout.empty_columns else []


def _partition_columns(columns: list[int], specs: Sequence[TensorSpec]) -> list[list[int]] | None:
    """Split `columns` by the row sizes of `specs`, or return None. One spec of variable size takes the surplus."""
    row_sizes = [compute_row_size(spec) for spec in specs]
    surplus = len(columns) - sum(size for size in row_sizes if size is not None)
    variable_count = row_sizes.count(None)
    if not ((surplus == 0 and variable_count == 0) or (surplus > 0 and variable_count == 1)):
        return None
    remaining = iter(columns)
    return [[next(remaining) for _ in range(surplus if size is None else size)] for size in row_sizes]


def _distribute_input_columns(
    columns: list[int], specs: Sequence[TensorSpec], header: NameIndex, hint: str
) -> list[list[int]]:
    if partition := _partition_columns(columns, specs):
        return partition
    expected = " and ".join(
        f'{compute_row_size(spec) or "one or more"} for "{spec.name}" {format_spec_shape(spec)}' for spec in specs
    )
    received = str(len(columns))
    if columns:
        received += f" ({'' if header.names else 'positions '}{header.format_names(columns)})"
    raise InputError(f"wrong number of input columns: expected {expected}, got {received}; {hint}")


def _distribute_target_columns(columns: list[int], model: ModelInfo, header: NameIndex) -> list[list[int]]:
    if not columns:
        choices = f"one of {format_list(header.names)}" if header.names else "its position from 1 (there is no header)"
        raise InputError(f"cannot determine the target column; set target to {choices}")
    if len(model.outputs) == 1:
        return [columns]
    if len(columns) == len(model.outputs):
        return [[index] for index in columns]
    if (partition := _partition_columns(columns, model.outputs)) is None:
        output_names = format_list([spec.name for spec in model.outputs])
        raise InputError(f"expected a target for each output of {output_names}, in that order, got {len(columns)}")
    return partition
