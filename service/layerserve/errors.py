"""The exception hierarchy. Every message is safe to show to a client: it says where, what was expected and what was
received."""

from typing import Any


class LayerserveError(Exception):
    """Base class of all errors that layerserve raises deliberately.

    `status_code` and `headers` are those of the HTTP response that reports the error.
    """

    status_code = 400
    headers: tuple[tuple[str, str], ...] = ()


class ModelError(LayerserveError, ValueError):
    """The files do not define a valid model."""


class UnsupportedError(ModelError):
    """The model is valid, but needs a feature that is not implemented."""


class InputError(LayerserveError, ValueError):
    """The data or the options of a call are invalid."""


class DivergedError(InputError):
    """A training loss became NaN or infinite."""


class UnsupportedMediaTypeError(InputError):
    """The Content-Type or Content-Encoding of a request is not supported."""

    status_code = 415


class NotAcceptableError(InputError):
    """The Accept header of a request allows none of the media types that the response can have."""

    status_code = 406


class ShapeError(LayerserveError, ValueError):
    """An op received incompatible shapes."""


class LimitError(LayerserveError):
    """A size exceeds a documented limit."""

    status_code = 413


class NotFoundError(LayerserveError):
    """The model, version, label or job does not exist."""

    status_code = 404


class ConflictError(LayerserveError):
    """The request conflicts with the current state of a model."""

    status_code = 409


class ConcurrentModificationError(ConflictError):
    """The default version or the quality gate was modified during gate evaluation."""


class GateError(ConflictError):
    """A version failed the quality gate. `report` is its GateReport, and `details` extends the error response."""

    def __init__(self, report: Any) -> None:
        super().__init__(f"the version failed the quality gate and takes no traffic: {'; '.join(report.failures)}")
        self.report = report
        self.details = {"gate": report.model_dump()}


class UnauthorizedError(LayerserveError):
    """The API key is missing or incorrect."""

    status_code = 401
    headers = (("www-authenticate", "Bearer"),)


class ForbiddenError(LayerserveError):
    """The request is not allowed with any API key."""

    status_code = 403


class OverloadedError(LayerserveError):
    """The server has no capacity for the request now; a retry may succeed."""

    status_code = 429
    headers = (("retry-after", "1"),)


class FilesChangedError(OverloadedError):
    """The files of a watched version changed, and the watcher has not loaded the new ones yet."""

    def __init__(self) -> None:
        super().__init__("the version's files have changed, and the new files are not loaded yet; retry the request")


class DeadlineError(LayerserveError):
    """The deadline for a request expired: the server's, or a shorter one that the client set."""

    status_code = 504


class SlowBodyError(DeadlineError):
    """A request body arrived more slowly than `body_timeout` and `min_body_rate` allow."""

    status_code = 408
    headers = (("connection", "close"),)


class StorageError(LayerserveError):
    """The store could not be read or written."""

    status_code = 503


class DiskFullError(StorageError):
    """The store's disk has no free space."""

    status_code = 507


class CorruptDataError(StorageError):
    """A stored file is invalid or does not match its checksum."""


class UnusableStoreError(StorageError):
    """The store has a state or a format in which using it could lose models."""


class VersionLoadError(StorageError):
    """A stored version failed to load."""
