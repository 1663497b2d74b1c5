"""The benchmark suites. Run one with `make benchmark SUITE=NAME`; docs/benchmarks.md lists them with their results."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = REPOSITORY_ROOT / "build" / "benchmarks"
PEER_PYTHON = BUILD_DIRECTORY / "venv" / "bin" / "python"  # has the packages of requirements.txt
