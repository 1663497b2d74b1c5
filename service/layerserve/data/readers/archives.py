"""Zip archives of data, read without extracting them."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from layerserve.errors import InputError, LayerserveError

_ENCRYPTED_FLAG = 1
_CORRUPT_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    ValueError,
    OverflowError,
)


@contextmanager
def open_zip(stream: IO[bytes], description: str) -> Iterator[zipfile.ZipFile]:
    """Open `stream` as a zip archive. `description` names the expected file in error messages.

    Raises InputError for a corrupt archive, also if that is detected while the caller reads its entries.
    """
    with ExitStack() as stack:
        if not stream.seekable():  # the central directory is at the end
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, spool)
            stream = spool
        try:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            for entry in archive.infolist():
                # zipfile limits the decompressed size of one read only for these two methods.
                is_supported = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if not is_supported or entry.flag_bits & _ENCRYPTED_FLAG:
                    raise InputError(f"expected {description} that is stored or deflated, with no password")
                if entry.header_offset < 0:
                    raise zipfile.BadZipFile
            yield archive
        except LayerserveError:
            raise
        except _CORRUPT_ZIP_ERRORS:
            raise InputError(f"expected {description}, got a corrupt file or another format") from None
