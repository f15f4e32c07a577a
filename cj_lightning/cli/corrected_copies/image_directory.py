"""A directory with a subdirectory per class. Output paths derive only from the source's, never from a decision."""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from cj_lightning.cli.corrected_copies.output import PlannedCopy
from cj_lightning.corrections.applying import ApplyOptions, plan_corrections
from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.data.class_names import ClassNameResolver, format_names
from cj_lightning.data.stored_samples import is_sample_path
from cj_lightning.utilities.exceptions import Argument, InvalidFileError, warn
from cj_lightning.utilities.table_readers import PROGRESS_BAR_OPTIONS

# Those that torchvision's ImageFolder loads, so that indices agree.
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_FILE_WRITERS: dict[str | None, Callable[[str, str], object]] = {
    None: shutil.copy2,
    "hard": lambda source, target: os.link(os.path.realpath(source), target),
    "symbolic": lambda source, target: os.symlink(os.path.realpath(source), target),
}


class _ImageDirectory:
    """Lists (path, label) items in the order of torchvision's ImageFolder."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self.classes = sorted(each.name for each in os.scandir(root) if each.is_dir() and each.name[0] != ".")
        labels = {name: index for index, name in enumerate(self.classes)}
        pairs = [(file, labels[name]) for file in files if (name := file.partition(os.sep)[0]) in labels]
        images = [pair for pair in pairs if pair[0].lower().endswith(_IMAGE_SUFFIXES)]
        images = sorted(images or [pair for pair in pairs if is_sample_path(pair[0])], key=lambda pair: pair[1])
        self.samples = [(os.path.join(root, file), label) for file, label in images]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.samples[index]


def plan_directory_copy(
    root: Path, chains: Sequence[DecisionChain], options: ApplyOptions, class_names: list[str] | None, link: str | None
) -> PlannedCopy:
    """`class_names` are the reviewed names of the sorted subdirectories. Files that are not samples stay in place."""
    files = _list_files(root)
    if not len(dataset := _ImageDirectory(root, files)):
        raise InvalidFileError(root, "there is no image in a subdirectory. Pass the directory that has one per class.")
    directory_names = dataset.classes
    if class_names is not None and len(class_names) != len(directory_names):
        problem = f" has {len(class_names):,} names for the subdirectories {format_names(directory_names)}."
        raise InvalidFileError(root, Argument("class_names"), problem)
    dataset.classes = class_names or directory_names
    _check_class_names(chains, root, dataset.classes)
    _, changes, is_dropped, skipped_count = plan_corrections(dataset, chains, options)

    prefix_length = len(os.path.join(root, ""))
    dropped_files = {dataset.samples[index][0][prefix_length:] for index in is_dropped.nonzero()[0].tolist()}
    new_classes = {
        dataset.samples[index][0][prefix_length:]: directory_names[label.index]
        for index, [(_, label)] in changes.items()
        if label.index not in (None, dataset.samples[index][1])
    }
    targets = _assign_targets([file for file in files if file not in dropped_files], new_classes)
    if emptied := {each.partition(os.sep)[0] for each in files} - {
        each.partition(os.sep)[0] for each in targets.values()
    }:
        warn(f"No file remains in {format_names(sorted(emptied))}, so the output has fewer classes.")
    moves = [(file.partition(os.sep)[0], name) for file, name in new_classes.items()]
    write = partial(_write_files, root, targets, _FILE_WRITERS[link])
    return PlannedCopy(len(dataset), moves, len(dropped_files), skipped_count, write)


def _list_files(root: Path) -> list[str]:
    def raise_error(error: OSError) -> None:
        raise error

    prefix_length = len(os.path.join(root, ""))
    directories = sorted(os.walk(root, onerror=raise_error, followlinks=True))
    return [
        os.path.join(directory, name)[prefix_length:] for directory, _, names in directories for name in sorted(names)
    ]


def _check_class_names(chains: Sequence[DecisionChain], root: Path, class_names: list[str]) -> None:
    """An index alone would also fit a directory of splits, or of other classes."""
    resolver = ClassNameResolver(class_names)
    decisions = {each.label: each for chain in chains if (each := chain[-1]).label and each.action == "change"}
    for label, decision in decisions.items():
        if label.name not in (None, str(label.index)) and not resolver.find_indices(label.text):
            problem = f"{label.name!r} is not a subdirectory of {root}, which has {format_names(class_names)}."
            fix = ("If those are the classes under other names, pass ", Argument("class_names"), " in their order.")
            raise InvalidFileError(decision.location, f"{problem} ", *fix)


def _assign_targets(files: list[str], new_classes: dict[str, str]) -> dict[str, str]:
    """Map each relative path to that in the output. A moved file whose name is taken becomes name~2, name~3, ..."""
    targets = {file: file for file in files if file not in new_classes}
    used_paths = {file.casefold() for file in targets}  # some file systems ignore case
    for file, class_name in new_classes.items():
        stem, suffix = os.path.splitext(os.path.join(class_name, file.partition(os.sep)[2]))
        candidates = itertools.chain([stem + suffix], (f"{stem}~{number}{suffix}" for number in itertools.count(2)))
        targets[file] = next(each for each in candidates if each.casefold() not in used_paths)
        used_paths.add(targets[file].casefold())
    return targets


def _write_files(root: Path, targets: dict[str, str], write_file: Callable[[str, str], object], output: Path) -> None:
    for directory in {"", *map(os.path.dirname, targets.values())}:
        os.makedirs(os.path.join(output, directory), exist_ok=True)
    for file, target in tqdm(targets.items(), desc="Writing", unit="", **PROGRESS_BAR_OPTIONS):
        write_file(os.path.join(root, file), os.path.join(output, target))
