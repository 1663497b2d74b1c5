"""The disk cache never loads machine code that was compiled from other sources."""

import os
import subprocess
import sys
import zipfile

import pytest

KERNEL_SOURCE = """
from layerserve.jit.compiler import jit_dispatcher
{import_statement}

@jit_dispatcher
def add_offset(x):
    return x + {offset_expression}
"""
PROGRAM = """
import logging
from example.kernel import add_offset

logging.basicConfig(level=logging.INFO)
print(add_offset(10))
"""


@pytest.mark.parametrize(
    ("import_statement", "offset_expression"),
    [
        ("from example.nested import constants", "constants.OFFSET"),
        ("from .nested.constants import OFFSET", "OFFSET"),
    ],
)
def test_disk_cache_edited_dependency_recompiles(tmp_path, import_statement, offset_expression):
    (tmp_path / "example/nested").mkdir(parents=True)
    source = KERNEL_SOURCE.format(import_statement=import_statement, offset_expression=offset_expression)
    (tmp_path / "example/kernel.py").write_text(source)
    environment = os.environ | {"LAYERSERVE_KERNEL_CACHE": str(tmp_path / "cache")}

    def run_program(offset):
        (tmp_path / "example/nested/constants.py").write_text(f"OFFSET = {offset}\n")
        command = [sys.executable, "-B", "-c", PROGRAM]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return int(result.stdout), "compiling" in result.stderr

    assert run_program(1) == (11, True)
    assert run_program(1) == (11, False)
    assert run_program(2) == (12, True)


def test_disk_cache_zip_import_recompiles_and_warns(tmp_path):
    archive_path = tmp_path / "example.zip"
    environment = os.environ | {"LAYERSERVE_KERNEL_CACHE": str(tmp_path / "cache")}
    program = f"import sys; sys.path.insert(0, {str(archive_path)!r})" + PROGRAM
    for offset in (1, 2):
        with zipfile.ZipFile(archive_path, "w") as archive:
            archive.writestr("example/__init__.py", "")
            archive.writestr("example/kernel.py", KERNEL_SOURCE.format(import_statement="", offset_expression=offset))
        command = [sys.executable, "-c", program]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert int(result.stdout) == 10 + offset
        assert "cannot compute the cache key of kernel add_offset" in result.stderr


def test_precompile_cached_function_is_loaded_only_before_a_compilation(tmp_path):
    (tmp_path / "program.py").write_text("""
import logging, sys
from layerserve.jit.compiler import define_entry_point, jit_dispatcher, kernel

@kernel
def add_one(x: int) -> int:
    return x + 1

logging.basicConfig(level=logging.INFO)
functions = [add_one, define_entry_point(lambda x: x + 2, "int64(int64)", nogil=True)]
for function in functions:
    function.precompile()
print(*[function._compiled is not None for function in functions])
jit_dispatcher(lambda x: x)(eval(sys.argv[1]))
print(*[function._compiled is not None for function in functions])
""")
    environment = os.environ | {"LAYERSERVE_KERNEL_CACHE": str(tmp_path / "cache")}

    def run_program(argument):
        command = [sys.executable, "-B", "program.py", argument]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return result.stdout.split(), result.stderr.count("compiling")

    assert run_program("1") == (["True"] * 4, 3)
    assert run_program("1.5") == (["False", "False", "True", "True"], 1)
