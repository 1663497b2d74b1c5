"""The minimum transfer rate of request bodies and downloads."""

from time import monotonic

from layerserve.serving.settings import Settings


class TransferRateMonitor:
    """Enforces `min_body_rate`.

    Each received byte extends `deadline` by 1 / `min_body_rate` seconds, up to `body_timeout` seconds from now.
    """

    def __init__(self, settings: Settings) -> None:
        self._timeout_seconds = settings.body_timeout
        self._min_rate = settings.min_body_rate
        self.deadline = monotonic() + self._timeout_seconds

    def record_bytes(self, byte_count: int) -> None:
        extension_seconds = byte_count / self._min_rate if self._min_rate else self._timeout_seconds
        self.deadline = min(self.deadline + extension_seconds, monotonic() + self._timeout_seconds)

    def is_too_slow(self) -> bool:
        return monotonic() > self.deadline
