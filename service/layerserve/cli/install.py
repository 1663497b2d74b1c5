"""`layerserve example` and `layerserve compile-kernels`: commands that set up an installation."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from layerserve.cli.options import OUTPUT_PATH, enable_compilation_logging
from layerserve.cli.terminal import print_text
from layerserve.examples import DIGITS_FILES

X86_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "generic")


@click.command(short_help="Copy the digits model and its samples.")
@click.argument("directory", type=OUTPUT_PATH, default=".")
def example(directory: Path) -> None:
    """Copy the bundled model `digits` and its held-out samples into DIRECTORY, by default the current one."""
    sources = [path for path in sorted(DIGITS_FILES.rglob("*.*")) if path.suffix not in (".py", ".pyc", ".md")]
    contents_by_path = {directory / source.relative_to(DIGITS_FILES): source.read_bytes() for source in sources}
    for path, content in contents_by_path.items():
        if path.exists() and path.read_bytes() != content:
            raise click.ClickException(f"{path} exists; choose another directory")
    for path, content in contents_by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        print_text(str(path))


@click.command("compile-kernels", short_help="Compile every kernel ahead of its first use.")
@click.argument("levels", metavar="[LEVEL]...", nargs=-1, type=click.Choice(X86_LEVELS))
@click.option("--portable", is_flag=True, help="Compile for the common processor levels, not for this processor.")
def compile_kernels(levels: tuple[str, ...], portable: bool) -> None:
    """Fill the kernel cache, so that loading a model compiles nothing.

    Kernels for a LEVEL (x86-64-v4, x86-64-v3, x86-64-v2 or generic) are used where LAYERSERVE_CPU_LEVEL is that
    level, or `auto`. LAYERSERVE_KERNEL_CACHE sets the cache directory.
    """
    from layerserve import engine
    from layerserve.utils.system import get_available_core_count

    if portable and not levels:
        levels = X86_LEVELS if platform.machine().lower() in ("x86_64", "amd64") else ("generic",)
    if not levels:
        from layerserve.data import json_codec
        from layerserve.data.images import resizing
        from layerserve.data.readers import csv_files

        enable_compilation_logging()
        engine.compile_all_kernels()
        json_codec.warm_json_parser()
        csv_files.warm_csv_parser()
        resizing.warm_image_resizing()
        return

    def compile_level(level: str) -> int:
        """Compile for `level` in a child process, since numba fixes its target at import. Return the exit code."""
        environment = {name: value for name, value in os.environ.items() if "COMPILE_KERNELS" not in name}
        command = [sys.executable, "-m", "layerserve", "compile-kernels"]
        return subprocess.run(command, env=environment | {"LAYERSERVE_CPU_LEVEL": level}, check=False).returncode

    with ThreadPoolExecutor(get_available_core_count()) as pool:
        exit_codes = list(pool.map(compile_level, levels))
    if failed_levels := [level for level, exit_code in zip(levels, exit_codes, strict=True) if exit_code != 0]:
        raise click.ClickException(f"compilation failed for {', '.join(failed_levels)}")
