"""Local directories in which bundles are written before they are stored."""

import secrets
import shutil
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from layerserve.errors import InputError, LimitError
from layerserve.serving.storage.base import translate_os_errors
from layerserve.serving.storage.names import choose_stored_file_name
from layerserve.serving.storage.records import BundleManifest, StoredFile
from layerserve.utils.formatting import format_repr

MAX_FILE_COUNT = 4000  # a model at the default size limit has 512 shards of tfjs's default size
MANIFEST_FILE = ".manifest.json"
_CHUNK_BYTES = 1 << 20


class StagingDirectory:
    """A bundle under construction, with at most `max_bytes` of files. Exiting the context removes the directory."""

    @translate_os_errors()
    def __init__(self, scratch_directory: Path, max_bytes: int) -> None:
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(6)}"
        self.path = scratch_directory / self.id
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._files: dict[str, StoredFile] = {}
        self._used_names: set[str] = set()
        self._current_file: tuple[StoredFile, BinaryIO] | None = None
        self.path.mkdir()

    @translate_os_errors()
    def open_file(self, name: str) -> None:
        """Close the current file, and create the file `name` for the following `write_chunk` calls."""
        self._close_file()
        if name in self._files:
            raise InputError(f"two files are named {format_repr(name)}; send one model per request")
        if len(self._files) == MAX_FILE_COUNT:
            raise LimitError(f"the file count exceeds the limit of {MAX_FILE_COUNT:,} files per model")
        stored_name = choose_stored_file_name(name, self._used_names)
        self._used_names.add(stored_name.lower())
        file = StoredFile(name=name, stored_as=stored_name, bytes=0, crc32=0)
        self._files[name] = file
        self._current_file = file, (self.path / stored_name).open("xb")

    def write_chunk(self, chunk: bytes | memoryview) -> None:
        assert self._current_file
        file, stream = self._current_file
        self.size_bytes += len(chunk)
        if self.size_bytes > self._max_bytes:
            raise LimitError(f"the files are larger than the limit of {self._max_bytes:,} bytes")
        with translate_os_errors():
            stream.write(chunk)
        file.bytes += len(chunk)
        file.crc32 = zlib.crc32(chunk, file.crc32)

    @translate_os_errors()
    def add_files(self, files: Mapping[str, bytes | Path]) -> None:
        for name, content in files.items():
            self.open_file(name)
            if isinstance(content, Path):
                with content.open("rb") as stream:
                    while chunk := stream.read(_CHUNK_BYTES):
                        self.write_chunk(chunk)
            else:
                self.write_chunk(content)

    @translate_os_errors()
    def get_files(self) -> dict[str, Path]:
        """Close the current file, and return the paths of all files by their original names."""
        self._close_file()
        return {name: self.path / file.stored_as for name, file in self._files.items()}

    @translate_os_errors()
    def write_manifest(self) -> None:
        self._close_file()
        manifest = BundleManifest(files=list(self._files.values()))
        (self.path / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1))

    @translate_os_errors()
    def remove_files(self) -> None:
        for path in self.get_files().values():
            path.unlink()
        self._files = {}
        self._used_names = set()
        self.size_bytes = 0

    def _close_file(self) -> None:
        if self._current_file:
            _, stream = self._current_file
            self._current_file = None
            stream.close()

    def __enter__(self) -> "StagingDirectory":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._close_file()
        except OSError:
            pass  # a full disk, which the preceding write has reported
        finally:
            shutil.rmtree(self.path, ignore_errors=True)


def is_file_intact(path: Path, file: StoredFile) -> bool:
    """Return whether `path` has the size and the CRC-32 of the manifest entry `file`."""
    if not path.is_file() or path.stat().st_size != file.bytes:
        return False
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum == file.crc32
