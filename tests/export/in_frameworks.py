"""Export cases, load each export in the real target framework, and compare its predictions with the expected outputs.

    python -m tests.export.in_frameworks {tfjs,keras} [CASE_DIRECTORY ...] [--python PYTHON_WITH_KERAS]

tfjs requires Node, with @tensorflow/tfjs on NODE_PATH. With no directory, all conformance cases run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from layerserve.errors import UnsupportedError
from tests.conformance import EXTERNAL_CASES, FIXTURE_CASES, assert_arrays_close
from tests.export.cases import TARGETS, iter_export_cases
from tests.export.random_models import iter_random_cases
from tests.fixtures import list_fixture_cases

SCRIPT_DIRECTORY = Path(__file__).parent


@dataclass
class ExportReport:
    """The ids of the cases whose predictions match, and the message of each rejected or failed case by id."""

    matched: list = field(default_factory=list)
    rejected: dict = field(default_factory=dict)
    failed: dict = field(default_factory=dict)


def check_exports(target, cases, output_directory, python=sys.executable):
    """Export `cases` to `output_directory`, run them in the framework `target`, and return an ExportReport."""
    report = ExportReport()
    cases_by_directory = {}
    for index, case in enumerate(cases):
        try:
            files = case.model.export(target)
        except UnsupportedError as error:
            report.rejected[case.id] = str(error)
            continue
        directory = output_directory / str(index)
        directory.mkdir()
        for name, content in files.items():
            (directory / name).write_bytes(content)
        (directory / "inputs.json").write_text(json.dumps([x.tolist() for x in case.inputs]))
        cases_by_directory[directory] = case._replace(model=None)  # frees the model's memory

    run_framework(target, cases_by_directory, python)
    for directory, case in cases_by_directory.items():
        try:
            assert_result_matches(json.loads((directory / "outputs.json").read_text()), case)
        except AssertionError as error:
            report.failed[case.id] = " ".join(f"{case.description} {error}".split())
        else:
            report.matched.append(case.id)
    return report


def run_framework(target, directories, python):
    """Write outputs.json in each of `directories`, with the predictions of the framework `target`."""
    if target == "tfjs":
        command = ["node", SCRIPT_DIRECTORY / "predict_in_tfjs.cjs"]
    else:
        command = [python, SCRIPT_DIRECTORY / "predict_in_keras.py"]
    # Without oneDNN, TensorFlow's CPU kernels lack some transposed convolutions, and misalign 3-D "same" padding.
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run(command, input="\n".join(map(str, directories)), text=True, check=True, env=environment)


def assert_result_matches(result, case):
    assert "error" not in result, result["error"]
    outputs = result["outputs"]
    assert len(outputs) == len(case.outputs), f"expected {len(case.outputs)} outputs, got {len(outputs)}"
    for index, (output, expected) in enumerate(zip(outputs, case.outputs, strict=True)):
        actual = np.array(output, float if expected.dtype.kind == "f" else None)
        assert_arrays_close(actual, expected, case.tolerance, f"output {index}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--match", default="", help="run only the cases whose name matches this regular expression")
    parser.add_argument("--random", type=int, metavar="COUNT", help="run random models instead of the cases")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.random:
        export_cases = iter_random_cases(options.random, options.seed)
    else:
        cases = [case for directory in options.directories for case in list_fixture_cases(directory)]
        cases = cases or FIXTURE_CASES + EXTERNAL_CASES
        export_cases = iter_export_cases(case for case in cases if re.search(options.match, case.name))
    with tempfile.TemporaryDirectory() as output_directory:
        report = check_exports(options.target, export_cases, Path(output_directory), options.python)
    for status, messages in (("rejected", report.rejected), ("FAILED", report.failed)):
        for case_id, message in messages.items():
            print(status, case_id, message)
    print(f"{len(report.matched)} matched, {len(report.rejected)} rejected, {len(report.failed)} failed")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
