"""A directory of results that loses nothing: not a user's edits, not an earlier run's files, not a concurrent run's."""

import contextlib
import hashlib
import itertools
import json
import posixpath
from collections.abc import Iterable, Iterator

from filelock import FileLock, Timeout
from fsspec.implementations.local import LocalFileSystem

from cj_lightning.utilities.filesystem import PathLike, exists, join, read_bytes, resolve_url, write_atomic

CONCURRENT_PREFIX = "concurrent-"
_CHECKSUMS_FILE_NAME = ".checksums.json"
_LOCK_FILE_NAME = ".lock"


@contextlib.contextmanager
def claim_directory(directory: str) -> Iterator[str]:
    """Lock `directory` or, while another run holds it, a subdirectory. A remote one cannot be locked."""
    subdirectories = (join(directory, f"{CONCURRENT_PREFIX}{number}") for number in itertools.count(1))
    with contextlib.ExitStack() as stack:
        for candidate in itertools.chain([directory], subdirectories):
            filesystem, location = resolve_url(candidate)
            try:
                if isinstance(filesystem, LocalFileSystem):
                    stack.enter_context(FileLock(join(location, _LOCK_FILE_NAME), timeout=0, thread_local=False))
            except Timeout:
                continue
            except OSError:  # the directory is not writable, which the first write reports
                pass
            yield candidate
            return


def write_output(directory: PathLike, name: str, data: bytes, *, protect_edits: bool = True) -> str:
    """Write to the first of `name`, `name-2`, ... that can be replaced, and return its path.

    On Windows, a file that is open in a spreadsheet cannot. With `protect_edits`, nor can a file that a user edited.
    """
    stem, suffix = posixpath.splitext(name)
    for number in itertools.count(1):
        candidate = name if number == 1 else f"{stem}-{number}{suffix}"
        path = join(directory, candidate)
        try:
            if not protect_edits or _record_checksum(directory, candidate, data):
                write_atomic(path, data)
                break
        except PermissionError:
            if not exists(path):
                raise
    return path


def list_unedited_files(directory: PathLike) -> list[str]:
    """The names of the files that are unchanged since they were written with `protect_edits`."""
    names = []
    for name, checksums in _read_checksums(directory).items():
        with contextlib.suppress(PermissionError):
            names += [name] if _compute_checksum(join(directory, name)) in checksums else []
    return names


def move_to_archive(directory: PathLike, names: Iterable[str]) -> None:
    """Move those of `names` that exist to a new subdirectory, `earlier-1`, `earlier-2`, ..., or copy the locked."""
    filesystem, location = resolve_url(directory)
    if existing_names := [name for name in names if filesystem.exists(join(location, name))]:
        candidates = (join(location, f"earlier-{number}") for number in itertools.count(1))
        archive_directory = next(each for each in candidates if not filesystem.exists(each))
        filesystem.makedirs(archive_directory)
        for name in existing_names:
            with contextlib.suppress(PermissionError):  # a local move copies before it fails to delete
                filesystem.mv(join(location, name), join(archive_directory, name), recursive=True)


def _record_checksum(directory: PathLike, name: str, data: bytes) -> bool:
    """Record `data` as the file's next content. Return False, and record nothing, if a user has edited the file."""
    recorded, old_checksum = _read_checksums(directory), _compute_checksum(join(directory, name))
    new_checksum = hashlib.sha256(data).hexdigest()
    if old_checksum not in (None, new_checksum, *recorded.get(name, [])):
        return False
    if new_checksum not in recorded.get(name, []):
        # Record both versions, in case the process is killed between the two writes.
        recorded[name] = list(filter(None, (old_checksum, new_checksum)))
        write_atomic(join(directory, _CHECKSUMS_FILE_NAME), json.dumps(recorded, indent=1).encode())
    return True


def _read_checksums(directory: PathLike) -> dict[str, list[str]]:
    """Empty if the record is missing or damaged, so that every existing file counts as edited."""
    try:
        entries = json.loads(read_bytes(join(directory, _CHECKSUMS_FILE_NAME))).items()
        return {name: list(checksums) for name, checksums in entries if name == posixpath.basename(name)}
    except FileNotFoundError, ValueError, AttributeError, TypeError:
        return {}


def _compute_checksum(path: PathLike) -> str | None:
    return hashlib.sha256(read_bytes(path)).hexdigest() if exists(path) else None
