"""A model reader that runs in a child process, because a corrupt file can crash or hang the HDF5 library."""

import contextlib
import math
import resource
from collections.abc import Callable, Mapping
from pathlib import Path

from layerserve import formats
from layerserve.errors import ModelError
from layerserve.serving.processes.fork_server import ChildDiedError, ForkServer
from layerserve.serving.settings import GIB, Settings
from layerserve.spec import ModelSpec
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.working_memory import require_working_bytes

# The CPU limit grows with the file size, so a small file that makes the HDF5 library loop does not occupy a core for
# the full `read_timeout`. A valid file needs at most a tenth of the limit, even a zip with a 1000:1 compression ratio.
_MIN_CPU_SECONDS = 4
_BYTES_PER_CPU_SECOND = 20_000


class IsolatedReader:
    def __init__(self, settings: Settings) -> None:
        self.fork_server = ForkServer(__name__, "h5py")
        self._settings = settings

    def read_model(self, files: Mapping[str, Path], *, is_stored: bool = False) -> ModelSpec:
        """Return the model in `files`. Raises ModelError if they are invalid, or if the child crashes or times out."""
        timeout = self._settings.read_timeout
        max_bytes = self._settings.max_model_bytes
        arguments = files, max_bytes, timeout, is_stored
        # For the file and the weights in the child, and the weights here. The child's actual use may raise it.
        estimated_bytes = min(3 * sum(path.stat().st_size for path in files.values()), memory_budget.limit_bytes // 2)
        require_working_bytes(estimated_bytes, "reading the model")
        try:
            with (
                self.fork_server.run_child(_read_with_limits, *arguments, timeout=timeout) as child,
                child.count_memory("reading the model", timeout / 2, estimated_bytes),
            ):
                spec: ModelSpec = list(child).pop()
        except ChildDiedError as error:
            raise ModelError(f"the model's files are probably corrupt: reading failed because {error}") from None
        return spec


def _read_with_limits(
    report: Callable[[ModelSpec], None],
    files: Mapping[str, Path],
    max_bytes: int,
    timeout_seconds: float,
    is_stored: bool,
) -> None:
    _reduce_resource_limit(resource.RLIMIT_CORE, 0)
    cpu_seconds = _MIN_CPU_SECONDS + sum(path.stat().st_size for path in files.values()) / _BYTES_PER_CPU_SECOND
    _reduce_resource_limit(resource.RLIMIT_CPU, math.ceil(min(timeout_seconds + 1, cpu_seconds)))
    # Three copies: the file, its decompressed members and the decoded weights.
    _reduce_resource_limit(resource.RLIMIT_DATA, 3 * max_bytes + GIB)
    report(formats.read_model(files, limits=formats.LoadLimits(max_bytes=max_bytes), is_stored=is_stored))


def _reduce_resource_limit(resource_id: int, limit: int) -> None:
    with contextlib.suppress(ValueError):  # the hard limit is already lower
        resource.setrlimit(resource_id, (limit, limit))
