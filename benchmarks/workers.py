"""Runs a contender in a worker process that measures one turn on request.

The worker prints an empty line when it is ready for a turn, waits for a line on its standard input, runs the turn and
prints the measurement. It is idle between turns.
"""

import json
import os
import subprocess
import sys
from typing import Any, Self

from benchmarks import REPOSITORY_ROOT
from benchmarks.contenders import Contender

SPIN_WAIT_SECONDS = 0.05  # a thread pool keeps spinning for up to this long after its turn


class WorkerExitedError(RuntimeError):
    pass


class WorkerProcess:
    """The parent's handle on `python -m module_name`, which receives `arguments` through a ParentConnection."""

    def __init__(self, contender: Contender, module_name: str, **arguments: Any) -> None:
        self.contender = contender
        self._process = subprocess.Popen(
            [contender.python, "-m", module_name, json.dumps(arguments, default=str)],
            cwd=REPOSITORY_ROOT,
            env=contender.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self) -> None:
        """Raise WorkerExitedError if the worker exits instead."""
        self._read_line()

    def run_turn(self) -> float:
        print(file=self._process.stdin, flush=True)
        measurement = float(self._read_line())
        self.wait_until_ready()
        return measurement

    def _read_line(self) -> str:
        if line := self._process.stdout.readline():
            return line
        raise WorkerExitedError(f"the worker for {self.contender.name} exited with status {self._process.wait()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


class ParentConnection:
    """The worker's end of the protocol. It redirects all other output to standard error."""

    def __init__(self) -> None:
        self.arguments = json.loads(sys.argv[1])
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def wait_for_turn(self) -> None:
        """Block until the parent requests a turn. Exit if the parent has exited."""
        print(file=self._output, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    def send_measurement(self, value: float) -> None:
        print(value, file=self._output, flush=True)
