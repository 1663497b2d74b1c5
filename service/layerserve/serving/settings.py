"""The server's settings. They can be pickled, and this module is cheap to import."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

from layerserve.utils.system import get_memory_limit

MIB = 1 << 20
GIB = 1 << 30


def _compute_default_limit(max_bytes: int, divisor: int) -> int:
    """Return the memory limit / `divisor`, up to `max_bytes`, so that input at the limit fits in a small container."""
    return min(max_bytes, max(1, get_memory_limit() // divisor // MIB) * MIB)


@dataclass(frozen=True)
class Settings:
    """Sizes are in bytes, and durations in seconds. A field's comment gives the meaning of None."""

    # Models
    paths: tuple[str, ...] = ()  # PATH or NAME=PATH: read-only, and watched for new versions
    store: str | None = None  # a directory or s3://bucket/prefix; None: the user's data directory
    plugins: tuple[str, ...] = ()  # modules that register custom layers
    poll_interval: float = 1.0  # between scans of the PATHs, and between polls for other replicas' changes

    # Process
    host: str = "127.0.0.1"
    port: int = 8501
    workers: int = 1
    threads: int | None = None  # the total for all workers; None: the CPU quota
    memory_budget: int | None = None  # the total for all workers; None: derived from the memory limit
    drain_timeout: float = 30.0
    log_level: str = "info"
    log_format: str = "text"  # or "json"
    access_log: bool = False
    fast_path: bool = True  # serve predictions without ASGI where possible

    # Access control
    api_key: str | None = field(default=None, repr=False)  # None: no key on loopback, a generated one elsewhere
    inference_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    allowed_roots: tuple[Path, ...] = ()  # the directories from which a load request may read
    allowed_hosts: tuple[str, ...] = ()  # the HOST or HOST:PORT values from which a load request may download

    # Limits
    # A request body that is buffered in memory, before and after decompression
    max_body_bytes: int = field(default_factory=lambda: _compute_default_limit(256 * MIB, 32))
    # A model's files, and its decoded weights
    max_model_bytes: int = field(default_factory=lambda: _compute_default_limit(2 * GIB, 8))
    # The activations and outputs of one call
    max_workspace_bytes: int = field(default_factory=lambda: _compute_default_limit(2 * GIB, 4))
    max_dataset_bytes: int = 64 * GIB  # a data set that is streamed or stored on disk
    max_image_pixels: int = 64_000_000
    body_timeout: float = 30.0  # a body's grace period, and the maximum time between two of its chunks
    min_body_rate: int = 16 * 1024  # the average bytes per second after the grace period
    keep_alive_timeout: float = 620.0  # for an idle connection; Google Cloud's load balancer reuses one for 600 s
    read_timeout: float = 60.0  # for reading one model's files
    request_timeout: float = 30.0  # for one prediction
    max_jobs: int = 4  # concurrent jobs per worker

    # Not options: serving.startup.prepare_server sets these once for all workers.
    example_version: int | None = None  # the version number of `digits`; None: the example is not served
    run_directory: Path | None = None  # private to this server's workers; None: there are no peer workers

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
