"""Behavior that needs a separate process: the kernel cache, forking, and idle worker threads."""

import os
import subprocess
import sys

import pytest

SETUP_SCRIPT = """
import logging, os, time
import numpy as np
from layerserve import graph as g
from layerserve.engine import Engine

logging.basicConfig(level=logging.INFO)
x = g.placeholder((1000, 500))
executable = Engine(2).compile_graph(g.Graph([x], [g.reduce_sum(x, 1)]))

def check_output():
    assert (executable.run([np.ones(x.shape, "f")])[0] == 500).all()

check_output()
"""


def run_script(script="", **environment):
    """Run SETUP_SCRIPT and `script` in a new interpreter, and return its stderr."""
    result = subprocess.run(
        [sys.executable, "-c", SETUP_SCRIPT + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_kernel_cache_second_process_compiles_only_corrupt_entries(tmp_path):
    cache_directory = tmp_path / "cache"
    regular_file = tmp_path / "file"
    regular_file.touch()
    cache_path = os.pathsep.join(map(str, (regular_file / "unwritable", cache_directory)))
    assert "compiling kernel reduce_rows_sum" in run_script(LAYERSERVE_KERNEL_CACHE=cache_path)
    assert "compiling" not in run_script(LAYERSERVE_KERNEL_CACHE=cache_path)
    (entry,) = cache_directory.glob("reduce_rows_sum*")
    entry.write_bytes(entry.read_bytes()[:500])
    assert run_script(LAYERSERVE_KERNEL_CACHE=cache_path).count("compiling") == 1


def test_thread_pool_idle_workers_sleep_and_restart_after_fork():
    script = """
time.sleep(0.5)
start_cpu_time = time.process_time()
time.sleep(0.5)
assert time.process_time() - start_cpu_time < 0.05
if hasattr(os, "fork"):
    if os.fork() == 0:
        check_output()
        os._exit(0)
    assert os.wait()[1] == 0
"""
    assert "Traceback" not in run_script(script, OPENBLAS_NUM_THREADS="1")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform has no fork")
def test_fork_while_threads_hold_locks_child_plans_and_runs():
    script = """
import signal, threading
from numba.core.compiler_lock import global_compiler_lock

parent_pid = os.getpid()
barrier = threading.Barrier(3)

class BlockingOutputs:  # blocks inside a cached property of Graph, inside the planning of a shape
    def __iter__(self):
        barrier.wait()
        threading.Event().wait()

def build_graph(shapes):
    x = g.placeholder(shapes[0])
    graph = g.Graph([x], [g.softmax(x)])
    if os.getpid() == parent_pid:
        graph.outputs = BlockingOutputs()
    return graph

def hold_compiler_lock():
    with global_compiler_lock:
        barrier.wait()
        time.sleep(0.2)

runner = Engine(2).create_runner(build_graph)
inputs = [np.ones((1, 4), "f")]
threading.Thread(target=runner.run, args=(inputs,), daemon=True).start()
threading.Thread(target=hold_compiler_lock).start()
barrier.wait()
if os.fork() == 0:
    signal.alarm(60)
    check_output()
    os._exit(0 if (runner.run(inputs)[0] == 0.25).all() else 1)
assert os.wait()[1] == 0
"""
    assert "Traceback" not in run_script(script)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and /proc")
def test_address_space_exhausted_raises_memory_error_and_recovers():
    script = """
import resource, threading, pytest

def run_graph(thread_count, function):
    y = function(g.softmax(g.broadcast(g.reduce_sum(x, 1)[:, None], (1000, 20_000)) * x[:, :1]))
    return Engine(thread_count).compile_graph(g.Graph([x], [g.reduce_sum(y, 1)])).run([np.ones(x.shape, "f")])[0]

expected = run_graph(2, g.softmax)
from layerserve.engine.workspaces import workspace_pool
workspace_pool.free_idle_workspaces(2**40)
threading.stack_size(2**25)
with open("/proc/self/statm") as file:
    resource.setrlimit(resource.RLIMIT_AS, (int(file.read().split()[0]) * resource.getpagesize() + 2**23, -1))
for function, message in ((g.softmax, "cannot map"), (g.tanh, "kernel microkernel_tanh_float")):
    with pytest.raises(MemoryError, match=message):
        run_graph(3, function)  # the workers of this new pool cannot start
resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
assert (run_graph(3, g.softmax) == expected).all()
"""
    assert "Traceback" not in run_script(script)
