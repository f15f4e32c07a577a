"""The files of decisions in a directory."""

import re

from cj_lightning.utilities import filesystem
from cj_lightning.utilities.exceptions import InvalidFileError
from cj_lightning.utilities.filesystem import PathLike

# By name, because a table of predictions also has the columns id and label.
_FILE_NAME = re.compile(r"([^/]*corrections[^/]*|issues(-\d+)?)\.csv", re.IGNORECASE)
_SPLIT_DIRECTORY_NAME = re.compile(r"train|val|test|\d+")


def find_decision_files(path: PathLike) -> list[PathLike]:
    """Return `path` if it is a file, else the decisions in it and in its split directories, oldest first."""
    system, root = filesystem.resolve_url(path)
    if not system.isdir(root):
        return [path]
    files = []
    for directory, subdirectories, names in system.walk(root, maxdepth=3):
        subdirectories[:] = filter(_SPLIT_DIRECTORY_NAME.fullmatch, subdirectories)
        files += [filesystem.join(directory, name) for name in names if _FILE_NAME.fullmatch(name) and name[0] != "."]
    if not files:
        raise InvalidFileError(path, "this directory has no corrections*.csv or issues.csv. Pass the files' paths.")
    files.sort(key=lambda file: (system.modified(file), file))
    return [filesystem.join(path, file.removeprefix(root.rstrip("/") + "/")) for file in files]
