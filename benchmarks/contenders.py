"""The contenders of a comparison (this checkout, a baseline checkout and the peers), and the options that select them.

Code that runs layerserve for a comparison uses only its public interface, so that any release can be the baseline.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import PEER_PYTHON

LAYERSERVE = "layerserve"
SAVED_MODEL = "SavedModel"  # this checkout, on the SavedModel of a model
BASELINE = "baseline"
ABSOLUTE_TOLERANCE = 1e-3  # between a contender's outputs and Keras's


@dataclass(frozen=True)
class Contender:
    name: str
    python: Path

    @property
    def is_peer(self) -> bool:
        return self.name not in (LAYERSERVE, SAVED_MODEL, BASELINE)

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables of the contender's processes."""
        variables = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        if self.name not in (LAYERSERVE, SAVED_MODEL):
            variables.pop("PYTHONPATH", None)  # it could make the baseline import this checkout
        return variables


THIS_CHECKOUT = Contender(LAYERSERVE, Path(sys.executable))


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_models_option(parser: argparse.ArgumentParser, default_names: Sequence[str]) -> None:
    parser.add_argument("--models", nargs="+", default=default_names, metavar="NAME", help="default: %(default)s")


def create_comparison_parser(
    description: str | None, model_names: Sequence[str], turn_count: int
) -> argparse.ArgumentParser:
    """Return a parser for the options that all comparisons share, with `model_names` and `turn_count` as defaults."""
    parser = create_parser(description)
    add_models_option(parser, model_names)
    parser.add_argument("--turns", type=int, default=turn_count, help="per contender; default: %(default)s")
    parser.add_argument("--baseline-python", type=Path, metavar="PATH", help="the interpreter of another checkout")
    parser.add_argument("--no-peers", action="store_true", help="run only layerserve and the baseline")
    return parser


def select_contenders(options: argparse.Namespace, peer_names: Sequence[str]) -> list[Contender]:
    """Return the contenders that the options of `create_comparison_parser` select, with this checkout first."""
    contenders = [THIS_CHECKOUT]
    if options.baseline_python:
        # Resolving the symbolic link would leave the virtual environment.
        contenders.append(Contender(BASELINE, options.baseline_python.absolute()))
        for contender in contenders:
            print(f"{contender.name}: {_find_package_directory(contender)}", flush=True)
    if not options.no_peers:
        contenders += [create_peer(name) for name in peer_names]
    return contenders


def create_peer(name: str) -> Contender:
    """Return a contender that runs in the peer environment. Exit if that is not installed."""
    if not PEER_PYTHON.exists():
        sys.exit(f"the peer environment's interpreter {PEER_PYTHON} does not exist; run `make benchmark` to install it")
    return Contender(name, PEER_PYTHON)


def _find_package_directory(contender: Contender) -> str:
    if not contender.python.exists():
        sys.exit(f"--baseline-python: {contender.python} does not exist")
    command = [contender.python, "-c", "import layerserve; print(layerserve.__path__[0])"]
    return subprocess.check_output(command, env=contender.environment, text=True).strip()
