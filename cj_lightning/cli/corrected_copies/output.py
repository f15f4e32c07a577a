"""An output that appears complete or not at all, and the summary of its changes."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cj_lightning.utilities.exceptions import Argument, InvalidFileError


class PlannedCopy(NamedTuple):
    sample_count: int  # in the source
    changes: list[tuple[str, str]]  # the old and the new label of each changed sample
    dropped_count: int
    skipped_count: int  # of decisions
    write: Callable[[Path], None]


def check_output(output: Path, source: Path) -> None:
    fix = ("Choose another ", Argument("output"), ".")
    if os.path.lexists(output):
        raise InvalidFileError(output, "this path exists, and is never overwritten. ", *fix)
    if output.resolve().is_relative_to(source.resolve()):
        raise InvalidFileError(output, f"this path is inside {source}, which is never modified. ", *fix)


def write_output(output: Path, source: Path, write: Callable[[Path], None]) -> None:
    """Write into a temporary directory beside `output`, and rename the result."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{output.name}.", output.parent) as directory:
        write(path := Path(directory, output.name))
        check_output(output, source)  # another process may have created it meanwhile
        path.rename(output)
