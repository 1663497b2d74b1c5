"""Prints results as Markdown tables, one row at a time."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from benchmarks.contenders import BASELINE, LAYERSERVE, Contender


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print("|---" + "|--:" * (len(column_names) - 1) + "|", flush=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_duration(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{seconds * 1e6:.3g} us"
    if seconds < 2:
        return f"{seconds * 1e3:.4g} ms"
    return f"{seconds:.1f} s"


def format_rate(per_second: float) -> str:
    return f"{per_second:,.1f}" if per_second < 100 else f"{per_second:,.0f}"


def format_megabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.0f} MB"


def print_speedups(title: str, speedups: Sequence[float]) -> None:
    print(
        f"\n{title}, {len(speedups)} row(s): geometric mean {statistics.geometric_mean(speedups):.2f}x, "
        f"minimum {min(speedups):.2f}x, maximum {max(speedups):.2f}x.",
        flush=True,
    )


class ComparisonTable:
    """Has a column for each contender, and for layerserve's speedup over the baseline and over the fastest peer."""

    def __init__(
        self, case_columns: Sequence[str], contenders: Sequence[Contender], format_cell: Callable[[float], str]
    ) -> None:
        """Print the header. `format_cell` formats a rate."""
        self._names = [contender.name for contender in contenders]
        self._format_cell = format_cell
        references = {
            "Speedup over the baseline": [name for name in self._names if name == BASELINE],
            "Speedup over the fastest peer": [contender.name for contender in contenders if contender.is_peer],
        }
        self._references = {column: names for column, names in references.items() if names}
        self._speedups: dict[str, list[float]] = {column: [] for column in self._references}
        print_header(*case_columns, *self._names, *self._references)

    def add_row(self, case_cells: Sequence[object], rates: Mapping[str, float]) -> None:
        """Print one case. `rates` has each contender's work per second; a contender without one gets a dash."""
        cells = [self._format_cell(rates[name]) if name in rates else "-" for name in self._names]
        for column, names in self._references.items():
            if reference_rates := [rates[name] for name in names if name in rates]:
                speedup = rates[LAYERSERVE] / max(reference_rates)
                self._speedups[column].append(speedup)
                cells.append(f"{speedup:.2f}x")
            else:
                cells.append("-")
        print_row(*case_cells, *cells)

    def print_summary(self) -> None:
        for column, speedups in self._speedups.items():
            if speedups:
                print_speedups(column, speedups)
