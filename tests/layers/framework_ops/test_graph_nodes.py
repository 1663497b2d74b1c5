"""The raw ops, against the graphs that tests/fixtures/generators/raw_ops.py recorded from TensorFlow."""

import base64
import json
import lzma
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import InputError, LimitError, ShapeError
from layerserve.formats.containers.limits import LimitTracker, LoadLimits
from layerserve.formats.tensorflow.graphs import GraphReader
from layerserve.formats.tensorflow.schemas import parse_message
from layerserve.graph.batch_axis import has_independent_rows
from layerserve.layers import LoweredModel
from layerserve.layers.framework_ops import dynamic, strings
from layerserve.layers.framework_ops.dynamic import convert_array_to_value
from layerserve.layers.framework_ops.graph_nodes import NodeContext, get_rejection_reason, lower_node
from layerserve.model.dynamic_shapes import DynamicShapeResolver

RECORDING = json.loads(lzma.decompress((Path(__file__).parents[2] / "fixtures" / "raw_ops.json.xz").read_bytes()))
CASES = RECORDING["cases"]
ASSETS = {name: text.encode() for name, text in RECORDING["assets"].items()}


def decode_array(tensor):
    """Return a recorded tensor in the dtype that it has at run time."""
    return convert_array_to_value(np.array(tensor["items"], tensor["dtype"]).reshape(tensor["shape"])).attrs["array"]


def read_nodes(case):
    graph_def = parse_message("Graph", base64.b64decode(case["graph"]), "the recorded graph")
    return GraphReader(graph_def, LimitTracker(LoadLimits())).nodes


def lower_case(case, is_constant, shapes=None, dynamic_sizes=()):
    inputs = [convert_array_to_value(decode_array(tensor)) for tensor in case["inputs"]]
    if not is_constant:
        inputs = [g.placeholder(shape, x.dtype) for x, shape in zip(inputs, shapes, strict=True)]
    lowered = LoweredModel(inputs=[] if is_constant else inputs, dynamic_sizes=dynamic_sizes)
    context = NodeContext(lowered, ASSETS)
    nodes = read_nodes(case)
    results = {f"x{index}": [x] for index, x in enumerate(inputs)}

    def lower_outputs(name):
        if name not in results:
            node = nodes.read_node(name)
            operands = [lower_outputs(source.node)[source.index] for source in node.inputs]
            if node.op == "Const":
                results[name] = [convert_array_to_value(node.attributes["value"])]
            elif node.op == "Shape" and isinstance(operands[0], g.Value):
                results[name] = [g.constant(operands[0].shape, node.attributes["out_type"])]
            else:
                results[name] = lower_node(context, node.op, operands, node.attributes)
        return results[name]

    for name in case["initializers"]:
        lower_outputs(name)
    for source in map(nodes.resolve_output, case["outputs"]):
        lowered.outputs.append(context.convert_to_static(lower_outputs(source.node)[source.index]))
    return lowered


def run_case(case, is_constant):
    arrays = [] if is_constant else list(map(decode_array, case["inputs"]))
    engine = Engine(1)
    lower = partial(lower_case, case, is_constant)
    lowered = lower([x.shape for x in arrays], DynamicShapeResolver(engine, lower)(arrays))
    return engine.compile_graph(g.Graph(lowered.inputs, lowered.outputs)).run(arrays)


@pytest.mark.parametrize("is_constant", [False, True], ids=["inputs", "constants"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["expected"]])
def test_lower_node_recorded_graph_matches_tensorflow(name, is_constant):
    for actual, tensor in zip(run_case(CASES[name], is_constant), CASES[name]["expected"], strict=True):
        expected = decode_array(tensor)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name]["expected"]])
def test_lower_node_operands_that_tensorflow_rejects_raise_error(name):
    with pytest.raises((InputError, ShapeError), match=r"expected|cannot"):
        run_case(CASES[name], is_constant=False)


def apply_ops(arrays, *nodes):
    """Return the graph of `nodes`, each an op, its other operands and its attributes, in sequence."""
    lowered = LoweredModel(inputs=[g.placeholder(x.shape, g.infer_dtype(x)) for x in arrays])
    context = NodeContext(lowered, ASSETS)
    outputs = lowered.inputs
    for op, operands, attributes in nodes:
        outputs = lower_node(context, op, [*outputs, *map(g.constant, operands)], attributes)[:1]
    return g.Graph(lowered.inputs, outputs)


def run_graph(graph, *arrays):
    return Engine(1).compile_graph(graph).run(arrays)[0]


