"""The command's arguments. An option has the name of the `audit` or `Corrections` parameter that it sets."""

import argparse
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cj-lightning",
        description="Find wrong labels in saved predictions, exchange them with review tools, and correct them.",
        epilog="Exit codes: 0 success, 1 noise rate above --fail-above, 2 bad input, 3 estimate withheld, "
        "4 unexpected error.",
    )
    parser.add_argument("--version", action="version", version=version("cj-lightning"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, description in (
        ("audit", _add_audit_arguments, "Audit saved predictions; write the report and the review page."),
        ("apply", _add_apply_arguments, "Write a corrected copy of an image directory or a table."),
        ("export", _add_export_arguments, "Convert a saved report to Label Studio tasks."),
        ("import", _add_import_arguments, "Merge Label Studio exports and other decisions into one file."),
    ):
        command = commands.add_parser(name, help=description, description=description)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"expected a fraction from 0 to 1, such as 0.05 or 5%; got {text}")


def _add_audit_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("predictions", type=Path, help="probabilities or logits: .npy, .npz, .csv, .tsv, .xlsx, .jsonl or .parquet")
    add("labels", type=Path, nargs="?", help="the given labels, if they are in a separate file (also .txt)")
    add("-o", "--output", default="label_noise", metavar="DIRECTORY", help="for the report (default: %(default)s)")
    add("--features", action="store_true", help="the file has embeddings or other features instead of predictions")
    add("--fail-above", type=_parse_fraction, metavar="RATE", help="exit with 1 above this noise rate: 0.05 or 5%%")
    add = command.add_argument_group("input, if it cannot be inferred from names and shapes").add_argument
    add("--scores", metavar="NAME", help="an array, a column, columns a,b,c, or 'prefix*'")
    add("--label", metavar="NAME", help="the column or array of given labels")
    add("--ids", metavar="NAME", help="a column or array, or a .npy or .txt file (default: id, else row indices)")
    add("--previews", metavar="NAME", help="a column, array or .npy or .txt file of texts, images or image paths")
    add("--class-names", metavar="NAMES", help="a,b,c in the order of the scores, or a file with one per line")
    add("--task", choices=("multiclass", "binary", "multilabel", "token", "segmentation"))
    add("--from-logits", action=argparse.BooleanOptionalAction, help="whether the scores are logits")
    add("--ignore-index", type=int, metavar="LABEL", help="skip rows with this label")
    add("--class-dim", type=int, choices=(1, -1), help="the class axis of scores with more than two axes")
    add = command.add_argument_group("flagging").add_argument
    add("--budget", type=int, metavar="N", help="flag the N most suspect samples")
    add("--min-probability", type=_parse_fraction, metavar="P", help="flag labels with at least this error probability")
    add("--rule", help="flag by a rule of confident learning, such as prune_by_noise_rate")
    add(
        "--corrections", action="append", metavar="FILE", help="recalibrate with the decisions in this file; repeatable"
    )
    add("--limit", type=int, default=5000, metavar="N", help="suspects on the review page (default: %(default)s)")


def _add_apply_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("decisions", nargs="+", help="corrections.csv, an edited issues.csv or a Label Studio export; earliest first")
    add("data", type=Path, help="a directory with a subdirectory per class, or a table; it is never modified")
    add("-o", "--output", type=Path, required=True, help="the directory or table to create")
    add("--dry-run", action="store_true", help="check the decisions and print the summary, but write nothing")
    add("--link", choices=("hard", "symbolic"), help="link a directory's files instead of copying them")
    add("--on-missing", choices=("error", "skip"), default="error", help="if a reviewed sample is not in the data")
    add("--on-conflict", choices=("error", "later", "skip"), default="error", help="how to resolve conflicts")
    add("--split", action="append", metavar="NAME", help="apply only this split's decisions; repeatable")
    add("--label", metavar="NAME", help="a table's column of labels")
    add("--ids", metavar="NAME", help="a table's column of ids")
    add("--class-names", metavar="NAMES", help="a,b,c in class order, or a file with one per line")


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("report", help="a report directory or a review page")
    add("-o", "--output", metavar="DIRECTORY", help="for tasks.json and config.xml (default: REPORT/label-studio)")
    add("--image-url", metavar="PATTERN", help="link images, as in 'https://example.com/{id}.jpg'")


def _add_import_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("decisions", nargs="+", help="Label Studio JSON or CSV, corrections.csv or issues.csv; earliest first")
    add("-o", "--output", default="corrections.csv", metavar="FILE", help="to create or extend (default: %(default)s)")
    add("--on-conflict", choices=("error", "later", "skip"), default="error", help="how to resolve conflicts")
    add = command.add_mutually_exclusive_group().add_argument
    add("--report", help="the saved report whose class names validate the decisions")
    add("--class-names", metavar="NAMES", help="a,b,c or a file with one per line, instead of --report")
