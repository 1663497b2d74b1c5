"""The quality gate: a labeled data set, and rules that a version must pass before it receives traffic."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from layerserve.errors import InputError, LayerserveError
from layerserve.model import Model
from layerserve.serving.repository import gate_scoring
from layerserve.serving.storage.records import GateReport, MetricResults, QualityGate
from layerserve.utils.formatting import format_repr

DATA_FILE = "data"  # the name of the data set in the gate's bundle

_MAX_RULE_LENGTH = 200
_FLOAT32_EPSILON = 2**-23  # a float32 accuracy of 19 / 20 must satisfy ">= 0.95"
_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_RULE_PATTERN = re.compile(
    r"(?P<metric>[^<>=]+)(?P<operator>>=|<=) ?"
    rf"(?:(?P<bound>-?{_NUMBER_PATTERN})|serving(?: ?(?P<margin>[-+] ?{_NUMBER_PATTERN}))?)"
)


@dataclass(frozen=True)
class GateRule:
    metric: str
    is_lower_bound: bool
    is_relative: bool
    threshold: float  # the bound, or the margin to add to the serving version's value if `is_relative`

    @staticmethod
    def parse_text(text: str) -> "GateRule":
        match = _RULE_PATTERN.fullmatch(" ".join(text.split())) if len(text) <= _MAX_RULE_LENGTH else None
        if not match:
            raise InputError(
                "rule: expected a metric, >= or <=, and a number or 'serving' with an optional margin, as in "
                f"'accuracy >= 0.95', 'accuracy >= serving' or 'loss <= serving + 0.01'; got {format_repr(text)}"
            )
        return GateRule(
            metric=match["metric"].strip(),
            is_lower_bound=match["operator"] == ">=",
            is_relative=match["bound"] is None,
            threshold=float((match["bound"] or match["margin"] or "0").replace(" ", "")),
        )

    def find_violation(self, candidate: Mapping[str, object], serving: Mapping[str, object] | None) -> str | None:
        """Return a message if the `candidate` metrics violate the rule, or None if they pass.

        `serving` has the serving version's metrics. If it is None, a relative rule passes.
        """
        value = candidate.get(self.metric)
        if not isinstance(value, float):
            return f"the version has no scalar metric {self.metric!r}; its metrics are {list(candidate)}"
        bound = self.threshold
        if self.is_relative:
            if serving is None:
                return None
            serving_value = serving.get(self.metric)
            if not isinstance(serving_value, float):
                return f"the serving version has no scalar metric {self.metric!r} to compare with"
            bound += serving_value
        is_within_bound = value >= bound if self.is_lower_bound else value <= bound  # false for NaN
        if is_within_bound or math.isclose(value, bound, rel_tol=_FLOAT32_EPSILON):
            return None
        relation = "at least" if self.is_lower_bound else "at most"
        suffix = " (from the serving version)" if self.is_relative else ""
        return f"{self.metric} is {value:.6g} and must be {relation} {bound:.6g}{suffix}"


def evaluate_gate(
    gate: QualityGate, data_path: Path, candidate: tuple[int | None, Model], serving: tuple[int, Model] | None
) -> GateReport:
    """Evaluate the `candidate` and `serving` models, each paired with its version number, and apply the rules."""
    candidate_version, candidate_model = candidate
    reference_model = serving[1] if serving else candidate_model
    has_loss = "loss" in gate.evaluate_options or "loss" in reference_model.compile_settings
    objective_model = reference_model if has_loss else candidate_model  # for a gate that stores no objective
    if candidate_model.labels is None:  # the class ids in the data must be the same for both versions
        candidate_model = candidate_model.copy_with_metadata(
            replace(candidate_model.spec, labels=reference_model.labels)
        )
    # Different penalties would make the two losses different functions.
    regularize = gate_scoring.list_regularizers(candidate_model) == gate_scoring.list_regularizers(reference_model)

    def compute_metrics(version: int | None, model: Model) -> MetricResults:
        try:
            objective = gate.objective or gate_scoring.create_objective(objective_model, gate)
            evaluation = gate_scoring.evaluate_model(model, gate, objective, data_path, regularize=regularize)
            return MetricResults(version=version, results=dict(evaluation))
        except LayerserveError as error:
            return MetricResults(version=version, results={}, error=str(error))

    candidate_results = compute_metrics(candidate_version, candidate_model)
    return build_report(gate, candidate_results, compute_metrics(*serving) if serving else None)


def build_report(gate: QualityGate, candidate: MetricResults, serving: MetricResults | None) -> GateReport:
    if candidate.error:
        failures = [f"the version cannot be evaluated on the gate's data: {candidate.error}"]
    else:
        serving_results = serving.results if serving else None
        violations = (
            GateRule.parse_text(rule).find_violation(candidate.results, serving_results) for rule in gate.rules
        )
        failures = [violation for violation in violations if violation]
    return GateReport(passed=not failures, failures=failures, candidate=candidate, serving=serving)
