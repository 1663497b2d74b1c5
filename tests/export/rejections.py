"""The exports that are expected to be rejected. Every other export must succeed.

expected_rejections.json maps each target and case id to the causes of the rejection, and each cause to the classes of
the layers that the error names. After an intended change, update the file and review its diff:

    python -m tests.export.rejections

The entries of external cases are updated only if those cases are available (see tests.conformance).
"""

import itertools
import json
import re
from pathlib import Path

from layerserve.errors import UnsupportedError
from tests.export.cases import KERAS2_OP_FIXTURES, SMALL_CASES, TARGETS, iter_export_cases, iter_single_op_cases
from tests.export.random_models import iter_random_cases

EXPECTED_REJECTIONS_PATH = Path(__file__).with_name("expected_rejections.json")
EXPECTED_REJECTIONS = json.loads(EXPECTED_REJECTIONS_PATH.read_text())

# The name of each cause, by the pattern of its full text in an error. A name may refer to groups of the pattern.
CAUSES_BY_PATTERN = {
    r"the target has no equivalent layer": "no layer",
    r"the target has no equivalent op": "no op",
    r"the target has no op nodes, and no equivalent layer": "no op nodes",
    r"the target has no activation (\w+).*": r"activation=\1",
    r"the target does not (?:reliably )?support (\w+=\w+)": r"\1",
    r"the target does not support string inputs": "string input",
    r"the target does not support a masked input for this layer": "masked input",
    r"the target does not support the call argument (.+)": r"call argument \1",
    r"the target supports one positional call argument, got \d+": "positional arguments",
    r"the target supports an input rank of at most \d+, got (\d+)": r"rank \1",
    r"the target supports a single axis, got .+": "multiple axes",
    r"the target computes correct outputs only for the last axis, got .+": "inner axis",
    r"the target can scale only the last axis of a float32 input": "scale is not per channel",
    r"the target samples pixels differently for (interpolation=\w+)": r"\1",
    r"the target pads incorrectly for padding=same if a stride exceeds the window": "stride exceeds window",
    r"the target requires constant sizes and bounds, got tensors": "tensor-valued config",
    r"the arguments cannot be converted to keras\.ops\.\w+": "op arguments",
    r"quantized weights cannot be exported": "quantized",
    r"the target treats masked steps differently": "mask semantics",
    r"its input has no mask, and the target would apply the mask of an earlier layer": "stale mask",
    r"the target uses one tensor for the output and the state, .+": "output aliases state",
    r"the target computes different outputs without (.+)": r"outputs differ without \1",
    r"the target computes different outputs": "outputs differ",
}


def parse_rejection(message):
    """Return the sorted layer classes by cause in the `message` of an export error.

    The key "unlisted" has the count of the layers that a long message omits.
    """
    prefix, _, details = message.partition(": ")
    assert prefix.startswith("the model cannot be exported to"), message
    classes_by_cause = {}
    unlisted = {}
    for detail in details.split("; "):
        if match := re.fullmatch(r"and (\d+) more", detail):
            unlisted = {"unlisted": int(match[1])}
            continue
        match = re.fullmatch(r'layer "[^"]+" \((?P<class_name>[^)]+)\): (?P<reason>.+)', detail)
        assert match, f"expected the error to name a layer and a reason, got {message!r}"
        classes_by_cause.setdefault(get_cause(match["reason"]), set()).add(match["class_name"])
    return {cause: sorted(classes) for cause, classes in sorted(classes_by_cause.items())} | unlisted


def get_cause(reason):
    """Return the name of `reason` in CAUSES_BY_PATTERN, or `reason` itself if no pattern matches."""
    for pattern, cause in CAUSES_BY_PATTERN.items():
        if match := re.fullmatch(pattern, reason):
            return match.expand(cause)
    return reason


def try_export(model, target):
    """Return the exported files and None, or None and the parsed rejection."""
    try:
        return model.export(target), None
    except UnsupportedError as error:
        return None, parse_rejection(str(error))


def select_expected_rejections(target, case_ids):
    return {
        case_id: EXPECTED_REJECTIONS[target][case_id] for case_id in case_ids if case_id in EXPECTED_REJECTIONS[target]
    }


def update_expected_rejections():
    """Rewrite expected_rejections.json from the current exports, with one line for each case."""
    rejections = {target: dict(EXPECTED_REJECTIONS[target]) for target in TARGETS}
    model_cases = itertools.chain(iter_export_cases(SMALL_CASES), iter_random_cases())
    op_cases = itertools.chain.from_iterable(map(iter_single_op_cases, KERAS2_OP_FIXTURES))
    for cases, targets in ((model_cases, TARGETS), (op_cases, ["keras"])):
        for case in cases:
            for target in targets:
                _, rejections[target][case.id] = try_export(case.model, target)
    sections = []
    for target, causes_by_id in rejections.items():
        lines = [f'    "{case_id}": {json.dumps(causes)}' for case_id, causes in sorted(causes_by_id.items()) if causes]
        sections.append(f'  "{target}": {{\n' + ",\n".join(lines) + "\n  }")
    EXPECTED_REJECTIONS_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    update_expected_rejections()
