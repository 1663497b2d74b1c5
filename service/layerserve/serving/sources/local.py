"""Models that a load request names by a path on the server. Only files under `allowed_roots` are read."""

import os
from pathlib import Path

from layerserve.errors import ForbiddenError, InputError, NotFoundError
from layerserve.formats import find_model_files
from layerserve.serving.settings import Settings
from layerserve.utils.formatting import format_repr


def resolve_local_files(source: str, settings: Settings) -> dict[str, Path]:
    """Return the files of the model at `source`, which is absolute or relative to an allowed root.

    Symbolic links are resolved before the check. The ForbiddenError for a path outside the roots does not reveal
    whether the path exists.
    """
    roots = [Path(os.path.realpath(root)) for root in settings.allowed_roots]
    if not roots:
        raise ForbiddenError(
            "loading by path is disabled; upload the files, or start the server with --allowed-root DIRECTORY"
        )

    def resolve_allowed_path(path: Path) -> Path:
        real_path = Path(os.path.realpath(path))
        if not any(real_path.is_relative_to(root) for root in roots):
            raise ForbiddenError(f"source: {format_repr(source)} is, or links to, a path outside the allowed roots")
        return real_path

    try:
        for candidate in dict.fromkeys(root / source for root in roots):
            if resolve_allowed_path(candidate).exists():
                files = {name: resolve_allowed_path(path) for name, path in find_model_files(candidate).items()}
                for path in files.values():
                    path.open("rb").close()  # a failure during the copy would be reported as a StorageError
                return files
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it contains no model files"
        raise InputError(f"source: {format_repr(source)} cannot be read: {cause}") from None
    raise NotFoundError(f"source: {format_repr(source)} does not exist under the allowed roots")
