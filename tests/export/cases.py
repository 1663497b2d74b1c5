"""Export cases: a model with its inputs and expected outputs, under an id that expected_rejections.json uses."""

from typing import NamedTuple

from layerserve.formats import read_model
from layerserve.model import Model
from tests.conformance import EXTERNAL_CASES, FIXTURE_CASES, get_tolerance
from tests.fixtures import get_fixture_case

TARGETS = ("tfjs", "keras")
# Published models, which have a "source", are too slow for the test suite. The in_frameworks command covers them.
SMALL_CASES = [case for case in FIXTURE_CASES + EXTERNAL_CASES if "source" not in case.metadata]
# Each of these fixtures has one output for each of many TensorFlow ops.
KERAS2_OP_FIXTURES = ("keras2-op-reductions", "keras2-op-shapes", "keras2-op-networks", "keras2-op-graph-nodes")


class ExportCase(NamedTuple):
    id: str
    model: Model
    inputs: list
    outputs: list
    tolerance: float
    description: str = ""  # identifies the layers in a failure report, if `id` does not


def load_export_case(case):
    model = Model(read_model(case.files), threads=1)
    return ExportCase(
        f"{case.directory.parent.name}/{case.name}", model, case.inputs, case.outputs, get_tolerance(case)
    )


def iter_export_cases(cases):
    """Yield an ExportCase for each of the conformance `cases` whose model is loadable."""
    return (load_export_case(case) for case in cases if "refuse" not in case.metadata)


def iter_single_op_cases(fixture_name):
    """Yield the fixture's model cut at each of its output layers, with the expected values of that layer's outputs."""
    case = get_fixture_case(fixture_name)
    full_model = load_export_case(case).model
    inputs_by_name = dict(zip(case.metadata["inputs"], case.inputs, strict=True))
    outputs_by_layer = {}
    for ref, expected in zip(full_model.spec.network.outputs.values(), case.outputs, strict=True):
        outputs_by_layer.setdefault(ref.layer, {})[ref.index] = expected
    for layer_name, outputs_by_index in outputs_by_layer.items():
        model = full_model.copy()
        model.cut(layer_name)
        inputs = [inputs_by_name[input_spec.name] for input_spec in model.inputs]
        outputs = [outputs_by_index[index] for index in range(len(model.outputs))]
        yield ExportCase(f"ops/{fixture_name}/{layer_name}", model, inputs, outputs, 1e-4)
