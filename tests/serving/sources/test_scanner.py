"""Incremental scans: they agree with full scans, and their work per poll is bounded."""

import os
import random
import shutil
import stat
from unittest.mock import Mock

import pytest

from layerserve.serving.sources import scanner
from layerserve.serving.sources.discovery import PathVersion, WatchedPath
from layerserve.serving.sources.scanner import PathScanner
from tests.serving.calls import write_files

FILES = {"model.json": b"{}", "weights.bin": b"0"}


@pytest.fixture(autouse=True)
def treat_files_as_old(monkeypatch):
    """Otherwise every model would be scanned in full, whatever its probes show."""
    monkeypatch.setattr(scanner, "_TIMESTAMP_RESOLUTION_SECONDS", 0)


def scan_in_full(watched_path):
    return {
        name: {number: PathVersion.scan_path(path, name, number) for number, path in versions.items()}
        for name, versions in watched_path.find_models().items()
    }


def test_scanner_with_thousand_models_does_bounded_work_and_detects_changes(tmp_path, monkeypatch):
    for index in range(1000):
        write_files(tmp_path / f"m{index}/1", FILES)
    path_scanner = PathScanner([WatchedPath(tmp_path, None)])
    first_scan = path_scanner.scan_paths()
    assert len(first_scan) == 1000
    with monkeypatch.context() as patch:
        spies = {name: Mock(wraps=getattr(os, name)) for name in ("stat", "listdir", "scandir")}
        for name, spy in spies.items():
            patch.setattr(os, name, spy)
        assert path_scanner.scan_paths() is first_scan
    assert spies["stat"].call_count <= 2600
    assert spies["listdir"].call_count + spies["scandir"].call_count <= 160

    write_files(tmp_path / "m500/2", FILES)
    write_files(tmp_path / "new/1", FILES)
    shutil.rmtree(tmp_path / "m7")
    for name in ("m0", "m600", "m999"):
        (tmp_path / name / "1/weights.bin").write_bytes(b"1")
    scan = path_scanner.scan_paths()
    assert (sorted(scan["m500"]), "new" in scan, "m7" in scan) == ([1, 2], True, False)
    scan = path_scanner.scan_paths()
    assert {name for name in scan if scan[name] is not first_scan.get(name)} == {"m0", "m500", "m600", "m999", "new"}


@pytest.mark.parametrize("has_directory_times", [True, False])
def test_scanner_after_random_changes_equals_full_scan(tmp_path, monkeypatch, has_directory_times):
    if not has_directory_times:  # as on the FUSE driver of an object store
        real_stat = os.stat

        def stat_without_directory_times(path, **options):
            return real_stat("/" if stat.S_ISDIR(real_stat(path, **options).st_mode) else path, **options)

        monkeypatch.setattr(os, "stat", stat_without_directory_times)
    generator = random.Random(0)
    write_files(tmp_path / "fixed/1", FILES)
    names = ["a/1/model.json", "a/1/shards/w.bin", "a/2/m.h5", "b/model.json", "b/3/m.h5", "c.keras", "labels.txt"]
    watched_path = WatchedPath(tmp_path, None)
    path_scanner = PathScanner([watched_path])
    for step in range(150):
        path = tmp_path / generator.choice(names)
        action = generator.choice(["write", "write", "unlink", "mkdir", "rmtree"])
        if action == "write":
            write_files(path.parent, {path.name: bytes(step)})
        elif action == "unlink":
            path.unlink(missing_ok=True)
        elif action == "mkdir":
            path.parent.mkdir(parents=True, exist_ok=True)
        elif path.parent != tmp_path:
            shutil.rmtree(path.parent, ignore_errors=True)
        for _ in range(3):  # the last scan leaves no model stale
            assert path_scanner.scan_paths() == scan_in_full(watched_path), (step, action, path)


def test_scanner_detects_swap_of_kubernetes_data_link(tmp_path):
    write_files(tmp_path / "..a", FILES)
    write_files(tmp_path / "..b", FILES | {"weights.bin": b"new"})
    (tmp_path / "..data").symlink_to("..a")
    for name in FILES:
        (tmp_path / name).symlink_to(f"..data/{name}")
    watched_path = WatchedPath(tmp_path, "m")
    path_scanner = PathScanner([watched_path])
    first_scan = path_scanner.scan_paths()
    (tmp_path / "..data_tmp").symlink_to("..b")
    (tmp_path / "..data_tmp").replace(tmp_path / "..data")
    assert first_scan != path_scanner.scan_paths() == scan_in_full(watched_path)
