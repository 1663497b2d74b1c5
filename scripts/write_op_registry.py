"""Write formats/tensorflow/op_registry.json from the op definitions of the installed TensorFlow.

Saved graphs omit the attributes that have their default values, and their functions refer to outputs by name.
"""

import json
import re
import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

PACKAGE_PARENT = Path(__file__).resolve().parents[1] / "service"
FUSED_OPS = ["_FusedConv2D", "_FusedMatMul", "_FusedDepthwiseConv2dNative", "_FusedBatchNormEx"]
# Ops for training, input pipelines and accelerators.
EXCLUDED_PATTERN = re.compile(
    "Dataset|Iterator|TPU|Xla|Grad|Apply|Quantized|BoostedTrees|Collective|Nccl|Queue|Reader|Summary|Accumulat|Cudnn|"
    "Debug|Sampler|Stage|Barrier|Sdca|SparseMatrix|SparseCore|feed|^(Ordered)?Map|Stats|BackpropFilter"
)


def decode_default(value):
    kind = value.WhichOneof("value")
    if kind == "list":
        return [decode_item(field.name, item) for field, items in value.list.ListFields() for item in items]
    return decode_item(kind, getattr(value, kind))


def decode_item(kind, item):
    if kind == "s":
        return item.decode()
    if kind == "type":
        return tf.as_dtype(item).name if item else None
    # A default shape has an unknown rank, and a default function or tensor is empty.
    return item if kind in ("i", "f", "b") else None


def describe_op(definition):
    """Return the defaults, and the outputs unless there is exactly one. A list of outputs names its size attribute."""
    entry = {}
    attributes = [attribute for attribute in definition.attr if attribute.HasField("default_value")]
    if attributes:
        entry["defaults"] = {attribute.name: decode_default(attribute.default_value) for attribute in attributes}
    outputs = {output.name: output.number_attr or output.type_list_attr for output in definition.output_arg}
    if list(outputs.values()) != [""]:
        entry["outputs"] = outputs
    return entry


def main():
    names = [name for name in dir(tf.raw_ops) if name[0].isupper() and not EXCLUDED_PATTERN.search(name)]
    definitions = filter(None, map(op_def_registry.get, names + FUSED_OPS))
    entries = {definition.name: describe_op(definition) for definition in definitions}
    entries["FusedDepthwiseConv2dNative"] = entries["_FusedDepthwiseConv2dNative"]  # tfjs's name for it
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items() if entry]
    path = PACKAGE_PARENT / "layerserve/formats/tensorflow/op_registry.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"wrote {len(lines)} ops of TensorFlow {tf.__version__}", file=sys.stderr)


if __name__ == "__main__":
    main()
