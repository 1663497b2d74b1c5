"""The disk cache of compiled code, with one file per function.

numba's own cache misses edits to helpers in other files, never hits for closures, and lets two processes swap the
variants of a function. Here a file name hashes everything that the code depends on, and files are written atomically.
"""

import hashlib
import logging
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from layerserve.jit import target

logger = logging.getLogger("layerserve.kernels")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# LLVM aborts the process if an allocation fails, so it runs only if this much memory can be mapped.
_LOAD_HEADROOM_BYTES = 16 * 2**20
_COMPILE_HEADROOM_BYTES = 96 * 2**20

# Loads from the disk cache that run before any compilation, which would block them with numba's lock for seconds.
deferred_loads: set[Callable[[], object]] = set()


def _check_available_memory(size_bytes: int, kernel_name: str) -> None:
    try:
        mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(f"kernel {kernel_name} needs {size_bytes:,} bytes of free memory") from None


def _get_cache_directories() -> list[Path]:
    search_path = os.environ.get("LAYERSERVE_KERNEL_CACHE")
    if search_path:
        return [Path(directory) for directory in search_path.split(os.pathsep) if directory]
    return [platformdirs.user_cache_path("layerserve") / "kernels"]


@cache
def _compute_source_digest(directory: Path) -> str:
    """Return a hash of the names and contents of all Python files in `directory` and below it.

    Raises OSError if one is unreadable or there are none, as in a zip import: all versions would then share one hash.
    """
    paths = sorted(directory.rglob("*.py"))
    if not paths:
        raise FileNotFoundError(f"no Python source files in {directory}")
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.relative_to(directory).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class DiskCache:
    """The cache of one compiled function, with the interface that numba expects.

    The key covers every source file of this package and of `source_directory`, which holds the function. An
    import-linter contract keeps compiled code from importing anything else.
    """

    def __init__(self, source_directory: Path, name: str) -> None:
        self.source_directory = source_directory
        self.name = name

    def _compute_file_name(self, signature: Any) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        sources = _compute_source_digest(Path(__file__).parent), _compute_source_digest(self.source_directory)
        key = versions, target.TARGET_ID, target.LANES, sources, str(signature)
        return f"{self.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}"

    def has_overload(self, signature: Any) -> bool:
        try:
            file_name = self._compute_file_name(signature)
        except OSError:
            return False
        return any(os.access(directory / file_name, os.R_OK) for directory in _get_cache_directories())

    def load_overload(self, signature: Any, context: Any) -> Any:
        _check_available_memory(_LOAD_HEADROOM_BYTES, self.name)
        for directory in _get_cache_directories():
            try:
                contents = (directory / self._compute_file_name(signature)).read_bytes()
            except OSError:
                continue
            checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:  # a power failure can leave a partially written file
                rtsys.initialize(context)  # code that takes arrays links to numba's runtime
                return CompileResult._rebuild(context, *pickle.loads(payload))
        while deferred_loads:
            deferred_loads.pop()()
        _check_available_memory(_COMPILE_HEADROOM_BYTES, self.name)
        logger.info("compiling kernel %s (once on this machine)", self.name)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            file_name = self._compute_file_name(signature)
        except OSError as error:
            logger.warning("cannot compute the cache key of kernel %s, so every start recompiles: %s", self.name, error)
            return
        payload = numba.core.serialize.dumps(result._reduce())
        for directory in _get_cache_directories():
            try:
                directory.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
                    temporary_path = Path(temporary_directory, file_name)
                    temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
                    temporary_path.replace(directory / file_name)
            except OSError:
                continue
            return
        logger.warning("no kernel cache directory is writable, so every start recompiles; set LAYERSERVE_KERNEL_CACHE")
