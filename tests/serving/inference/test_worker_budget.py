import pytest

from layerserve.serving.inference.worker_budget import compute_worker_budget
from layerserve.serving.settings import MIB, Settings


@pytest.mark.parametrize(
    ("settings", "limit_mib", "expected_mib"),
    [
        (Settings(), 1256, 800),
        (Settings(workers=2), 1512, 400),
        (Settings(), 256, 64),
        (Settings(workers=2, memory_budget=100 * MIB), 4096, 50),
    ],
)
def test_compute_worker_budget_divides_memory_among_workers(settings, limit_mib, expected_mib):
    assert compute_worker_budget(settings, limit_mib * MIB) == expected_mib * MIB
