"""The models and versions that a PATH argument names."""

import pytest

from layerserve.errors import InputError, NotFoundError
from layerserve.serving.sources.discovery import WatchedPath, check_paths
from tests.serving.calls import write_files


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        (["a.keras"], "a.keras", {"a": [1]}),
        (["a/model.json", "a/w.bin"], "a/model.json", {"a": [1]}),
        (["a/model.json", "a/w.bin"], "a", {"a": [1]}),
        (["a/arch.json", "a/weights.h5"], "a", {"a": [1]}),
        (["a/1/m.h5", "a/007/m.h5", "a/tmp-8/m.h5"], "a", {"a": [1, 7]}),
        (["all/a/2/m.h5", "all/b/m.keras", "all/notes/x.txt", "all/.git/x.json"], "all", {"a": [2], "b": [1]}),
        (["all/a.keras", "all/B.H5", "all/README.md"], "all", {"a": [1], "B": [1]}),
        (["x=y/m.h5"], "x=y", {"x=y": [1]}),
        (["a/3/m.h5"], "other=a", {"other": [3]}),
    ],
)
def test_watched_path_finds_models_and_versions(tmp_path, monkeypatch, files, path, expected):
    for file in files:
        write_files((tmp_path / file).parent, {(tmp_path / file).name: b""})
    monkeypatch.chdir(tmp_path)
    assert {
        name: sorted(versions) for name, versions in WatchedPath.parse_argument(path).find_models().items()
    } == expected


def test_check_paths_missing_or_duplicate_model_raises(tmp_path):
    write_files(tmp_path, {"m.h5": b"", "m.keras": b""})
    with pytest.raises(NotFoundError):
        check_paths([str(tmp_path / "absent")])
    with pytest.raises(InputError, match="NAME=PATH"):
        check_paths([str(tmp_path / "m.h5"), str(tmp_path / "m.keras")])
