"""The subcommands, and their errors as exit codes. Imports are lazy, so that --help does not load torch."""

import json
import stat
import sys
import traceback
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial

lazy from tqdm import tqdm

from cj_lightning.cli.arguments import create_parser
from cj_lightning.utilities.exceptions import Argument, DuplicateIdError, InputError, InvalidRowError
lazy from cj_lightning.auditing import audit, audit_features
lazy from cj_lightning.cli.corrected_copies.image_directory import plan_directory_copy
lazy from cj_lightning.cli.corrected_copies.output import check_output, write_output
lazy from cj_lightning.cli.corrected_copies.table import plan_table_copy
lazy from cj_lightning.cli.prediction_files.loader import LoadedPredictions, load_predictions
lazy from cj_lightning.cli.prediction_files.readers import LoadOptions, read_lines
lazy from cj_lightning.corrections.applying import ApplyOptions
lazy from cj_lightning.corrections.corrections import Corrections
lazy from cj_lightning.data.tasks import ADAPTER_CLASSES, TaskAdapter
lazy from cj_lightning.report import NoiseReport
lazy from cj_lightning.reporting import export
lazy from cj_lightning.reporting.review import label_studio, page
lazy from cj_lightning.reporting.review.queue import ReviewQueue
lazy from cj_lightning.utilities import filesystem
lazy from cj_lightning.utilities.output_directory import claim_directory
lazy from cj_lightning.utilities.table_readers import PROGRESS_BAR_OPTIONS

_MAX_LISTED_PAIRS = 10
_SCORE_PARAMETERS = ("task", "from_logits", "class_dim")
_AUDIT_PARAMETERS = (*_SCORE_PARAMETERS, "rule", "budget", "min_probability")


class ExitCode(IntEnum):
    OK = 0
    TOO_NOISY = 1
    BAD_INPUT = 2
    NOT_INFORMATIVE = 3
    CRASHED = 4  # Python's default of 1 would mean TOO_NOISY


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's arguments, and return its exit code."""
    args = create_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _print_note(f"warning: {message}")
        exit_code = ExitCode.BAD_INPUT
        try:
            commands = {"audit": _run_audit, "apply": _run_apply, "export": _run_export, "import": _run_import}
            return commands[args.command](args)
        except InputError as error:
            message = error.format_message(partial(_format_option, args))
        except OSError as error:
            message = f"No such file: {error.filename or error}" if isinstance(error, FileNotFoundError) else str(error)
        except Exception as error:
            traceback.print_exc()
            exit_code, message = ExitCode.CRASHED, repr(error)
    _print_note(f"error: {message}")
    if args.json:
        print(json.dumps({"error": message}))
    return exit_code


def _format_option(args: Namespace, argument: Argument) -> str:
    """Format a keyword argument as this subcommand's option of the same name, if there is one."""
    if argument.name not in args:
        return str(argument)
    option = ("--no-" if argument.value is False else "--") + argument.name.replace("_", "-")
    value = ",".join(map(str, argument.value)) if isinstance(argument.value, list) else argument.value
    return option if argument.value is ... or isinstance(argument.value, bool) else f"{option} {value}"


def _run_audit(args: Namespace) -> ExitCode:
    class_names = _read_class_names(args.class_names)
    is_multilabel = ADAPTER_CLASSES.get(args.task, TaskAdapter).has_label_lists
    options = LoadOptions(
        args.scores, args.label, args.ids, args.previews, class_names, args.ignore_index, is_multilabel, args.features
    )
    predictions = load_predictions(args.predictions, args.labels, options)
    _print_note(f"Using {predictions.description}")
    report = _audit_predictions(predictions, args).with_dataset(predictions.samples)
    with (
        claim_directory(args.output) as directory,
        tqdm(desc="Previews", unit="", **PROGRESS_BAR_OPTIONS) as progress_bar,
    ):

        def load_preview(sample_id: object) -> object:
            progress_bar.update()
            return predictions.preview and predictions.preview(sample_id)

        export.archive_other_outputs(report, directory)
        paths = export.save_report(report, directory, preview=predictions.preview and load_preview, limit=args.limit)
    exit_code = ExitCode.OK
    if args.fail_above is not None and not report.informative:
        exit_code = ExitCode.NOT_INFORMATIVE
        _print_note(f"failed: {report.withheld_reason}")
    elif args.fail_above is not None and report.noise_rate > args.fail_above:
        exit_code = ExitCode.TOO_NOISY
        _print_note(f"failed: the noise rate is {report.noise_rate:.2%}, above {args.fail_above:.2%}")
    text = f"{report}\nSuspects: {paths['issues']}\nReview:   {paths['review']}"
    _print_result(args, {**report.summary(), "passed": exit_code == ExitCode.OK, "files": paths}, text)
    return exit_code


