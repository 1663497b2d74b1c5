"""Models that a load request names by URL. Requests go only to `allowed_hosts`."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from layerserve.errors import ForbiddenError, InputError, LimitError
from layerserve.formats import SAVED_MODEL_FILE_NAMES, MissingFilesError
from layerserve.serving.processes import executors
from layerserve.serving.settings import MIB, Settings
from layerserve.serving.sources.transfer_rate import TransferRateMonitor
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.utils.formatting import format_repr

_MAX_REDIRECTS = 5
_MAX_MODEL_JSON_BYTES = 64 * MIB
_DEFAULT_PORTS = {"http": 80, "https": 443}

# Receives the bytes downloaded so far, and the total bytes if known.
ProgressCallback = Callable[[int, int | None], None]
ModelReader = Callable[[Mapping[str, Path]], object]


class ModelDownloader:
    """Downloads the file at the URL `source`, and those under `path_prefix` that a model.json or SavedModel needs."""

    def __init__(self, source: str, path_prefix: str | None, settings: Settings) -> None:
        self._settings = settings
        self._url = self._validate_url(source)
        self._path_prefix = path_prefix or ""

    async def download_files(
        self, staging: StagingDirectory, on_progress: ProgressCallback, read_model: ModelReader
    ) -> None:
        """Download to `staging`. Only `read_model`, the isolated reader, may parse a SavedModel to find its files."""
        async with httpx.AsyncClient(timeout=self._settings.body_timeout) as client:
            name = self._url.path.rpartition("/")[2] or "model"
            await self._download_file(client, self._url, staging, name, on_progress)

            async def download_part(part_name: str, relative_url: str) -> None:
                # As in tfjs, the URL is relative to the original URL, even if that redirects, and inherits its query.
                url = self._validate_url(self._path_prefix + relative_url, self._url)
                if self._url.query and (url.scheme, url.netloc) == (self._url.scheme, self._url.netloc):
                    url = url.copy_with(query=self._url.query)
                await self._download_file(
                    client, url, staging, part_name, lambda received_bytes, _: on_progress(received_bytes, None)
                )

            if name in SAVED_MODEL_FILE_NAMES:
                # The graph names the assets and the index, and the index names the shards.
                while names := await executors.run_management_task(_list_missing_files, read_model, staging):
                    for part_name in names:
                        await download_part(part_name, quote(part_name))
            else:
                for shard in await executors.run_management_task(_list_shards, staging.get_files()[name]):
                    await download_part(shard, quote(shard, safe="/%:"))

    async def _download_file(
        self,
        client: httpx.AsyncClient,
        url: httpx.URL,
        staging: StagingDirectory,
        name: str,
        on_progress: ProgressCallback,
    ) -> None:
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                    if not response.has_redirect_location:
                        return await self._save_response(response, staging, name, on_progress)
                    url = self._validate_url(response.headers["location"], url)
        except httpx.HTTPError as error:
            raise InputError(f"source: the download of {format_repr(name)} failed: {type(error).__name__}") from None
        raise InputError(f"source: {format_repr(name)} redirects more than {_MAX_REDIRECTS} times")

    async def _save_response(
        self, response: httpx.Response, staging: StagingDirectory, name: str, on_progress: ProgressCallback
    ) -> None:
        if response.status_code != 200:
            raise InputError(f"source: expected status 200 for {format_repr(name)}, got {response.status_code}")
        # Object stores send a gzip-encoded object regardless of Accept-Encoding. A single gzip layer is safe to
        # decode, because it expands a chunk by a factor of at most about 1000.
        encoding = response.headers.get("content-encoding", "identity")
        if encoding not in ("identity", "gzip"):
            raise InputError(
                f"source: expected Content-Encoding identity or gzip for {format_repr(name)}, "
                f"got {format_repr(encoding)}"
            )
        content_length = response.headers.get("content-length", "")
        total_bytes = None
        if content_length.isdecimal() and encoding == "identity":
            total_bytes = staging.size_bytes + int(content_length)
            if total_bytes > self._settings.max_model_bytes:
                raise LimitError(
                    f"source: size of {total_bytes:,} bytes exceeds max_model_bytes={self._settings.max_model_bytes:,}"
                )
        staging.open_file(name)
        rate_monitor = TransferRateMonitor(self._settings)
        async for chunk in response.aiter_bytes():
            await executors.run_io_task(staging.write_chunk, chunk)
            on_progress(staging.size_bytes, total_bytes)
            rate_monitor.record_bytes(len(chunk))
            if rate_monitor.is_too_slow():
                raise InputError(
                    f"source: the download of {format_repr(name)} was slower than "
                    f"min_body_rate={self._settings.min_body_rate:,} bytes per second"
                )

    def _validate_url(self, address: str, base_url: httpx.URL | None = None) -> httpx.URL:
        """Return `address` resolved against `base_url`. Raises ForbiddenError unless its host is allowed."""
        try:
            url = base_url.join(address) if base_url else httpx.URL(address)
            host = url.host
        except (httpx.InvalidURL, ValueError):
            raise InputError(f"source: {format_repr(address)} is not a valid URL") from None
        if url.scheme not in _DEFAULT_PORTS or not host:
            raise InputError(f"source: expected an http or https URL, got {format_repr(address)}")
        if ":" in host:
            host = f"[{host}]"
        # An allowed host with no port matches only the scheme's default port.
        authorities = {f"{host}:{url.port}"} if url.port else {host, f"{host}:{_DEFAULT_PORTS[url.scheme]}"}
        if authorities.isdisjoint(allowed_host.lower() for allowed_host in self._settings.allowed_hosts):
            raise ForbiddenError(
                f"source: the host {format_repr(min(authorities))} is not allowed; "
                "upload the files, or start the server with --allowed-host HOST"
            )
        return url


def _list_missing_files(read_model: ModelReader, staging: StagingDirectory) -> Sequence[str]:
    try:
        read_model(staging.get_files())
    except MissingFilesError as error:
        return error.file_names
    return ()


def _list_shards(path: Path) -> list[str]:
    """Return the shard names in the model.json at `path`. Any other file has none, and the reader validates it."""
    if path.stat().st_size > _MAX_MODEL_JSON_BYTES:
        return []
    try:
        document: Any = json.loads(path.read_bytes())
        shards = [shard for group in document["weightsManifest"] for shard in group["paths"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return list(dict.fromkeys(shard for shard in shards if isinstance(shard, str) and shard.isprintable()))
