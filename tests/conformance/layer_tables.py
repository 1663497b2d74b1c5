"""Write docs/layers.md's tables from the code: python -m tests.conformance.layer_tables"""

import json
from collections import defaultdict
from pathlib import Path

from layerserve.formats.keras.dialects import normalize_class_name
from layerserve.formats.keras.preprocessing_dialects import UNSUPPORTED_TFJS_LAYERS
from layerserve.layers.activations import ACTIVATIONS
from layerserve.layers.registry import LAYER_DEFINITIONS, UNSUPPORTED_LAYERS
from tests.fixtures import CENSUS

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"
MARK = "<!-- Generated from here on by `python -m tests.conformance.layer_tables`. -->\n"
OP_PREFIXES = {"keras.ops.": "Keras 3", "tf.raw_ops.": "Keras 2, TensorFlowOpLayer", "tf.": "Keras 2, TFOpLambda"}


def census():
    """Each framework's classes, under the names that they have here."""
    return {
        framework: set(map(normalize_class_name, names)) for framework, names in json.loads(CENSUS.read_text()).items()
    }


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.lower(), name)))


def built_in():
    """Other tests define layers of their own."""
    return {
        name: entry.function
        for name, entry in LAYER_DEFINITIONS.items()
        if entry.function.__module__.startswith("layerserve.")
    }


def served(framework, classes):
    return (classes & LAYER_DEFINITIONS.keys()) - set(UNSUPPORTED_TFJS_LAYERS if framework.startswith("tfjs") else ())


def tables():
    families, ops, refusals = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, function in built_in().items():
        if prefix := next((prefix for prefix in OP_PREFIXES if name.startswith(prefix)), None):
            ops[prefix].append(name.removeprefix(prefix).removeprefix("compat.v1."))
        else:
            families[
                function.__module__.removeprefix("layerserve.layers.").replace(".", ": ").replace("_", " ")
            ].append(name)
    for name, reason in UNSUPPORTED_LAYERS.items():
        refusals[reason.partition(". ")[0]].append(name)
    counts = [(name, len(classes), len(served(name, classes))) for name, classes in census().items()]
    sections = {
        "Coverage": table(
            ["Package", "Classes", "Served", "Refused"],
            [[name, str(total), str(known), str(total - known)] for name, total, known in counts],
        ),
        "Layers": table(
            ["Family", "Classes"], [[family.capitalize(), listed(families[family])] for family in sorted(families)]
        ),
        "Activations": listed(ACTIVATIONS),
        "Op nodes": table(
            ["Written by", "Ops"],
            [[f"{writer} (`{prefix}*`)", listed(ops[prefix])] for prefix, writer in OP_PREFIXES.items()],
        ),
        "Refused": table(["Classes", "Reason"], [[listed(refusals[reason]), reason] for reason in sorted(refusals)]),
    }
    return "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


def current_page():
    return PAGE.read_text().partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(current_page())
