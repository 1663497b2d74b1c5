from types import SimpleNamespace

import pytest

from layerserve.engine.plan import Plan, PlanStep


def create_plan(argument_count):
    kernel = SimpleNamespace(name="wide_kernel", address=1)
    return Plan([PlanStep(kernel, 1, [0] * argument_count, 0, "", 0.0)], 8)


def test_plan_max_argument_count_is_accepted():
    assert create_plan(30).address


def test_plan_too_many_kernel_arguments_raises_value_error():
    with pytest.raises(ValueError, match=r"wide_kernel: expected at most 30 arguments .*, got 31"):
        create_plan(31)
