"""Compares layerserve with its peers on 1, 2, 4... cores, up to those of the machine.

The contenders are pinned to the cores of a row. In the engine table, each has one thread per core. In the HTTP table,
the peers have one worker per core, and layerserve has 1, 2, 4... workers. wrk is pinned to the remaining cores, so that
table ends at half of the machine's cores.
"""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks import engine, http
from benchmarks.contenders import LAYERSERVE, create_comparison_parser, select_contenders
from benchmarks.engine_worker import PEER_LOADERS
from benchmarks.models import HTTP_MODELS, MAIN_MODELS, build_missing_models
from benchmarks.tables import ComparisonTable, format_duration, format_rate

HTTP_TURN_SECONDS = 2


def list_physical_cores() -> list[int]:
    """Return one logical processor of each physical core in the affinity mask: hyperthreads share the FMA units."""
    cores_by_siblings: dict[str, int] = {}
    for core in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        cores_by_siblings.setdefault(siblings, core)
    return list(cores_by_siblings.values())


def list_powers_of_two(maximum: int) -> list[int]:
    return [2**exponent for exponent in range(maximum.bit_length())]


def compare_engines(cores: Sequence[int], options: argparse.Namespace) -> None:
    contenders = select_contenders(options, list(PEER_LOADERS))
    case_columns = ["Model", "Batch", "Cores", "Speedup over one core"]
    table = ComparisonTable(case_columns, contenders, lambda rate: format_duration(1 / rate))
    for model_name, batch_size in itertools.product(options.models, options.batch_sizes):
        for core_count in list_powers_of_two(len(cores)):
            os.sched_setaffinity(0, cores[:core_count])  # child processes inherit the mask
            rates = engine.measure_call_rates(contenders, model_name, core_count, batch_size, options)
            if core_count == 1:
                single_core_rate = rates[LAYERSERVE]
            table.add_row([model_name, batch_size, core_count, f"{rates[LAYERSERVE] / single_core_rate:.2f}x"], rates)
    table.print_summary()


def compare_servers(cores: Sequence[int], options: argparse.Namespace) -> None:
    contenders = select_contenders(options, list(http.PEER_COMMANDS))
    http_options = argparse.Namespace(connections=options.connections, turns=options.turns, seconds=HTTP_TURN_SECONDS)
    table = ComparisonTable(["Requests per second", "Cores", "--workers", "Connections"], contenders, format_rate)
    for model_name, core_count in itertools.product(options.http_models, list_powers_of_two(len(cores) // 2)):
        os.sched_setaffinity(0, cores[:core_count])
        for worker_count in list_powers_of_two(core_count):
            worker_counts = {contender: core_count if contender.is_peer else worker_count for contender in contenders}
            results = http.measure_request_rates(worker_counts, model_name, http_options, load_cores=cores[core_count:])
            for connection_count, rates in results:
                table.add_row([model_name, core_count, worker_count, connection_count], rates)
    table.print_summary()


def main() -> None:
    parser = create_comparison_parser(__doc__, MAIN_MODELS, turn_count=3)
    engine.add_turn_options(parser)
    parser.add_argument("--http-models", nargs="*", default=HTTP_MODELS, metavar="NAME", help="default: %(default)s")
    parser.add_argument("--connections", type=int, nargs="+", default=[64, 1], help="default: %(default)s")
    options = parser.parse_args()
    build_missing_models(*options.models, *options.http_models)

    cores = list_physical_cores()
    print(f"{len(cores)} physical core(s), of {len(os.sched_getaffinity(0))} logical processor(s)", flush=True)
    compare_engines(cores, options)
    compare_servers(cores, options)


if __name__ == "__main__":
    main()
