"""Model files on disk, in memory or in a zip archive. A file name is a lookup key, never a path to open."""

import io
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from layerserve.errors import LayerserveError, ModelError
from layerserve.formats.containers.limits import LimitTracker

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HEADER_BYTES = 256
# Allows a zip archive that contains a .keras file, which is a zip archive too.
MAX_ARCHIVE_DEPTH = 2
_ZIP_ENCRYPTED_FLAG = 1
READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


class MissingFilesError(ModelError):
    """A model refers to files that are absent. `file_names` are relative to the directory of its main file."""

    def __init__(self, message: str, file_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.file_names = file_names


@dataclass(frozen=True)
class ModelFile:
    name: str
    size_bytes: int
    open_stream: Callable[[], IO[bytes]]
    tracker: LimitTracker

    @property
    def base_name(self) -> str:
        return posixpath.basename(self.name)

    @property
    def directory(self) -> str:
        """The prefix of `name` before `base_name`: empty, or ending in a slash."""
        return self.name.removesuffix(self.base_name)

    @cached_property
    def header(self) -> bytes:
        return self._read_prefix(min(self.size_bytes, HEADER_BYTES))

    @property
    def is_hdf5(self) -> bool:
        return self.header.startswith(HDF5_SIGNATURE)

    @property
    def is_zip(self) -> bool:
        return self.header.startswith(b"PK\x03\x04")

    def reject_lfs_pointer(self) -> None:
        """Raise ModelError if the file is a Git LFS pointer."""
        if self.header.startswith(b"version https://git-lfs"):
            raise ModelError(
                f'"{self.name}" is a Git LFS pointer, not the file content. '
                "Fetch the content with `git lfs pull`, or download the raw file"
            )

    def read_bytes(self) -> bytes:
        """Return the content, and add its size to `tracker`."""
        self.reject_lfs_pointer()
        self.tracker.add_file(self.name, self.size_bytes)
        return self._read_prefix(self.size_bytes)

    def _read_prefix(self, size_bytes: int) -> bytes:
        # Reading at most the declared size bounds decompression when an archive understates the size of a member.
        with convert_read_errors(self.name), self.open_stream() as stream:
            return stream.read(size_bytes)


@contextmanager
def convert_read_errors(file_name: str) -> Iterator[None]:
    """Raise ModelError for the exceptions of an unreadable file or a corrupt archive member."""
    try:
        yield
    except READ_ERRORS as error:
        raise ModelError(f'"{file_name}" cannot be read: {getattr(error, "strerror", None) or error}') from None


def normalize_file_name(name: str) -> str:
    """Return `name` as a normalized relative path with forward slashes."""
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def collect_files(
    sources: Mapping[str, bytes | Path], tracker: LimitTracker, exit_stack: ExitStack
) -> tuple[dict[str, ModelFile], list[LayerserveError]]:
    """Return `sources` by normalized name, with each archive replaced by its members as "archive.zip/member".

    The members are readable until `exit_stack` closes. An unreadable archive may be a side file, so its error is
    returned, unless it is a .keras file.
    """
    tracker.add_entries(len(sources))
    source_files = (
        ModelFile(normalize_file_name(name), source.stat().st_size, partial(_open_binary_file, source), tracker)
        if isinstance(source, Path)
        else ModelFile(normalize_file_name(name), len(source), partial(io.BytesIO, source), tracker)
        for name, source in sources.items()
    )
    errors: list[LayerserveError] = []
    files = (file for source_file in source_files for file in _expand_archives(source_file, 0, errors, exit_stack))
    return {file.name: file for file in files}, errors


def _open_binary_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def _expand_archives(
    file: ModelFile, depth: int, errors: list[LayerserveError], exit_stack: ExitStack
) -> Iterator[ModelFile]:
    """Yield `file`, or its members if it is a zip archive. The metadata files of macOS are skipped."""
    if file.base_name.startswith("._") or "__MACOSX" in file.name.split("/"):
        return
    if depth == MAX_ARCHIVE_DEPTH or file.name.endswith(".npz") or not file.is_zip:
        yield file
        return
    # A nested archive is read into memory, because each seek in an archive member would decompress it again.
    stream = io.BytesIO(file.read_bytes()) if depth > 0 else exit_stack.enter_context(file.open_stream())
    try:
        members = _list_archive_members(file, stream)
    except ModelError as error:
        if file.name.lower().endswith(".keras"):
            raise
        errors.append(error)
        return
    for member in members:
        yield from _expand_archives(member, depth + 1, errors, exit_stack)


def _list_archive_members(file: ModelFile, stream: IO[bytes]) -> list[ModelFile]:
    try:
        archive = zipfile.ZipFile(stream)
    except READ_ERRORS as error:
        raise ModelError(f'"{file.name}" is a corrupt or incomplete zip archive: {error}') from None
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    file.tracker.add_entries(len(entries))
    members = []
    for entry in entries:
        # Python decompresses the other methods with no bound on the output size.
        is_supported_method = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_supported_method or entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise ModelError(
                f'"{file.name}" is encrypted or uses an unsupported compression method. '
                "Create the archive with deflate and without encryption"
            )
        name = f"{file.name}/{normalize_file_name(entry.filename)}"
        members.append(ModelFile(name, entry.file_size, partial(archive.open, entry), file.tracker))
    return members
