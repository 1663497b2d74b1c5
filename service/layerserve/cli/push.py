"""`layerserve push`: upload a model to a running server."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from layerserve.cli.options import EXISTING_PATH, initialize_option, json_option, strict_option
from layerserve.cli.terminal import create_progress_bar, print_json, print_text
from layerserve.utils.formatting import escape_unprintable

if TYPE_CHECKING:
    import httpx

CONNECT_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 1800  # the server responds after compiling the model and evaluating its quality gate


@click.command(short_help="Upload a model to a running server.")
@click.argument("path", metavar="MODEL", type=EXISTING_PATH)
@click.option("--url", default="http://localhost:8501", envvar="LAYERSERVE_URL", show_envvar=True, help="The server.")
@click.option("--name", help="The model's name on the server. By default, that of its file or directory.")
@click.option("--api-key", envvar="LAYERSERVE_API_KEY", show_envvar=True, metavar="KEY", help="The management key.")
@click.option("--label", multiple=True, help="Assign this label to the new version, which is then staged by default.")
@click.option(
    "--promote/--stage", default=None, help="Make it the default version (the default without --label), or stage it."
)
@strict_option
@initialize_option
@json_option
def push(path: Path, url: str, name: str | None, api_key: str | None, as_json: bool, **options: Any) -> None:
    """Upload MODEL as a new version, and wait until the server has loaded it."""
    import httpx

    url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
    headers = {b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
    model_url = f"{url}/v1/models/{quote(name or get_default_model_name(path), safe='')}"
    query = {key: value for key, value in options.items() if value is not None}
    timeout = httpx.Timeout(RESPONSE_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS)
    try:
        with httpx.Client(headers=headers, timeout=timeout) as client:
            result = upload_model(client, model_url, path, query)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise click.ClickException(f"no response from {url}: {error}") from None
    if as_json:
        print_json(result)
        return
    state = "the default" if result["default"] else "staged"
    print_text(f"{result['name']} version {result['version']} is {state}")
    for change in result.get("signature_changes", ()):
        click.echo(f"Warning: {escape_unprintable(change)}", err=True)


def get_default_model_name(path: Path) -> str:
    """Return the name of a directory or the stem of a file. For a fixed file name, return its directory's."""
    path = path.resolve()
    if path.is_dir():
        return path.name
    has_fixed_name = path.name.lower() in ("model.json", "saved_model.pb", "saved_model.pbtxt")
    return path.parent.name if has_fixed_name else path.stem


def upload_model(client: "httpx.Client", url: str, path: Path, query: dict[str, Any]) -> Any:
    """POST the model's files at `path` as a multipart form, with a progress bar. Return the response's JSON."""
    from layerserve.formats import find_model_files

    with ExitStack() as stack:
        files = [
            ("files", (name, stack.enter_context(file.open("rb")))) for name, file in find_model_files(path).items()
        ]
        request: Any = client.build_request("POST", url, files=files)
        progress_bar = stack.enter_context(create_progress_bar(int(request.headers.get("Content-Length", 0)), "B"))

        def stream_body() -> Iterator[bytes]:
            for chunk in request.stream:
                yield chunk
                progress_bar.update(len(chunk))

        return parse_response(client.post(url, params=query, headers=request.headers, content=stream_body()))


def parse_response(response: "httpx.Response") -> Any:
    """Return the JSON object of a successful response, or raise ClickException with the server's error."""
    try:
        content = response.json()
    except ValueError:
        content = None
    if response.is_success and isinstance(content, dict):
        return content
    message = content.get("error") if isinstance(content, dict) else None
    message = message or "not a layerserve response; check --url"
    hint = "; pass the key with --api-key" if response.status_code == 401 else ""
    raise click.ClickException(f"the server returned status {response.status_code}: {message}{hint}")
