"""File access, local or through an fsspec URL."""

import glob
import io
import math
import os
import posixpath
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path
from typing import BinaryIO, TextIO
from zipfile import BadZipFile

from charset_normalizer import from_bytes
from fsspec import AbstractFileSystem, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from cj_lightning.utilities.exceptions import InvalidFileError

PathLike = str | os.PathLike[str]

# In order of preference. Among all encodings, short accented names are often taken for another code page.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}


def resolve_url(path: PathLike) -> tuple[AbstractFileSystem, str]:
    try:
        return url_to_fs(os.fspath(path))
    except ValueError as error:  # an unknown protocol
        raise InvalidFileError(path, str(error)) from None


def join(directory: PathLike, name: str) -> str:
    """Join as strings: pathlib would collapse the double slash of a URL."""
    return posixpath.join(os.fspath(directory), name)


def get_suffix(path: PathLike) -> str:
    """Return the suffix of the content in lower case: ".csv" for "a.CSV.gz"."""
    return Path(Path(path).stem if is_compressed(path) else path).suffix.lower()


def is_compressed(path: PathLike) -> bool:
    return infer_compression(os.fspath(path)) is not None


def exists(path: PathLike) -> bool:
    filesystem, location = resolve_url(path)
    return filesystem.exists(location)


def get_size(path: PathLike) -> int:
    filesystem, location = resolve_url(path)
    return filesystem.size(location)


def read_bytes(path: PathLike) -> bytes:
    filesystem, location = resolve_url(path)
    return filesystem.cat_file(location)


@contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Open a user's text file, which may be compressed. This is the only function that decodes one."""
    with open_binary(path) as file:
        # Without a threshold, the matches are the encodings that decode the file: its content is not prose.
        matches = from_bytes(file.read(), cp_isolation=list(_CODECS), threshold=math.inf, preemptive_behaviour=False)
        encodings = {name for match in matches for name in match.could_be_from_charset}
        del matches  # they hold the whole file
        if not (codec := next((codec for name, codec in _CODECS.items() if name in encodings), None)):
            raise InvalidFileError(path, 'the text is not UTF-8, UTF-16 or Windows-1252. Save it as "CSV UTF-8".')
        file.seek(0)
        with io.TextIOWrapper(file, codec, newline="") as text_file:
            yield text_file


@contextmanager
def open_binary(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file for reading, and decompress it as its suffix implies."""
    filesystem, location = resolve_url(path)
    try:
        with filesystem.open(location, "rb", compression=infer_compression(location)) as file:
            yield file
    except (EOFError, BadGzipFile, BadZipFile, LZMAError, zlib.error) as error:
        raise InvalidFileError(path, f"the file is truncated or corrupt ({error}). Copy or save it again.") from None


def write_atomic(path: PathLike, data: bytes) -> None:
    """Replace `path` so that a reader sees either the old content or the new."""
    filesystem, location = resolve_url(path)
    filesystem.makedirs(posixpath.dirname(location), exist_ok=True)
    if not isinstance(filesystem, LocalFileSystem):
        filesystem.pipe_file(location, data)  # uploads to an object store are atomic
        return
    target_path = Path(location)
    for stale_path in target_path.parent.glob(f".{glob.escape(target_path.name)}.*.partial"):
        stale_path.unlink(missing_ok=True)
    temporary_path = target_path.with_name(f".{target_path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
