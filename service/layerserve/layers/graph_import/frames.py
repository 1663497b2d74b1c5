"""The conversion of TensorFlow 1's loops, which are cycles of Enter, Merge, Switch and Exit nodes, to While nodes."""

from collections import defaultdict
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from layerserve.graph_spec import FunctionRef, FunctionSpec, GraphSpec, NodeOutput, NodeSpec

_ENTER_OPS = ("Enter", "RefEnter")


def convert_frames(graph: GraphSpec) -> GraphSpec:
    """Return `graph` with While nodes. If a loop is malformed, it is unchanged, and its ops are rejected by name."""
    if not any(node.op in _ENTER_OPS for node in graph.nodes.values()):
        return graph
    functions = dict(graph.functions)
    try:
        members, parents = _group_by_frame(graph.nodes)
        for frame, parent in reversed(parents.items()):
            members[parent] |= _convert_frame(frame, members[frame], graph.nodes, functions)
        return replace(graph, nodes=_sort_nodes(members[""]), functions=functions)
    except (CycleError, LookupError, TypeError, ValueError):
        return graph


def _group_by_frame(nodes: dict[str, NodeSpec]) -> tuple[dict[str, dict[str, NodeSpec]], dict[str, str]]:
    """Return the nodes of each frame, and the parent of each frame, outer ones first. The root frame is ""."""
    members: dict[str, dict[str, NodeSpec]] = defaultdict(dict)
    parents: dict[str, str] = {}
    output_frames: dict[str, str] = {}
    for name, node in nodes.items():
        sources = [*(source.node for source in node.inputs), *node.control_inputs]
        frame = next(filter(None, map(output_frames.get, sources)), "")
        if node.op in _ENTER_OPS:
            frame_name = f"{node.attributes['frame_name']}/"
            parents[frame_name] = frame or parents.get(frame_name, "")
            frame = frame_name
        members[frame][name] = node
        output_frames[name] = parents[frame] if node.op == "Exit" else frame
    return members, parents


def _convert_frame(
    frame: str, members: dict[str, NodeSpec], all_nodes: dict[str, NodeSpec], functions: dict[str, FunctionSpec]
) -> dict[str, NodeSpec]:
    """Add the condition and the body of `frame` to `functions`, and return the nodes that replace it in its parent."""
    (condition,) = (node for node in members.values() if node.op == "LoopCond")
    initial_values: dict[str, NodeOutput] = {}  # by the node that a parameter replaces
    next_values: dict[str, NodeOutput] = {}
    control_inputs: list[str] = []
    for name, node in members.items():
        if node.op in _ENTER_OPS:
            control_inputs += node.control_inputs
            if node.attributes.get("is_constant"):
                initial_values[name] = node.inputs[0]
                next_values[name] = NodeOutput(name)
        elif node.op == "Merge":
            sources = {all_nodes[source.node].op: all_nodes[source.node] for source in node.inputs}
            if "NextIteration" in sources:
                initial_values[name] = sources["Enter"].inputs[0]
                next_values[name] = NodeOutput(sources["NextIteration"].name)

    indices = {name: index for index, name in enumerate(initial_values)}
    loop_name = frame.removesuffix("/while_context/").removesuffix("/") + ":loop"  # no node has a colon in its name
    inner_nodes: dict[str, NodeSpec] = {}
    outer_nodes: dict[str, NodeSpec] = {}
    for name, node in members.items():
        if node.op == "Exit":
            index = indices[members[node.inputs[0].node].inputs[0].node]
            outer_nodes[name] = NodeSpec(name, "Identity", (NodeOutput(loop_name, index),))
        elif node.op == "Switch" and node.inputs[1].node == condition.name:
            inner_nodes[name] = NodeSpec(name, "IdentityN", (node.inputs[0],) * 2)
        elif node.op in ("LoopCond", "NextIteration"):
            inner_nodes[name] = replace(node, op="Identity")
        elif name not in indices and node.op not in _ENTER_OPS:
            inner_nodes[name] = node
        # A converter may have removed the control input that puts a constant in the frame.
        for source in node.inputs if name in inner_nodes else ():
            if source.node not in members and source.node in all_nodes and all_nodes[source.node].op == "Const":
                inner_nodes[source.node] = all_nodes[source.node]
    inner_nodes = _sort_nodes(inner_nodes)

    attributes = {}
    for key, outputs in (("cond", [NodeOutput(condition.name)]), ("body", next_values.values())):
        functions[frame + key] = FunctionSpec(frame + key, dict.fromkeys(indices, ""), inner_nodes, tuple(outputs))
        attributes[key] = FunctionRef(frame + key)
    loop = NodeSpec(loop_name, "While", tuple(initial_values.values()), attributes, tuple(control_inputs))
    return outer_nodes | {loop_name: loop}


def _sort_nodes(nodes: dict[str, NodeSpec]) -> dict[str, NodeSpec]:
    sources = {name: [*(source.node for source in node.inputs), *node.control_inputs] for name, node in nodes.items()}
    return {name: nodes[name] for name in TopologicalSorter(sources).static_order() if name in nodes}
