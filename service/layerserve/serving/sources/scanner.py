"""Incremental scans of the watched PATHs, at a bounded cost per poll.

A full scan of a model costs a hundred times as much as a `stat`, so a model is scanned again only after a probe of its
files has changed. File events are not used, because network and container volumes do not deliver them.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from layerserve.errors import LayerserveError
from layerserve.formats import find_model_files
from layerserve.serving.sources.discovery import PathVersion, WatchedPath, find_versions, get_model_name
from layerserve.serving.storage.names import is_model_name

ScanResult = dict[str, dict[int, PathVersion]]  # by model name and version number

# The coarsest timestamp resolution. A write this soon after the previous one may leave the timestamps unchanged.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def _read_status(path: str) -> tuple[int, int, int] | None:
    try:
        stat = os.stat(path)  # noqa: PTH116  # pathlib is slower
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _read_listing(path: str) -> tuple[str, ...] | None:
    try:
        return tuple(os.listdir(path))  # noqa: PTH208
    except OSError:
        return None


@dataclass(frozen=True, eq=False)
class _ProbeKind:
    read_value: Callable[[str], object]
    max_count_per_poll: int  # more probes than this take turns


# Together these limits take about 10 ms. A directory's timestamps reveal a new entry at a third of the cost of a
# listing, but NFS caches them, and the FUSE drivers of object stores never update them.
_MODEL_STATUS = _ProbeKind(_read_status, 1024)
_MODEL_LISTING = _ProbeKind(_read_listing, 100)
_CONTENT_STATUS = _ProbeKind(_read_status, 1536)
_CONTENT_LISTING = _ProbeKind(_read_listing, 50)
_ROOT_LISTING = _ProbeKind(_read_listing, 100)


@dataclass(eq=False)
class _Snapshot:
    """The probe values of a model or of a directory of models. Each is read before the data that it covers."""

    values: dict[_ProbeKind, dict[str, object]] = field(default_factory=dict)
    versions: dict[int, PathVersion] = field(default_factory=dict)
    is_stale: bool = False

    def add_probes(self, kind: _ProbeKind, paths: Iterable[str | Path]) -> None:
        values = self.values.setdefault(kind, {})
        for path in map(str, paths):
            if path not in values:
                values[path] = kind.read_value(path)

    def add_content_probes(self, version_path: Path) -> None:
        """Add the files of a version, and the directories in which a new file would be part of it."""
        if version_path.is_dir():
            self._add_directory_probes(version_path)
            for parent, directory_names, file_names in os.walk(version_path):
                directory_names[:] = [name for name in directory_names if not name.startswith(".")]
                for name in directory_names:
                    self._add_directory_probes(Path(parent, name))
                self.add_probes(_CONTENT_STATUS, (f"{parent}/{name}" for name in file_names if name[0] != "."))
            return
        self._add_directory_probes(version_path.parent)
        with contextlib.suppress(LayerserveError):  # the load reports the error
            for path in find_model_files(version_path).values():
                self._add_directory_probes(path.parent)
                self.add_probes(_CONTENT_STATUS, [path])

    def has_recent_write(self) -> bool:
        statuses = [*self.values.get(_MODEL_STATUS, {}).values(), *self.values.get(_CONTENT_STATUS, {}).values()]
        change_times = [status[-1] / 1e9 for status in statuses if isinstance(status, tuple)]
        return any(abs(time.time() - change_time) < _TIMESTAMP_RESOLUTION_SECONDS for change_time in change_times)

    def _add_directory_probes(self, directory: Path) -> None:
        self.add_probes(_CONTENT_STATUS, [directory])
        self.add_probes(_CONTENT_LISTING, [directory])


class _ProbeQueue:
    """The probes of one kind. Each poll continues after the last probe that the previous poll read."""

    def __init__(self, kind: _ProbeKind) -> None:
        self._kind = kind
        self._probes: list[tuple[str, object, _Snapshot]] = []
        self._next_index = 0

    def set_snapshots(self, snapshots: Iterable[_Snapshot]) -> None:
        self._probes = [
            (path, value, snapshot)
            for snapshot in snapshots
            for path, value in snapshot.values.get(self._kind, {}).items()
        ]

    def mark_stale_snapshots(self) -> None:
        read_value = self._kind.read_value
        probes = (self._probes[self._next_index :] + self._probes[: self._next_index])[: self._kind.max_count_per_poll]
        self._next_index = (self._next_index + len(probes)) % (len(self._probes) or 1)
        for path, value, snapshot in probes:
            if read_value(path) != value:
                snapshot.is_stale = True


class PathScanner:
    """Scans `paths`. Its methods block, and must not run concurrently."""

    def __init__(self, paths: list[WatchedPath]) -> None:
        self.scans_by_path: dict[WatchedPath, ScanResult] = {}
        # By the model's path. The key None is the directory of models itself.
        self._snapshots: dict[WatchedPath, dict[Path | None, _Snapshot]] = {
            path: {None: _Snapshot(is_stale=True)} for path in paths
        }
        kinds = _MODEL_STATUS, _MODEL_LISTING, _CONTENT_STATUS, _CONTENT_LISTING, _ROOT_LISTING
        self._queues = [_ProbeQueue(kind) for kind in kinds]
        self._result: ScanResult = {}

    def scan_paths(self) -> ScanResult:
        """Return the versions under all PATHs. If two have a model of the same name, the first has priority.

        The result, and each model's dict in it, is the same object as in the previous call unless it was scanned again.
        """
        for queue in self._queues:
            queue.mark_stale_snapshots()
        stale_paths = [
            path
            for path, snapshots in self._snapshots.items()
            if any(snapshot.is_stale for snapshot in snapshots.values())
        ]
        if stale_paths:
            for watched_path in stale_paths:
                with contextlib.suppress(OSError):  # the PATH changed during the scan, so the next poll repeats it
                    self._rescan_path(watched_path)
            for queue in self._queues:
                queue.set_snapshots(item for snapshots in self._snapshots.values() for item in snapshots.values())
            scans = [self.scans_by_path.get(path, {}) for path in reversed(self._snapshots)]
            self._result = {name: versions for scan in scans for name, versions in scan.items()}
        return self._result

    def _rescan_path(self, watched_path: WatchedPath) -> None:
        root = _Snapshot()
        root.add_probes(_ROOT_LISTING, [watched_path.path])
        model_paths = watched_path.list_model_paths()
        if model_paths is None:
            names = {watched_path.path: watched_path.name or get_model_name(watched_path.path)}
            snapshots: dict[Path | None, _Snapshot] = {}
        else:
            names = {path: name for path in model_paths if is_model_name(name := get_model_name(path))}
            snapshots = {None: root}
        scan: ScanResult = {}
        for path, name in names.items():
            snapshot = self._snapshots[watched_path].get(path)
            if snapshot is None or snapshot.is_stale:
                snapshot = _scan_model(path, name, snapshot)
            snapshots[path] = snapshot
            if snapshot.versions or model_paths is None:
                scan[name] = snapshot.versions
        self._snapshots[watched_path] = snapshots
        # An empty PATH is probably an unmounted volume, so its previous scan remains in effect.
        if any(scan.values()) or watched_path not in self.scans_by_path:
            self.scans_by_path[watched_path] = scan


def _scan_model(path: Path, name: str, previous: _Snapshot | None) -> _Snapshot:
    """Return the snapshot of the model at `path`. It is stale if its files may still be changing."""
    snapshot = _Snapshot()
    try:
        snapshot.add_probes(_MODEL_STATUS, [path])
        if path.is_dir():
            snapshot.add_probes(_MODEL_LISTING, [path])
        for number, version_path in find_versions(path).items():
            snapshot.add_content_probes(version_path)
            snapshot.versions[number] = PathVersion.scan_path(version_path, name, number)
    except OSError:  # files were added or removed during the scan
        return previous or _Snapshot(is_stale=True)
    # The comparison covers a file server whose clock differs from this machine's.
    snapshot.is_stale = snapshot.has_recent_write() or (previous is not None and previous.values != snapshot.values)
    return snapshot
