"""`layerserve serve`: build the server's Settings from options and environment variables, and start it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from layerserve.cli.options import POSITIVE_INTEGER, SECONDS, ByteSizeType, ListItemType, format_size, import_plugins
from layerserve.serving.settings import Settings

DEFAULT_SETTINGS = Settings()
BYTE_SIZE = ByteSizeType()
LIST_ITEM = ListItemType()
PORT_NUMBER = click.IntRange(0, 65535)
METAVARS = {POSITIVE_INTEGER: "N", SECONDS: "SECONDS", PORT_NUMBER: "PORT"}


def add_setting(
    flag: str, value_type: Any, help_text: str, *, field: str = "", metavar: str = ""
) -> Callable[[Any], Any]:
    """Return the option for one `field` of Settings, which also determines its default and environment variable."""
    field = field or flag.partition("/")[0].removeprefix("--").replace("-", "_")
    default = getattr(DEFAULT_SETTINGS, field)
    return click.option(
        flag,
        field,
        type=value_type,
        help=help_text,
        metavar=metavar or METAVARS.get(value_type),
        default=default,
        show_default=format_size(default) if value_type is BYTE_SIZE and default else None,
        multiple=isinstance(default, tuple),
        is_flag=isinstance(default, bool),
        envvar=f"LAYERSERVE_{field.upper()}",
        show_envvar=True,
    )


def add_tensorflow_flag(flag: str, help_text: str, **attributes: Any) -> Callable[[Any], Any]:
    """Return the option for a flag of TensorFlow Serving."""
    envvar = f"LAYERSERVE_{flag.removeprefix('--').upper()}"
    return click.option(
        flag, help=f"As in TensorFlow Serving: {help_text}", envvar=envvar, show_envvar=True, **attributes
    )


@click.command(short_help="Serve models over HTTP.")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=LIST_ITEM, envvar="LAYERSERVE_PATHS")
@add_setting("--store", str, "The model store: a directory (by default in your data directory) or s3://BUCKET/PREFIX.")
@add_setting(
    "--host",
    str,
    "The address to listen on; :: is every IPv4 and IPv6 address. Except on loopback, model management requires a key.",
)
@add_setting("--port", PORT_NUMBER, "The port to listen on.")
@add_setting("--workers", POSITIVE_INTEGER, "Server processes.")
@add_setting("--threads", POSITIVE_INTEGER, "Compute threads, in total for all workers. By default, the CPU quota.")
@add_setting("--memory-budget", BYTE_SIZE, "For models, requests and fits. By default, from the memory limit.")
@add_setting("--plugin", LIST_ITEM, "Import a module that registers custom layers.", field="plugins", metavar="MODULE")
@add_setting("--poll-interval", SECONDS, "The interval for scanning watched directories and polling a shared store.")
@add_setting("--api-key", str, "The management key. If unset, one is generated, except on loopback.", metavar="KEY")
@add_setting("--inference-key", str, "The key for predictions. By default, none is required.", metavar="KEY")
@add_setting("--cors-origin", LIST_ITEM, "Allow requests from this origin.", field="cors_origins", metavar="ORIGIN")
@add_setting(
    "--allowed-root",
    click.Path(exists=True, file_okay=False, path_type=Path),
    "Allow load requests for paths in this directory.",
    field="allowed_roots",
)
@add_setting(
    "--allowed-host", LIST_ITEM, "Allow load requests for URLs on this host.", field="allowed_hosts", metavar="HOST"
)
@add_setting("--log-level", click.Choice(["debug", "info", "warning", "error"], case_sensitive=False), "The log level.")
@add_setting("--log-format", click.Choice(["text", "json"], case_sensitive=False), "The format of log lines.")
@add_setting("--access-log", bool, "Log every request.")
@add_setting("--fast-path/--no-fast-path", bool, "Handle small predict requests without the ASGI stack.")
@add_setting("--max-body-bytes", BYTE_SIZE, "The maximum size of a request body that is buffered in memory.")
@add_setting("--max-model-bytes", BYTE_SIZE, "The maximum size of a model.")
@add_setting("--max-dataset-bytes", BYTE_SIZE, "The maximum size of a streamed data set.")
@add_setting("--max-workspace-bytes", BYTE_SIZE, "The maximum memory for one request's activations and outputs.")
@add_setting("--max-image-pixels", POSITIVE_INTEGER, "The maximum pixel count of an image.")
@add_setting("--max-jobs", POSITIVE_INTEGER, "The maximum number of concurrent jobs per worker.")
@add_setting("--request-timeout", SECONDS, "The timeout for a prediction.")
@add_setting("--read-timeout", SECONDS, "The timeout for reading one model's files.")
@add_setting("--body-timeout", SECONDS, "An upload's grace period, and its idle timeout.")
@add_setting("--keep-alive-timeout", SECONDS, "The timeout for an idle connection. Keep it above a load balancer's.")
@add_setting("--min-body-rate", BYTE_SIZE, "The minimum upload rate per second, after the grace period.")
@add_setting("--drain-timeout", SECONDS, "The timeout for in-flight requests after SIGTERM.")
@add_tensorflow_flag("--model_name", "the name for --model_base_path.", metavar="NAME")
@add_tensorflow_flag("--model_base_path", "one model's directory of numbered versions.", metavar="DIRECTORY")
@add_tensorflow_flag("--rest_api_port", "the HTTP port. It overrides --port.", type=PORT_NUMBER, metavar="PORT")
@add_tensorflow_flag("--rest_api_timeout_in_ms", "overrides --request-timeout.", type=POSITIVE_INTEGER, metavar="N")
@add_tensorflow_flag("--file_system_poll_wait_seconds", "overrides --poll-interval.", type=SECONDS, metavar="SECONDS")
@add_tensorflow_flag(
    "--enable_batching", "accepted; batching is always on.", is_flag=False, flag_value="true", expose_value=False
)
def serve(**options: Any) -> None:
    """Serve models over HTTP, with a console at /.

    PATH is a model file, a model directory, or a directory of models (name/version/files); NAME=PATH sets the model's
    name. With no PATH, an empty store gets the bundled example `digits`, which serves until it is deleted.

    List options may be repeated. Their environment variables, and LAYERSERVE_PATHS, separate values with commas;
    LAYERSERVE_ALLOWED_ROOTS separates them as the PATH variable does.
    """
    if sys.platform == "win32":
        raise click.ClickException("the server requires Linux or macOS; on Windows, run it in WSL or Docker")
    settings = build_settings(options)
    import_plugins(settings.plugins)

    from layerserve import api

    api.serve(settings)


def build_settings(options: dict[str, Any]) -> Settings:
    """Return the Settings for `options`, after translating TensorFlow Serving's flags and variables in place."""
    model_name = options.pop("model_name")
    model_base_path = options.pop("model_base_path")
    if model_base_path:
        options["paths"] += (f"{model_name or 'default'}={model_base_path}",)
    elif not options["paths"] and (model_name := model_name or os.environ.get("MODEL_NAME")):
        options["paths"] = (f"{model_name}={_get_container_model_directory(model_name)}",)
    elif model_name:
        raise click.UsageError("--model_name requires --model_base_path; to name a PATH, write NAME=PATH")

    if (port := options.pop("rest_api_port")) is not None:
        options["port"] = port
    if timeout_milliseconds := options.pop("rest_api_timeout_in_ms"):
        options["request_timeout"] = timeout_milliseconds / 1000
    if poll_interval_seconds := options.pop("file_system_poll_wait_seconds"):
        options["poll_interval"] = poll_interval_seconds
    return Settings(**options)


def _get_container_model_directory(model_name: str) -> Path:
    """Return the directory that TensorFlow Serving's container image uses for `model_name`, which must exist."""
    directory = Path(os.environ.get("MODEL_BASE_PATH", "/models")) / model_name
    if not directory.is_dir():
        raise click.UsageError(
            f"MODEL_NAME or --model_name refers to the directory {directory}, which does not exist; "
            "set MODEL_BASE_PATH or --model_base_path"
        )
    return directory
