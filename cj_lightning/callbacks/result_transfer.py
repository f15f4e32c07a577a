"""Returns the monitor's state to the launching process, which runs no hooks under spawn and fork strategies."""

import multiprocessing
import os
import pickle
import tempfile
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, override


class ResultTransferFile:
    """A private temporary file with a random name. Workers write it; it is deleted with its owner's monitor."""

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"cj_lightning-{uuid.uuid4().hex}")
        self._revision = b""  # of the state that this process last read or wrote
        weakref.finalize(self, _remove_if_owner, self._path, self._owner_pid)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a worker that is being spawned shares the file. Any other copy gets its own."""
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (type(self), ())

    def write_from_worker(self, get_state: Callable[[], dict[str, Any]]) -> None:
        if os.getpid() != self._owner_pid and multiprocessing.parent_process() is not None:
            revision = uuid.uuid4().bytes
            with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix="cj_lightning-", delete=False) as file:
                pickle.dump(revision, file)
                pickle.dump(get_state(), file)
            os.replace(file.name, self._path)
            self._revision = revision

    def read_if_changed(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            if (revision := pickle.load(file)) == self._revision:
                return None
            state, self._revision = pickle.load(file), revision
        return state


def _remove_if_owner(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)
