"""A result's tables for loggers, and their Markdown, in which users' text stays text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import pandas as pd

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.plots import captions
from cj_lightning.reporting.review.previews import SamplePreview

_SUMMARY_ROW_COUNT = 10
_MAX_TEXT_LENGTH, _CONTEXT_LENGTH = 300, 80  # characters
_LABEL_HEADERS = {"attribute": "label", "given_name": "given", "suggested_name": "suggested"}
# Numeric character references survive Markdown, its table syntax and TensorBoard's sanitizer.
_ESCAPES = {ord(character): f"&#{ord(character)};" for character in "\\`*_[]<>&|#~$"}


@dataclass(frozen=True)
class TokenContext:
    """A suspect token and the text on each side."""

    before: str
    token: str
    after: str

    @override
    def __str__(self) -> str:
        return f"{self.before}⟦{self.token}⟧{self.after}"


def create_suspects_table(rows: pd.DataFrame, previews: Sequence[SamplePreview]) -> pd.DataFrame:
    """The logged columns of `rows`, from `AuditResult.samples`, with a `sample` column if a preview has text."""
    # Where a row has an attribute, that is the name of its position.
    table = rows.filter(["id"] if "attribute" in rows else ["id", "position"]).astype({"id": str})
    table = table.join(_select_label_columns(rows)).reset_index(drop=True)
    table["error probability"] = rows["error_probability"].to_numpy(float).round(3)
    if any(preview.text is not None for preview in previews):
        table["sample"] = [_extract_text(preview) for preview in previews]
    return table


def format_suspects(result: AuditResult, table: pd.DataFrame) -> str:
    placeholder = "Nothing is flagged." if result.informative else f"{captions.format_alerts(result)[0]}."
    return f"{_escape_text(captions.format_source(result))}\n\n{_format_table(table) if len(table) else placeholder}"


def format_summary(result: AuditResult) -> str:
    """The estimate and the passes that it is based on, the most confused pairs and the noisiest classes."""
    blocks = [f"{_escape_text(captions.format_source(result))} · {captions.format_off_diagonal(result)}"]
    estimate = captions.format_estimate(result)
    blocks += [f"**{estimate}**" if result.informative else f"{_escape_text(estimate)}."]
    blocks += [f"**{alert}.**" for alert in captions.format_alerts(result)]
    if len(result.passes):
        onset = captions.find_memorization_onset(result)
        memorization = "no memorization detected" if onset is None else f"memorization began at pass {onset}"
        blocks.append(f"{captions.format_counted_passes(result)}; {memorization}.")
    if len(pairs := result.pairs.head(_SUMMARY_ROW_COUNT)):
        figures = {"expected errors": pairs["expected_errors"].map("{:,.1f}".format), "flagged": pairs["flagged"]}
        blocks += ["#### Most confused pairs", _format_table(_select_label_columns(pairs).assign(**figures))]
    if result.informative:
        classes = result.classes[result.classes["samples"] > 0].nlargest(_SUMMARY_ROW_COUNT, "noise_rate")
        table = classes[["name", "samples", "noise_rate", "flagged"]]
        table = table.assign(noise_rate=table["noise_rate"].map("{:.1%}".format))
        headers = {"name": "class", "noise_rate": "estimated noise"}
        blocks += ["#### Noisiest classes", _format_table(table.rename(columns=headers))]
    return "\n\n".join(blocks)


def _select_label_columns(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.filter(_LABEL_HEADERS).astype(str).rename(columns=_LABEL_HEADERS)


def _extract_text(preview: SamplePreview) -> TokenContext | str:
    text = preview.text or ""
    if preview.highlight is None:
        return _truncate_text(text, _MAX_TEXT_LENGTH)
    start, end = preview.highlight
    before = text[:start] if start <= _CONTEXT_LENGTH else f"…{text[start - _CONTEXT_LENGTH : start]}"
    return TokenContext(before, text[start:end], _truncate_text(text[end:], _CONTEXT_LENGTH))


def _truncate_text(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _format_table(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *(map(_format_cell, row) for row in table.itertuples(index=False))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_cell(value: object) -> str:
    if isinstance(value, TokenContext):
        return f"{_escape_text(value.before)}<strong>⟦{_escape_text(value.token)}⟧</strong>{_escape_text(value.after)}"
    return f"{value:.3f}" if isinstance(value, float) else _escape_text(str(value))


def _escape_text(text: str) -> str:
    return " ".join(text.splitlines()).translate(_ESCAPES)