RANDOM = np.random.default_rng(0)
IMAGES, KERNEL, BIAS, ALPHA = (
    RANDOM.standard_normal(shape, np.float32) * 3 for shape in ((2, 4, 4, 3), (2, 2, 3, 3), 3, 3)
)
WINDOW = {"strides": [1, 2, 1, 1], "padding": "SAME"}


@pytest.mark.parametrize("activation", ["Relu", "Relu6", "Elu", "Sigmoid", "LeakyRelu", "Prelu"])
@pytest.mark.parametrize(
    ("fused_op", "op", "x", "kernel", "attributes"),
    [
        ("_FusedConv2D", "Conv2D", IMAGES, KERNEL, WINDOW),
        ("FusedDepthwiseConv2dNative", "DepthwiseConv2dNative", IMAGES, KERNEL[..., :1], WINDOW),
        ("_FusedMatMul", "MatMul", IMAGES[0, 0], KERNEL[0, 0], {"transpose_b": True}),
    ],
    ids=["conv", "depthwise", "matmul"],
)
def test_lower_node_fused_op_matches_its_parts(fused_op, op, x, kernel, attributes, activation):
    fusion = {"fused_ops": ["BiasAdd", activation], "num_args": 2, "leakyrelu_alpha": 0.3, "epsilon": 0.0}
    actual = run_graph(apply_ops([x], (fused_op, [kernel, BIAS, ALPHA], attributes | fusion)), x)
    nodes = [(op, [kernel], attributes), ("BiasAdd", [BIAS], {})]
    if activation in ("LeakyRelu", "Prelu"):
        y = run_graph(apply_ops([x], *nodes), x)
        expected = np.where(y > 0, y, y * (ALPHA if activation == "Prelu" else 0.3))
    else:
        expected = run_graph(apply_ops([x], *nodes, (activation, [], {})), x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("rank", [1, 2])
def test_lower_node_conv_between_batch_ops_is_one_dilated_conv(rank):
    (case,) = (case for name, case in CASES.items() if name.startswith(f"dilated {rank}D"))
    lowered = lower_case(case, False, [tuple(case["inputs"][0]["shape"])])
    graph = g.Graph(lowered.inputs, lowered.outputs)
    assert [max(x.attrs["window"].dilations) for x in graph.values if x.op == "conv"] == [3]
    assert has_independent_rows(graph)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "feature"),
    [
        ("Conv2D", [KERNEL], WINDOW | {"future_option": 3}, "future_option"),
        ("Conv2D", [KERNEL], WINDOW | {"padding": "EXPLICIT", "explicit_paddings": [1] * 8}, "batch axis"),
        ("MaxPool", [], WINDOW | {"ksize": [1, 1, 1, 3]}, "channel axis"),
        ("DepthToSpace", [], {"block_size": 2, "data_format": "NCHW_VECT_C"}, "NCHW_VECT_C"),
        ("_FusedConv2D", [KERNEL], WINDOW | {"fused_ops": ["FusedBatchNorm"]}, "FusedBatchNorm"),
        ("ScaleAndTranslate", [[8, 8], [2.0, 2.0], [1.0, 0.0]], {}, "translation"),
        ("Cast", [], {"DstT": "complex64"}, "complex64"),
        ("Cast", [], {"SrcT": "float32", "DstT": "float16", "Truncate": True}, "Truncate"),
        ("GatherNd", [[[0]]], {"bad_indices_policy": "IGNORE"}, "bad_indices_policy"),
        ("MatrixDiagPartV3", [[-1, 1], 0.0], {}, "range of diagonals"),
    ],
)
def test_lower_node_unimplemented_attribute_raises_with_its_name(op, operands, attributes, feature):
    with pytest.raises(NotImplementedError, match=feature):
        apply_ops([IMAGES], (op, operands, attributes))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        ("CombinedNonMaxSuppression", "non-max suppression"),
        ("ReadFile", "access files"),
        ("EagerPyFunc", "Python"),
        ("LookupTableInsertV2", "not implemented"),
    ],
)
def test_get_rejection_reason_undefined_op_returns_reason(op, reason):
    assert reason in get_rejection_reason(op)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "mean", "stddev"),
    [
        ("RandomUniform", [], {"dtype": "float32", "T": "int32", "seed": 1, "seed2": 2}, 0.5, 12**-0.5),
        ("RandomStandardNormal", [], {"dtype": "float32", "T": "int32"}, 0, 1),
        ("TruncatedNormal", [], {"dtype": "float64", "T": "int32"}, 0, 0.8796),
        ("RandomUniformInt", [np.int32(3), np.int32(5)], {"T": "int32"}, 3.5, 0.5),
    ],
)
def test_lower_node_random_op_differs_by_run_and_row(op, operands, attributes, mean, stddev):
    lowered = LoweredModel(inputs=[g.placeholder((2, 1))])
    inputs = list(map(g.constant, [np.int32([2, 20_000]), *operands]))
    graph = g.Graph(lowered.inputs, lower_node(NodeContext(lowered, {}), op, inputs, attributes))
    executable = Engine(1).compile_graph(graph)
    samples = np.concatenate([executable.run([np.zeros((2, 1), np.float32)])[0] for _ in range(2)])
    assert has_independent_rows(graph)
    assert len(np.unique(samples, axis=0)) == 4
    np.testing.assert_allclose([samples.mean(), samples.std()], [mean, stddev], atol=0.03)  # 8 standard errors