def _audit_predictions(predictions: LoadedPredictions, args: Namespace) -> NoiseReport:
    options = {name: value for name in _AUDIT_PARAMETERS if (value := getattr(args, name)) is not None}
    options["ignore_index"] = predictions.ignore_index
    if args.features and (name := next((name for name in _SCORE_PARAMETERS if name in options), None)):
        raise InputError(Argument(name), " describes predictions. Omit it with --features.")
    if predictions.has_probability_names and not args.features:
        options.setdefault("from_logits", False)
    if args.corrections:
        corrections = Corrections.load(args.corrections, predictions.class_names)
        options["reviewed"] = lambda result: corrections.reviewed(result.with_dataset(predictions.samples))
    inputs = (predictions.preds, predictions.target, predictions.ids, predictions.class_names)
    run_audit = partial(audit_features, splits=predictions.splits) if args.features else audit
    bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    try:
        with tqdm(total=1, desc="Auditing", bar_format=bar_format, **PROGRESS_BAR_OPTIONS) as progress_bar:
            return run_audit(*inputs, **options, progress=lambda done: progress_bar.update(done - progress_bar.n))
    except InvalidRowError as error:
        details = {name: getattr(error, name) for name in ("position", "sample_id", "invalid_count")}
        raise InvalidRowError(predictions.row_numbers[error.row_index], error.reason, **details) from None
    except DuplicateIdError as error:
        raise DuplicateIdError(error.sample_id, predictions.row_numbers[error.row_index], error.difference) from None


def _run_apply(args: Namespace) -> ExitCode:
    check_output(args.output, args.data)
    class_names = _read_class_names(args.class_names)
    chains = Corrections.load(args.decisions, class_names, on_conflict=args.on_conflict).select_chains(args.split)
    options = ApplyOptions(args.ids, None, args.on_missing, has_split=args.split is not None)
    if stat.S_ISDIR(args.data.stat().st_mode):
        plan = plan_directory_copy(args.data, chains, options, class_names, args.link)
    else:
        plan = plan_table_copy(args.data, args.output, chains, options, args.label)
    if not args.dry_run:
        write_output(args.output, args.data, plan.write)
    counts = {
        "samples": plan.sample_count,
        "changed": len(plan.changes),
        "dropped": plan.dropped_count,
        "skipped": plan.skipped_count,
    }
    pairs = [{"given": old, "label": new, "count": count} for (old, new), count in Counter(plan.changes).most_common()]
    lines = [
        "{samples:,} samples: {changed:,} changed, {dropped:,} dropped; {skipped:,} decisions skipped".format(**counts),
        *("  {given} -> {label}: {count:,}".format(**pair) for pair in pairs[:_MAX_LISTED_PAIRS]),
        f"Dry run: {args.output} was not written" if args.dry_run else f"Wrote {args.output}",
    ]
    files = {} if args.dry_run else {"output": str(args.output)}
    _print_result(args, {**counts, "pairs": pairs, "files": files}, "\n".join(lines))
    return ExitCode.OK


def _run_export(args: Namespace) -> ExitCode:
    queue = _read_queue(args.report)
    output_directory = args.output or filesystem.join(args.report.removesuffix(".html"), "label-studio")
    paths = label_studio.write_queue(queue, output_directory, args.image_url)
    suspects = queue["suspects"]
    if len(suspects) < queue["num_flagged"]:
        _print_note(f"The report contains the top {len(suspects):,} of {queue['num_flagged']:,}; see audit --limit.")
    if args.image_url is None and suspects and not any("image" in each or "text" in each for each in suspects):
        _print_note("warning: the tasks show only ids. Pass --image-url, or audit with --previews.")
    text = f"Labeling config: {paths['config']}\n{len(suspects):,} tasks to import: {paths['tasks']}"
    _print_result(args, {"num_tasks": len(suspects), "files": paths}, text)
    return ExitCode.OK


def _run_import(args: Namespace) -> ExitCode:
    class_names = _read_queue(args.report)["class_names"] if args.report else _read_class_names(args.class_names)
    corrections = Corrections.load(args.decisions, class_names, on_conflict=args.on_conflict)
    corrections.save(args.output, on_conflict=args.on_conflict)
    counts = corrections.summary()
    text = "{change:,} changed, {keep:,} kept, {drop:,} dropped, {relabel:,} to relabel".format(**counts)
    _print_result(args, {**counts, "files": {"corrections": args.output}}, f"{text}; merged into {args.output}")
    return ExitCode.OK


def _read_queue(path: str) -> ReviewQueue:
    return page.read_queue(path if path.endswith(".html") else filesystem.join(path, export.PAGE_FILE_NAME))


def _read_class_names(list_or_path: str | None) -> list[str] | None:
    if list_or_path is None:
        return None
    return [name.strip() for name in list_or_path.split(",")] if "," in list_or_path else read_lines(list_or_path)


def _print_result(args: Namespace, result: Mapping[str, object], text: str) -> None:
    print(json.dumps(result, indent=1) if args.json else text)


def _print_note(message: str) -> None:
    print(message, file=sys.stderr)
