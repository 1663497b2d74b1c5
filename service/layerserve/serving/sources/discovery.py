"""Discovery of the models and versions under the PATH arguments of `layerserve serve`."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from layerserve.errors import FilesChangedError, InputError, LayerserveError, ModelError, NotFoundError
from layerserve.formats import find_model_files
from layerserve.serving.storage.names import check_model_name, is_model_name
from layerserve.serving.storage.records import VersionRecord

_SINGLE_FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".zip", ".pb")
_MODEL_FILE_SUFFIXES = (*_SINGLE_FILE_SUFFIXES, ".json", ".pbtxt")
_GENERIC_FILE_NAMES = ("model.json", "saved_model.pb", "saved_model.pbtxt")  # the directory names such a model
_TOPOLOGY_FILE_NAMES = (*_GENERIC_FILE_NAMES, "config.json")
_SPARSE_FILE_TIMEOUT_SECONDS = 60  # a complete file can also have holes, if the file system compresses zeros


@dataclass(frozen=True)
class WatchedPath:
    """One PATH or NAME=PATH argument."""

    path: Path
    name: str | None

    @staticmethod
    def parse_argument(argument: str) -> "WatchedPath":
        name, separator, path = argument.partition("=")
        if not separator or "/" in name or Path(argument).exists():
            return WatchedPath(Path(argument).expanduser().absolute(), None)
        check_model_name(name)
        return WatchedPath(Path(path).expanduser().absolute(), name)

    def find_models(self) -> dict[str, dict[int, Path]]:
        """Return the path of each version, by model name and version number."""
        model_paths = self.list_model_paths()
        if model_paths is None:
            return {self.name or get_model_name(self.path): find_versions(self.path)}
        models = [(get_model_name(path), find_versions(path)) for path in model_paths]
        return {name: versions for name, versions in models if versions and is_model_name(name)}

    def find_model_configs(self) -> list[Path]:
        """Return the files in `path` that are named like TensorFlow Serving's models.config."""
        return sorted(self.path.glob("model*.conf*"))

    def is_single_model(self) -> bool:
        return self.list_model_paths() is None

    def list_model_paths(self) -> list[Path] | None:
        """Return the entries of a directory of models that are or can become models, or None for a single model."""
        if self.name or not self.path.is_dir() or _find_version_directories(self.path):
            return None
        entries = _list_visible_entries(self.path)
        model_files = [entry for entry in entries if entry.suffix.lower() in _MODEL_FILE_SUFFIXES and entry.is_file()]
        single_file_models = [path for path in model_files if path.suffix.lower() in _SINGLE_FILE_SUFFIXES]
        directories = [entry for entry in entries if entry.is_dir() or not entry.exists()]  # or dangling links
        if any(path.name.lower() in _TOPOLOGY_FILE_NAMES for path in model_files):
            return None
        if model_files and len(single_file_models) <= 1 and not any(map(find_versions, directories)):
            return None
        return [*single_file_models, *directories]


@dataclass(frozen=True)
class PathVersion:
    """The files of a watched version at the time of one scan."""

    path: Path | None  # None if only the backup in the store remains
    record: VersionRecord  # staged unless the gate has approved it
    key: tuple[str, int] = ("", 0)  # the model name and version number, so identical files get distinct bundle ids
    error: str = ""

    @staticmethod
    def scan_path(path: Path, name: str, number: int) -> "PathVersion":
        key = name, number
        return PathVersion(path, _build_version_record(path, key), key)

    def has_metadata_file(self) -> bool:
        with contextlib.suppress(LayerserveError), self.open_files() as files:
            return any(Path(name).name == "metadata.json" for name in files)
        return False

    def replace_staged(self, staged: bool) -> "PathVersion":
        return replace(self, record=self.record.model_copy(update={"staged": staged}))

    @contextlib.contextmanager
    def open_files(self) -> Iterator[dict[str, Path]]:
        """Yield the version's files by name.

        Raises FilesChangedError, in place of any other error, if they differ from the scan before or after the block.
        """
        path = self._get_unchanged_path()
        try:
            yield find_model_files(path)
        except OSError as error:
            raise ModelError(f"the version's files cannot be read: {error.strerror}") from None
        finally:
            self._get_unchanged_path()

    def _get_unchanged_path(self) -> Path:
        with contextlib.suppress(OSError):
            if self.path and _build_version_record(self.path, self.key).bundle == self.record.bundle:
                return self.path
        raise FilesChangedError


def check_paths(arguments: Sequence[str]) -> None:
    """Check that each PATH argument exists, and that the model names are valid and distinct."""
    names: set[str] = set()
    for watched_path in map(WatchedPath.parse_argument, arguments):
        if not watched_path.path.exists():
            raise NotFoundError(f"no such file or directory: {watched_path.path}")
        for name in watched_path.find_models():
            check_model_name(name)
            if name in names:
                raise InputError(f"two PATHs contain a model named {name!r}; rename one of them with NAME=PATH")
            names.add(name)


def has_recent_sparse_file(version: PathVersion) -> bool:
    """Return whether a copy may be incomplete: some tools set a file's size first, and the rest reads as zeros."""
    with contextlib.suppress(LayerserveError), version.open_files() as files:
        for path in files.values():
            with path.open("rb", buffering=0) as stream:
                stat = path.stat()
                is_recent = 0 <= time.time() - stat.st_mtime < _SPARSE_FILE_TIMEOUT_SECONDS
                if is_recent and stat.st_size > 0 and stream.seek(0, os.SEEK_HOLE) < stat.st_size:
                    return True
    return False


def _build_version_record(path: Path, key: tuple[str, int]) -> VersionRecord:
    """Return a record whose bundle id is a digest of the files' names, sizes and times, so any write changes it."""
    try:
        files = find_model_files(path)
    except (LayerserveError, OSError):
        files = {path.name: path}  # the load reports the error
    stats = {name: file_path.stat() for name, file_path in sorted(files.items())}
    # Retrained weights have the same size, and a copy tool can preserve the mtime, but not the ctime.
    fingerprint = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return VersionRecord(
        bundle=hashlib.sha256(ascii((key, fingerprint)).encode()).hexdigest()[:32],
        origin="path",
        created=datetime.fromtimestamp(max((stat.st_mtime for stat in stats.values()), default=0), UTC),
        bytes=sum(stat.st_size for stat in stats.values()),
    )


def get_model_name(path: Path) -> str:
    path = Path(os.path.normpath(path))
    if path.name.lower() in _GENERIC_FILE_NAMES:
        return path.parent.name
    return path.name if path.is_dir() else path.stem


def find_versions(path: Path) -> dict[int, Path]:
    """Return the versions of the model at `path` by number. A model with no version directories is version 1."""
    if not path.is_dir():
        return {1: path} if path.exists() else {}
    if version_directories := _find_version_directories(path):
        return version_directories
    has_model_files = any(entry.suffix.lower() in _MODEL_FILE_SUFFIXES for entry in _list_visible_entries(path))
    return {1: path} if has_model_files else {}


def _find_version_directories(directory: Path) -> dict[int, Path]:
    return {
        int(entry.name): entry
        for entry in _list_visible_entries(directory)
        if entry.name.isascii() and entry.name.isdigit() and entry.is_dir()
    }


def _list_visible_entries(directory: Path) -> list[Path]:
    try:
        return sorted((entry for entry in directory.iterdir() if not entry.name.startswith(".")), key=str)
    except PermissionError:  # such as a volume's lost+found
        return []
