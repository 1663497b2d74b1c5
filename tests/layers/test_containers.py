"""The execution order of the calls in a Functional model."""

import pytest

from layerserve.errors import ModelError
from layerserve.layers.containers import sort_calls
from layerserve.spec import CallSpec, LayerSpec, TensorRef


def build_network(**sources_by_layer):
    """Return a Functional model with the input "x". Each character of a value names a source of that layer."""
    layers = [
        LayerSpec("Add", name, calls=[CallSpec(([TensorRef(source) for source in sources],))])
        for name, sources in sources_by_layer.items()
    ]
    outputs = {"y": TensorRef("y")}
    return LayerSpec("Functional", "network", layers=layers, inputs={"x": TensorRef("x")}, outputs=outputs)


def test_sort_calls_unequal_branches_runs_each_call_as_late_as_possible():
    network = build_network(y="acc", a="x", c="b", b="x")
    assert [spec.name for spec, _, _ in sort_calls(network)] == ["b", "a", "c", "y"]


@pytest.mark.parametrize("sources", [{"a": "xb", "b": "a"}, {"a": "a"}], ids=["two_layers", "self_loop"])
def test_sort_calls_cycle_raises_error_naming_layer_in_cycle(sources):
    with pytest.raises(ModelError, match=r'cycle that includes layer "[ab]"'):
        sort_calls(build_network(y="a", **sources))
