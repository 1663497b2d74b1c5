"""The graph readers: what a GraphSpec contains, and which graphs are rejected."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

from layerserve.errors import LimitError, ModelError
from layerserve.formats import LoadLimits, MissingFilesError, find_model_files, read_model
from layerserve.formats.snapshot import read_snapshot, write_snapshot
from layerserve.graph_spec import NodeOutput
from tests.formats.model_files import create_zip
from tests.formats.tensorflow.graph_files import (
    GRAPH_CASES,
    GRAPH_DIRECTORY,
    INDEX_NAME,
    SHARD_NAME,
    build_frozen_graph,
    edit_saved_model,
    read_graph_files,
)

PLACEHOLDER = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
PACKAGERS = {
    "zip": lambda files: {"body": create_zip({f"model/1/{name}": content for name, content in files.items()})},
    "base-names": lambda files: {name.rpartition("/")[2]: content for name, content in files.items()},
    "windows-paths": lambda files: {name.replace("/", "\\"): content for name, content in files.items()},
}


def build_constant(sizes, values):
    dimensions = " ".join(f"dim {{ size: {size} }}" for size in sizes)
    tensor = f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {dimensions} }} float_val: {values} }}"
    constant = f'node {{ name: "c" op: "Const" attr {{ key: "value" value {{ {tensor} }} }} }}'
    return build_frozen_graph(constant + 'node { name: "y" op: "Neg" input: "c" }')


def build_call_chain(depth, calls_per_function=1, last_op="Neg"):
    """Return a graph that calls f0, where each function calls the next one, and the last one has `last_op` nodes."""
    functions = []
    for index in range(depth):
        op = f"f{index + 1}" if index + 1 < depth else last_op
        sources = ["x", *(f"n{call}:y:0" for call in range(calls_per_function))]
        nodes = [
            f'node_def {{ name: "n{call}" op: "{op}" input: "{sources[call]}" }}' for call in range(calls_per_function)
        ]
        signature = f'signature {{ name: "f{index}" input_arg {{ name: "x" }} output_arg {{ name: "y" }} }}'
        functions.append(f'function {{ {signature} {" ".join(nodes)} ret {{ key: "y" value: "{sources[-1]}" }} }}')
    return build_frozen_graph(
        f'{PLACEHOLDER} node {{ name: "y" op: "f0" input: "x" }} library {{ {" ".join(functions)} }}'
    )


def edit_tfjs_graph(edit_document):
    files = read_graph_files("tfjs-quantized")
    edit_document(document := json.loads(files["graph.json"]))
    return files | {"graph.json": json.dumps(document).encode()}


def remove_file(case_name, file_name):
    return {name: content for name, content in read_graph_files(case_name).items() if name != file_name}


@pytest.mark.parametrize("case", GRAPH_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("packaging", PACKAGERS)
def test_read_model_any_packaging_returns_same_graph(case, packaging):
    spec = read_model(PACKAGERS[packaging](read_graph_files(case.name)))
    signature = next(iter(spec.graph.signatures.values()))
    assert [list(signature.inputs), list(signature.outputs)] == [case.metadata["inputs"], case.metadata["outputs"]]
    assert write_snapshot(spec) == write_snapshot(read_model(case.files))


@pytest.mark.parametrize("case_name", [*(case.name for case in GRAPH_CASES), "tensors"])
def test_graph_spec_pickle_and_snapshot_preserve_content(case_name, tmp_path):
    spec = read_model(read_graph_files(case_name))
    snapshot = write_snapshot(spec)
    for name, content in snapshot.items():
        (tmp_path / name).write_bytes(content)
    assert b"protobuf" not in (pickled_spec := pickle.dumps(spec))
    assert write_snapshot(pickle.loads(pickled_spec)) == snapshot
    assert write_snapshot(read_snapshot(find_model_files(tmp_path))) == snapshot


def test_read_model_tf2_keeps_only_what_signatures_use():
    graph = read_model(read_graph_files("tf2-signatures")).graph
    assert list(graph.signatures) == ["serving_default", "double"]
    assert {name: variable.trainable for name, variable in graph.variables.items()} == {"kernel": True, "scale": False}
    nodes = {node.op: node for function in graph.functions.values() for node in function.nodes.values()}
    assert not {"SaveV2", "RestoreV2"} & set(nodes)
    assert nodes["LeakyRelu"].attributes["alpha"] == pytest.approx(0.2)  # the file omits defaults
    function = next(function for function in graph.functions.values() if "TopKV2" in function.nodes)
    sources = [function.nodes[output.node].inputs[0] for output in function.outputs]
    assert sources == [NodeOutput("TopKV2", 1), NodeOutput("TopKV2", 0)]


def test_read_model_tf1_selects_serving_graph_and_lists_sparse_signature():
    graph = read_model(find_model_files(GRAPH_DIRECTORY / "tf1/saved_model.pb")).graph
    assert list(graph.signatures) == ["serving_default"]
    assert 'sparse or ragged "entries"' in graph.unsupported_signatures["sparse"]
    assert graph.assets == {"words.txt": "cat\ndog\némeu\n".encode()}


def test_read_model_text_with_expanded_asset_reads_asset():
    files = read_graph_files("tf1-text")
    asset = b'[type.googleapis.com/tensorflow.AssetFileDef] {tensor_info {name: "asset_path:0"} filename: "words.txt"}'
    text, count = re.subn(rb'type_url: ".*AssetFileDef"\s*value: .*', asset, files["saved_model.pbtxt"])
    assert count == 1
    assert list(read_model(files | {"saved_model.pbtxt": text}).graph.assets) == ["words.txt"]


@pytest.mark.parametrize(
    ("case_name", "file_name"), [("tf1", INDEX_NAME), ("tf1", SHARD_NAME), ("tf2-tables", "assets/words.txt")]
)
def test_read_model_missing_file_is_named(case_name, file_name):
    with pytest.raises(MissingFilesError, match=f'incomplete: it lacks "{file_name}"') as error:
        read_model(remove_file(case_name, file_name))
    assert pickle.loads(pickle.dumps(error.value)).file_names == [file_name]


def test_read_model_asset_name_outside_directory_is_not_read(tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    for name in (str(tmp_path / "secret.txt"), "../secret.txt", "a/../../secret.txt"):
        files = edit_saved_model(
            "tf2-tables", lambda graph, name=name: setattr(graph.asset_file_def[0], "filename", name)
        )
        with pytest.raises(ModelError, match=r"it lacks|name of a file in assets/"):
            read_model(files | {"secret.txt": b"secret"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"saved_model.pb": read_graph_files("tf1")["saved_model.pb"][:-9]}, "corrupt or incomplete"),
        ({"saved_model.pbtxt": b"meta_graphs {" + b" a {" * 5000}, "not valid protobuf text"),
        (edit_saved_model("tf1", lambda graph: graph.meta_info_def.ClearField("tags")), 'the tag "serve".*train'),
        (edit_saved_model("tf1", lambda graph: graph.ClearField("signature_def")), "no signature"),
        (edit_saved_model("tf1", lambda graph: graph.signature_def.pop("serving_default")), '"sparse": expected dense'),
        (edit_saved_model("tf1", lambda graph: graph.ClearField("saver_def")), "does not restore a value"),
        (build_frozen_graph(PLACEHOLDER * 2), "same name"),
        (build_frozen_graph('node { name: "y" op: "Neg" input: "z" }'), 'node "z", which does not exist'),
        (
            build_frozen_graph('node { name: "a" op: "Neg" input: "a" } node { name: "y" op: "Neg" input: "a" }'),
            '"a" depends on itself',
        ),
        (
            build_frozen_graph('node { name: "w" op: "VariableV2" } node { name: "y" op: "Neg" input: "w" }'),
            'not frozen.*"w"',
        ),
        (build_call_chain(2, last_op="f0"), '"f0" is recursive'),
        (build_constant([-1], 1), "known shape"),
        (edit_tfjs_graph(lambda document: document.pop("weightsManifest")), "no weight for the constant"),
        (
            edit_tfjs_graph(lambda document: document["modelTopology"]["node"][0].update(op=[])),
            "modelTopology is invalid",
        ),
        (read_graph_files("tfjs-table") | {"weights.bin": b"\xff" * 39}, "strings.*are truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_model_invalid_graph_raises_error_with_cause(files, message):
    with pytest.raises(ModelError, match=message):
        read_model(files)


@pytest.mark.parametrize(
    ("files", "limits", "message"),
    [
        (build_constant([2**20] * 2, 1), {}, "bytes of weights"),
        (build_call_chain(51), {}, "nested more than 50"),
        (build_call_chain(30, calls_per_function=2), {}, "calls expanded"),
        (read_graph_files("tf1"), {"max_graph_nodes": 20}, "graph nodes"),
        (read_graph_files("tf1-text"), {"max_json_bytes": 1000}, "saved_model.pbtxt.*limit is 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_model_graph_over_limit_raises_limit_error(files, limits, message):
    with pytest.raises(LimitError, match=message):
        read_model(files, LoadLimits(**limits))


def test_read_model_calls_at_depth_limit_are_sorted_callee_first():
    assert list(read_model(build_call_chain(50)).graph.functions) == [f"f{index}" for index in reversed(range(50))]


def test_read_model_short_value_list_repeats_last_value():
    value = read_model(build_constant([2, 2], [1, 2])).graph.nodes["c"].attributes["value"]
    np.testing.assert_array_equal(value, [[1, 2], [2, 2]])


def test_read_model_large_splat_constant_is_not_materialized():
    graph = read_model(build_constant([2**15] * 2, 7)).graph
    assert graph.nodes["c"].op == "Fill"
    assert [graph.nodes[item.node].attributes["value"].tolist() for item in graph.nodes["c"].inputs] == [[2**15] * 2, 7]
    assert len(pickle.dumps(graph)) < 2000


@pytest.mark.parametrize("file_name", ["saved_model.pb", "body"])
def test_read_model_frozen_graph_with_any_name_is_detected(file_name):
    assert read_model({file_name: read_graph_files("frozen")["graph.pb"]}).graph.format == "frozen_graph"


def test_read_model_frozen_text_graph_has_placeholder_of_unknown_rank():
    text = f'{PLACEHOLDER} node {{ name: "y" op: "TopKV2" input: "x" input: "x" }} node {{ name: "init" op: "NoOp" }}'
    signature = read_model({"graph.pbtxt": text.encode()}).graph.signatures["serving_default"]
    assert (signature.inputs["x"].dtype, signature.inputs["x"].shape) == ("float32", None)
    assert list(signature.outputs) == ["y", "y:1"]


def test_read_model_tfjs_graph_without_signature_uses_node_names():
    files = edit_tfjs_graph(lambda document: document.pop("userDefinedMetadata"))
    signature = read_model(files).graph.signatures["serving_default"]
    assert (list(signature.inputs), list(signature.outputs)) == (["x"], ["y"])


def test_read_model_keras_file_does_not_import_protobuf():
    code = (
        "import sys; from layerserve import examples, formats; "
        "formats.read_model(formats.find_model_files(examples.DIGITS_MODEL)); "
        "sys.exit('google.protobuf' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
