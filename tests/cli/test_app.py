"""The command group: startup imports and error reporting."""

import subprocess
import sys

import pytest


def test_help_imports_no_heavy_modules():
    code = "import sys; from layerserve.cli import main; main(['fit', '--help']); print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--epochs" in process.stdout
    assert not {"numpy", "numba", "fastapi", "pydantic", "h5py", "httpx"} & set(process.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("summary nowhere.keras", 2, "does not exist"),
        ("summary seven.png", 1, "seven.png"),
        ("predict digits digits/labels.txt", 1, "labels.txt"),
        ("predict digits digits/digits.keras", 1, "cannot determine the format"),
        ("predict digits samples.csv -o samples.csv", 2, "also an input"),
        ("predict digits seven.png --scaling half", 1, "0..255"),
        ("evaluate digits request.json", 1, "set target"),
        ("evaluate digits samples.csv --target \x1b[2J", 1, r'no column "\x1b[2J"'),
        ("fit digits samples.csv -o out.h5", 2, ".keras"),
        ("edit digits out.keras --add {", 2, "invalid JSON"),
        ("summary digits --plugin absent_module", 2, "absent_module"),
        ("serve --memory-budget lots", 2, "such as 500MB"),
    ],
)
def test_main_invalid_arguments_print_one_error_line(cli, arguments, status, message):
    assert message in cli(*arguments.split(), status=status).err
