"""`layerserve serve`: options and environment variables."""

import dataclasses
import os

import pytest

from layerserve import api
from layerserve.cli.serve import serve
from layerserve.serving.settings import Settings


@pytest.fixture
def settings_parser(cli, monkeypatch):
    """A function from arguments and environment variables to the Settings that `layerserve serve` starts with."""
    for name in [name for name in os.environ if name.startswith(("LAYERSERVE_", "MODEL_"))]:
        monkeypatch.delenv(name)

    def parse_settings(*arguments, **variables):
        captured_settings = []
        monkeypatch.setattr(api, "serve", captured_settings.append)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        cli("serve", *arguments)
        return captured_settings[0]

    return parse_settings


def test_serve_every_setting_has_option_and_environment_variable(settings_parser):
    assert settings_parser() == Settings()
    fields = {field.name for field in dataclasses.fields(Settings)} - {"example_version", "run_directory"}
    assert {f"LAYERSERVE_{name.upper()}" for name in fields} <= {parameter.envvar for parameter in serve.params}


def test_serve_options_override_environment_variables(settings_parser):
    variables = {"LAYERSERVE_PORT": 1, "LAYERSERVE_MEMORY_BUDGET": "1.5Gi", "LAYERSERVE_ACCESS_LOG": "true"}
    settings = settings_parser("--port", 2, "--max-body-bytes", "5MB", LAYERSERVE_PATHS="my models, a=b", **variables)
    assert settings == Settings(
        paths=("my models", "a=b"), port=2, memory_budget=3 << 29, max_body_bytes=5_000_000, access_log=True
    )


def test_serve_tensorflow_serving_flags_map_to_settings(settings_parser):
    flags = "--port=8500 --rest_api_port=9 --model_name=m --model_base_path=/m --enable_batching"
    assert settings_parser(*flags.split(), "--rest_api_timeout_in_ms=500") == Settings(
        paths=("m=/m",), port=9, request_timeout=0.5
    )


def test_serve_tensorflow_serving_container_variables_select_model(settings_parser, cli, tmp_path, monkeypatch):
    assert settings_parser(MODEL_NAME="digits", MODEL_BASE_PATH=tmp_path).paths == (f"digits={tmp_path / 'digits'}",)
    assert settings_parser("other").paths == ("other",)
    monkeypatch.setenv("MODEL_NAME", "absent")
    assert "MODEL_NAME" in cli("serve", status=2).err


def test_serve_fast_path_flag_overrides_environment(settings_parser):
    assert settings_parser().fast_path
    assert not settings_parser("--no-fast-path").fast_path
    assert not settings_parser(LAYERSERVE_FAST_PATH="false").fast_path
    assert settings_parser("--fast-path", LAYERSERVE_FAST_PATH="false").fast_path
