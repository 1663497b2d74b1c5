"""The defaults of Settings."""

import pytest

from layerserve.serving.settings import GIB, MIB, Settings


@pytest.mark.parametrize(("memory_limit_gib", "expected_mib"), [(2, (64, 256, 512)), (64, (256, 2048, 2048))])
def test_settings_default_limits_scale_with_memory_limit(monkeypatch, memory_limit_gib, expected_mib):
    monkeypatch.setattr("layerserve.serving.settings.get_memory_limit", lambda: memory_limit_gib * GIB)
    settings = Settings()
    limits = settings.max_body_bytes, settings.max_model_bytes, settings.max_workspace_bytes
    assert limits == tuple(size * MIB for size in expected_mib)
