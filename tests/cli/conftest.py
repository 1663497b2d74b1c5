import json
from types import SimpleNamespace

import pytest

from layerserve.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """A function that runs `layerserve` in this process and asserts its exit `status`.

    The working directory holds the files of `layerserve example`.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
            exit_code = 0
        except SystemExit as error:
            exit_code = error.code
        stdout, stderr = capfd.readouterr()
        assert exit_code == status, stderr
        if status != 0:
            assert stderr.startswith("error: ")
            assert stderr.count("\n") == 1
        document = json.loads(stdout) if "--json" in arguments and status == 0 else None
        return SimpleNamespace(out=stdout, err=stderr, json=document)

    run_command("example")
    return run_command
