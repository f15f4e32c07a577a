"""The phrases about a result that figures and logged text share."""

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.text import format_headline


def format_source(result: AuditResult) -> str:
    """For example "val · pass 7 · 5,000 samples"."""
    parts = [result.split] if result.split else []
    parts += [f"pass {number}" for number in result.passes["number"].tail(1)]
    return " · ".join([*parts, _format_size(result)])


def format_joint_source(result: AuditResult) -> str:
    """As `format_source`, with the pass that the joint is of."""
    return " · ".join(filter(None, [result.split, format_joint_pass(result).lower(), _format_size(result)]))


def format_joint_pass(result: AuditResult) -> str:
    """For example "Pass 7", or "Pass 4, the last counted" if later passes do not count; empty without passes."""
    if result.uncounted_joint is not None and (ranges := find_counted_ranges(result)):
        return f"Pass {ranges[-1][1]}, the last counted"
    return "".join(f"Pass {number}" for number in result.passes["number"].tail(1))


def _format_size(result: AuditResult) -> str:
    return f"{result.num_samples:,} {result.adapter.row_name}"


def format_estimate(result: AuditResult) -> str:
    headline = format_headline(result)
    return headline[0].upper() + headline[1:]


def format_off_diagonal(result: AuditResult) -> str:
    return f"{result.off_diagonal_share:.1%} off the diagonal"


def format_alerts(result: AuditResult) -> list[str]:
    """The reasons not to take the joint at face value. Each fits on one line of a card."""
    is_memorized = result.uncounted_joint is None and result.passes["memorising"].tail(1).any()
    alerts = {
        f"{format_estimate(result).partition(':')[0]}: nothing is flagged": not result.informative,
        "Memorized pass: the matrix may understate the noise": is_memorized,
        "Not exact: counted with earlier thresholds": not result.exact,
    }
    return [alert for alert, applies in alerts.items() if applies]


def format_counted_passes(result: AuditResult) -> str:
    """For example "Passes counted: 2–4, 7"."""
    ranges = [str(first) if first == last else f"{first}–{last}" for first, last in find_counted_ranges(result)]
    if len(ranges) > 4:
        ranges[2:-1] = ["…"]
    return f"Passes counted: {', '.join(ranges) or 'none yet'}"


def find_counted_ranges(result: AuditResult) -> list[tuple[int, int]]:
    """The first and last number of each range of consecutive counted passes."""
    counted = set(result.passes["number"][result.passes["counted"]].tolist())
    starts = sorted(number for number in counted if number - 1 not in counted)
    ends = sorted(number for number in counted if number + 1 not in counted)
    return list(zip(starts, ends, strict=True))


def find_memorization_onset(result: AuditResult) -> int | None:
    """The number of the first memorized pass."""
    return min(result.passes["number"][result.passes["memorising"]], default=None)