def test_lower_node_multinomial_has_the_frequencies_of_its_logits():
    logits = np.log(np.float32([[0.1, 0.7, 0.2]]))
    samples = run_graph(apply_ops([logits], ("Multinomial", [np.int32(20_000)], {"T": "float32"})), logits)
    np.testing.assert_allclose(np.bincount(samples[0]) / 20_000, np.exp(logits[0]), atol=0.03)


def test_lower_node_repeated_text_doubling_raises_limit_error(monkeypatch):
    monkeypatch.setattr(strings, "MAX_TEXT_BYTES", 1000)
    texts = np.array(["text"], object)
    graph = apply_ops([texts], *[("StaticRegexReplace", [], {"pattern": ".+", "rewrite": r"\0\0"})] * 40)
    with pytest.raises(LimitError, match="at most 1,000 bytes"):
        run_graph(graph, texts)


def test_lower_node_replacement_past_its_time_limit_raises_limit_error(monkeypatch):
    monkeypatch.setattr(strings, "thread_time", count().__next__)
    texts = np.array(["aaaa"], object)
    with pytest.raises(LimitError, match="too slow on a text of 4 bytes"):
        run_graph(apply_ops([texts], ("StaticRegexReplace", [], {"pattern": ".*b|a", "rewrite": ""})), texts)


def test_lower_node_huge_data_dependent_size_raises_limit_error():
    size = np.array([2**14, 2**14], np.int32)
    lowered = LoweredModel(inputs=[g.placeholder((2,), "int32")])
    (filled,) = lower_node(NodeContext(lowered, {}), "Fill", [*lowered.inputs, g.constant(1.0)], {})
    with pytest.raises(LimitError, match=r"got shape \[16384, 16384\]"):
        run_graph(g.Graph(lowered.inputs, [filled.results]), size)


def test_lower_node_table_file_outside_assets_raises_shape_error():
    context = NodeContext(LoweredModel(), ASSETS)
    (table,) = lower_node(context, "HashTableV2", [], {"key_dtype": "string", "value_dtype": "int64"})
    with pytest.raises(ShapeError, match="is not among the model's assets"):
        lower_node(
            context,
            "InitializeTableFromTextFileV2",
            [table, g.constant(__file__)],
            {"key_index": -2, "value_index": -1},
        )


def test_lower_node_many_computed_constants_raise_limit_error(monkeypatch):
    monkeypatch.setattr(dynamic, "MAX_RETAINED_BYTES", 1000)
    context = NodeContext(LoweredModel(), {})
    inputs = [g.constant([[0]]), g.constant([1.0]), g.constant([200])]
    lower_node(context, "ScatterNd", inputs, {})
    with pytest.raises(LimitError, match="more than 1,000 bytes"):
        lower_node(context, "ScatterNd", inputs, {})


@pytest.mark.parametrize(
    ("op", "x", "operands", "attributes"),
    [
        ("Prod", ["a"], [0], {}),
        ("ReduceJoin", [True], [0], {}),
        ("Substr", ["a"], [0.0, 1], {}),
        ("Bincount", [1.0], [2, []], {}),
        ("Bitcast", ["a"], [], {"T": "float32", "type": "int32"}),
        ("StatelessRandomGetKeyCounter", ["a", "b"], [], {}),
    ],
)
def test_lower_node_operand_of_wrong_dtype_raises_shape_error(op, x, operands, attributes):
    with pytest.raises(ShapeError, match="expected"):
        apply_ops([np.array(x)], (op, operands, attributes))
