import os

import numpy as np
import pytest

from layerserve.jit import compiler
from layerserve.jit.cache import DiskCache, _get_cache_directories
from layerserve.kernels import elementwise
from layerserve.serving.processes.kernel_compiler import KernelCompiler


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_kernel_compiler_missing_kernel_compiles_in_child_only_with_writable_cache(
    monkeypatch, tmp_path, is_cache_writable
):
    monkeypatch.setenv("LAYERSERVE_KERNEL_CACHE", str(tmp_path) if is_cache_writable else f"{os.devnull}/kernels")
    locally_compiled_names = []
    monkeypatch.setattr(DiskCache, "save_overload", lambda self, *_: locally_compiled_names.append(self.name))
    kernel = compiler.Kernel(elementwise.fill_runs.function, elementwise.fill_runs.name)
    kernel_compiler = KernelCompiler()
    kernel_compiler.install_hook()
    try:
        assert kernel.address
        assert (compiler.CompiledFunction.fill_cache is not None) == is_cache_writable
    finally:
        kernel_compiler.remove_hook()
        kernel_compiler.fork_server.close()
    assert locally_compiled_names == ([] if is_cache_writable else [kernel.name])


@pytest.mark.usefixtures("server")  # it fills the shared kernel cache
def test_server_batch_kernel_not_cached_compiles_it_before_readiness(start_server, tmp_path):
    cache_directory = tmp_path / "kernels"
    cache_directory.mkdir()
    for name, path in {path.name: path for root in _get_cache_directories() for path in root.glob("*")}.items():
        if "_tile-" not in name:
            (cache_directory / name).symlink_to(path)
    server = start_server(env={"LAYERSERVE_KERNEL_CACHE": str(cache_directory)})
    cached_paths = set(cache_directory.iterdir())
    assert any("_tile-" in path.name for path in cached_paths)
    row_shape = server.client.get("/v2/models/digits").json()["inputs"][0]["shape"][1:]
    for row_count in (2, 1000):
        body = {"instances": np.zeros((row_count, *row_shape)).tolist()}
        assert server.client.post("/v1/models/digits:predict", json=body).status_code == 200
    assert set(cache_directory.iterdir()) == cached_paths
