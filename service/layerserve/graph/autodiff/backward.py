"""The backward pass, which applies each op's gradient rule in reverse topological order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from layerserve import graph as g
from layerserve.graph import Graph, Value
from layerserve.graph.autodiff.loops import ScanGradient
from layerserve.graph.autodiff.maps import NON_DIFFERENTIABLE_FUNCTIONS
from layerserve.graph.autodiff.rules import GRADIENT_RULES, NON_DIFFERENTIABLE_OPS
from layerserve.graph.autodiff.terms import GradientTerm, sum_terms
from layerserve.spec import FLOAT_DTYPES


def compute_gradients(
    loss: Value, parameters: Sequence[Value], auxiliary_outputs: Sequence[Value] = ()
) -> tuple[list[Value | None], list[Value]]:
    """Return the gradient of the sum of `loss` for each of `parameters`, and `auxiliary_outputs` rebuilt.

    The gradient is None for a parameter on which `loss` does not depend. Each scan is replaced by one that records its
    steps for the backward pass. So pass any other required values of the forward pass as `auxiliary_outputs`, and use
    the returned ones: the originals would run each scan a second time. Raises UnsupportedError for a host callback or
    a nested scan between a parameter and `loss`.
    """
    backward_pass = _BackwardPass()
    terms = backward_pass.compute_terms([(loss, g.full(loss.shape, 1.0))], parameters)
    connected_parameters = [parameter for parameter in parameters if terms[parameter]]
    gradients = [sum_terms(terms[parameter], parameter.shape) for parameter in connected_parameters]
    outputs = backward_pass.replace_scans([*gradients, *auxiliary_outputs])
    gradients_by_parameter = dict(zip(connected_parameters, outputs, strict=False))
    return [gradients_by_parameter.get(parameter) for parameter in parameters], outputs[len(gradients) :]


class _BackwardPass:
    def __init__(self) -> None:
        self._recording_bodies: dict[Value, Graph] = {}  # for each visited scan, its body with the recorded outputs

    def compute_terms(
        self, seeds: Sequence[tuple[Value, Value]], sources: Sequence[Value]
    ) -> dict[Value, list[GradientTerm]]:
        """Return the terms whose sum is the gradient of each of `sources`, from (value, gradient) pairs `seeds`."""
        ordered_values = g.topological_sort([value for value, _ in seeds], stop=sources)
        leaves = set(sources)
        active_values = _find_active_values(ordered_values, leaves)
        terms: dict[Value, list[GradientTerm]] = defaultdict(list)
        scan_seeds: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
        for value, gradient in seeds:
            terms[value].append(gradient)

        for value in reversed(ordered_values):
            if value in leaves or value not in active_values or not (terms[value] or scan_seeds[value]):
                continue
            with g.name_scope(value.layer_name):
                if value.op == "result":
                    scan_seeds[value.inputs[0]].append((value.attrs["position"], sum_terms(terms[value], value.shape)))
                    continue
                input_terms: Sequence[GradientTerm | None]
                if value.op == "scan":
                    input_terms = self._differentiate_scan(value, scan_seeds[value], active_values)
                else:
                    input_terms = GRADIENT_RULES[value.op](sum_terms(terms[value], value.shape), value, *value.inputs)
            for source, term in zip(value.inputs, input_terms, strict=False):
                if term is not None and source in active_values:
                    terms[source].append(term)
        return terms

    def replace_scans(self, outputs: Sequence[Value]) -> list[Value]:
        """Return `outputs`, computed by scans that record the values which their gradients read."""
        if not self._recording_bodies:
            return list(outputs)
        # A recorded value may already be an output of the scan, and the engine should compute each result once.
        results: dict[tuple[Value, int], Value] = {}

        def replace_body(original: Value, x: Value) -> Value:
            if x.op == "result":
                return results.setdefault((x.inputs[0], x.attrs["position"]), x)
            if original in self._recording_bodies:
                return x.replace_inputs(x.inputs, body=self._recording_bodies[original])
            return x

        return list(Graph([], outputs).rewrite_values(replace_body).outputs)

    def _differentiate_scan(
        self, scan: Value, seeds: list[tuple[int, Value]], active_values: set[Value]
    ) -> list[Value | None]:
        scan_gradient = ScanGradient(scan, seeds, [source in active_values for source in scan.inputs])
        step_terms = self.compute_terms(scan_gradient.step_seeds, scan_gradient.step_sources)
        input_gradients = scan_gradient.build_input_gradients(step_terms)
        self._recording_bodies[scan] = Graph(scan.attrs["body"].inputs, scan_gradient.recorded_outputs)
        return input_gradients


def _find_active_values(ordered_values: Iterable[Value], sources: set[Value]) -> set[Value]:
    """Return `sources` and the float values that depend differentiably on one of them."""
    active_values = set(sources)
    for value in ordered_values:
        is_differentiable = (
            value.dtype in FLOAT_DTYPES
            and value.op not in NON_DIFFERENTIABLE_OPS
            and value.attrs.get("function") not in NON_DIFFERENTIABLE_FUNCTIONS
        )
        if is_differentiable and not active_values.isdisjoint(value.inputs):
            active_values.add(value)
    return active_values
