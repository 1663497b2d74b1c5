"""Graphs that TensorFlow never writes, or that exceed a limit."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from layerserve.errors import LayerserveError, LimitError, ModelError
from layerserve.graph_spec import (
    FunctionRef,
    FunctionSpec,
    GraphSpec,
    NodeOutput,
    NodeSpec,
    SignatureSpec,
    SignatureTensor,
)
from layerserve.layers.graph_import.lowering import NODE_HANDLERS
from layerserve.model import Model
from layerserve.spec import LayerSpec, ModelSpec
from tests.fixtures.graph_models import load_calls, load_signature


def create_node(name, op, *inputs, **attributes):
    return NodeSpec(
        name, op, tuple(NodeOutput(*x) if isinstance(x, tuple) else NodeOutput(x) for x in inputs), attributes
    )


def create_constant(name, value):
    return create_node(name, "Const", value=np.int32(value)[...])


def create_function(name, parameters, nodes, outputs):
    nodes_by_name = {node.name: node for node in nodes}
    return FunctionSpec(name, dict.fromkeys(parameters, ""), nodes_by_name, tuple(map(NodeOutput, outputs)))


def build_model(*nodes, functions=()):
    """Return a model from the float input "x" to the last of `nodes`."""
    signature = SignatureSpec(
        {"x": SignatureTensor(NodeOutput("x"), "float32", (None, 2))},
        {"y": SignatureTensor(NodeOutput(nodes[-1].name), None, None)},
    )
    nodes_by_name = {node.name: node for node in (create_node("x", "Placeholder"), *nodes)}
    graph = GraphSpec("frozen_graph", nodes_by_name, {"serving_default": signature}, {f.name: f for f in functions})
    return Model(ModelSpec("keras3", LayerSpec("Graph", "graph"), graph=graph), threads=1)


def build_nested_calls(depth, call_count):
    functions = [create_function("f0", ["n0"], [create_node("n1", "Neg", "n0")], ["n1"])]
    for level in range(depth):
        callee = FunctionRef(f"f{level}")
        calls = [create_node(f"n{index + 1}", "PartitionedCall", f"n{index}", f=callee) for index in range(call_count)]
        functions.append(create_function(f"f{level + 1}", ["n0"], calls, [calls[-1].name]))
    return build_model(create_node("y", "PartitionedCall", "x", f=FunctionRef(f"f{depth}")), functions=functions)


def build_loop(limit, step_op):
    """Return a model that negates its input while a counter, updated by `step_op` with 1, is less than `limit`."""
    condition = [create_constant("limit", limit), create_node("less", "Less", "i", "limit")]
    body = [create_constant("one", 1), create_node("next", step_op, "i", "one"), create_node("neg", "Neg", "x")]
    functions = [
        create_function("cond", "xi", condition, ["less"]),
        create_function("body", "xi", body, ["neg", "next"]),
    ]
    loop = create_node("y", "While", "x", "start", cond=FunctionRef("cond"), body=FunctionRef("body"))
    return build_model(create_constant("start", 0), loop, functions=functions)


def test_load_calls_within_limits_predicts():
    np.testing.assert_array_equal(build_nested_calls(35, 1).predict([[1, 2]]), [[-1, -2]])
    np.testing.assert_array_equal(build_loop(100_001, "AddV2").predict([[1, 2]]), [[-1, -2]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_nested_calls(30, 2), "more than 100,000 nodes"),
        (lambda: build_nested_calls(45, 1), "nested more than 40 levels"),
        (lambda: build_loop(2**31 - 1, "AddV2"), "limit of 1,048,576 iterations"),
        (lambda: build_loop(5, "Mul"), "limit of 1,024 iterations"),
    ],
)
def test_load_graph_past_limit_raises_limit_error(build, message):
    with pytest.raises(LimitError, match=message):
        build()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([create_node("z", "Placeholder"), create_node("y", "AddV2", "x", "z")], "not an input of the signature"),
        ([create_node("n", "Neg", "x"), create_node("y", "Neg", ("n", 1))], 'node "n" has no output 1'),
        ([create_node("y", "PartitionedCall", "x", f=FunctionRef("absent"))], "expected a function of 1 parameters"),
        ([create_node("v", "VarHandleOp"), create_node("y", "ReadVariableOp", "v")], 'variable "v" has no saved value'),
        (
            [
                create_node("axes", "Const", value=np.int32([0, 1])),
                create_node("total", "Sum", "x", "axes"),
                create_node("is_true", "Cast", "total", DstT="bool"),
                create_node("switch", "Switch", "x", "is_true"),
                create_node("unsupported", "PyFunc", "switch"),
                create_node("y", "Merge", "unsupported", ("switch", 1)),
            ],
            r'PyFunc \("unsupported"\)',
        ),
        ([create_node("y", "TensorListFromTensor", "x")], 'output "y": expected a tensor'),
        ([create_node("y", "Enter", "x", frame_name="loop")], r'Enter \("y"\)'),
        (
            [create_node("a", "WriteFile", "x"), create_node("y", "PyFunc", "a")],
            'PyFunc \\("y"\\).*; WriteFile \\("a"\\)',
        ),
    ],
)
def test_load_invalid_graph_raises_error_with_cause(nodes, message):
    with pytest.raises(ModelError, match=message):
        build_model(*nodes)


def mutate_node(node, earlier_names, rng):
    inputs = list(node.inputs)
    match rng.randrange(5):
        case 0:
            return replace(node, op=rng.choice(sorted(NODE_HANDLERS)))
        case 1 if inputs and earlier_names:
            inputs[rng.randrange(len(inputs))] = NodeOutput(rng.choice(earlier_names), rng.choice([0, 0, 0, 1]))
        case 2:
            rng.shuffle(inputs)
        case 3 if node.attributes:
            value = rng.choice([None, -1, "text", [], np.int32(rng.choice([-1, 0, 3]))[...], np.zeros(2, "float32")])
            return replace(node, attributes=node.attributes | {rng.choice(sorted(node.attributes)): value})
        case _:
            inputs = inputs[:-1]
    return replace(node, inputs=tuple(inputs))


def mutate_graph(model, rng):
    """Return the spec of `model` with one change to a node that its signature reaches."""
    graph = model.spec.graph
    program = model.compiled.definition.program
    reached_names = {node.name for node in program.block.iter_nodes()}
    reached_nodes = set(program.block.iter_nodes())
    owner, name = rng.choice(
        [(graph, name) for name in graph.nodes if name in reached_names]
        + [(f, name) for f in graph.functions.values() for name, node in f.nodes.items() if node in reached_nodes]
    )
    names = [*getattr(owner, "parameters", ()), *owner.nodes]
    mutated = replace(
        owner, nodes=owner.nodes | {name: mutate_node(owner.nodes[name], names[: names.index(name)], rng)}
    )
    graph = mutated if owner is graph else replace(graph, functions=graph.functions | {owner.name: mutated})
    return replace(model.spec, graph=graph)


def run_mutations(name, seed, count):
    rng = random.Random(seed)
    loaded_count = 0
    for _ in range(count):
        with suppress(LayerserveError):
            model, calls = load_signature(name, rng.choice(sorted(load_calls(name))))
            mutated = Model(mutate_graph(model, rng), threads=1, signature_name=model.signature_name)
            loaded_count += 1
            mutated.summary_text()
            mutated.predict(calls[0].inputs)
    return loaded_count


@pytest.mark.parametrize("name", ["control_flow", "tensorflow1"])
def test_load_mutated_graph_predicts_or_raises_own_error(name):
    assert 0 < run_mutations(name, seed=0, count=30) < 30
