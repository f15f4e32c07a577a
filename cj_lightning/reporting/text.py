"""An `AuditResult` as plain text."""

from cj_lightning.pipeline.result import OUTPUT_LAYER, AuditResult

_LISTED_PAIR_COUNT = 3
_FEATURE_TEMPLATE = (
    "near-duplicate pairs: {num_duplicate_pairs:,} ({num_conflicting_duplicate_pairs:,} with conflicting labels, "
    "{num_cross_split_duplicate_pairs:,} across splits); outliers to drop: {num_outliers:,}"
)


def format_rate(rate: float) -> str:
    """A percentage, with two significant digits from 0.1% down, where one decimal would read as zero."""
    return f"{100 * rate:.2g}%" if 1e-6 <= rate < 1e-3 else f"{rate:.1%}"


def format_headline(result: AuditResult) -> str:
    if result.withheld_reason is not None:
        return result.withheld_reason
    (rate, low, high), adapter = map(format_rate, (result.noise_rate, *result.noise_rate_interval)), result.adapter
    return f"about {rate} of {adapter.unit_name} wrong ({low} to {high}), {result.num_flagged:,} {adapter.flag_noun}"


def format_interval_basis(result: AuditResult) -> str:
    """What the range rests on, and what would narrow it."""
    if result.review_sample_size:
        basis = f"95% confidence interval from a sample of {result.review_sample_size:,} decisions"
    elif result.adapter.aggregates_rows:
        basis = "a more accurate model would narrow the range"
    else:
        basis = "to narrow the range, decide report.sample_for_review(200) and pass the decisions to with_corrections"
    if reviewed_count := int(result.row_scores.reviewed.sum()):
        return f"{reviewed_count:,} reviewed, about {result.remaining_error_count:,.0f} errors remain; {basis}"
    return basis


def format_summary(result: AuditResult) -> str:
    adapter = result.adapter
    lines = [
        f"Label noise{f' in {result.split}' if result.split else ''}: {format_headline(result)}",
        f"{result.num_samples:,} {adapter.row_name}, {len(result.class_names):,} {adapter.class_noun}; "
        f"off-diagonal share of the confident joint {result.off_diagonal_share:.1%}"
        + ("" if result.exact else " (not the exact two-pass joint)"),
    ]
    if result.informative and result.stored_class_rates is None:
        lines.append(format_interval_basis(result))
        lines.append(
            f"{'model' if result.duplicates is None or result.layer == OUTPUT_LAYER else 'probe'} "
            f"accuracy {result.accuracy:.1%} against the given labels, "
            f"about {result.estimated_true_accuracy:.1%} against the true ones"
        )
    if result.left_out:
        lines.append(f"{result.left_out:,} invalid rows left out")
    if counted := result.summary()["counted_passes"]:
        lines.append(f"based on {len(counted)} of {len(result.pass_records)} passes ({counted[0]} to {counted[-1]})")
    for pair in result.pairs.head(_LISTED_PAIR_COUNT).to_dict("records"):
        lines.append(f"{adapter.pair_template.format_map(pair)}: {pair['flagged']:,} flagged")
    for first, second in result.synonyms[:_LISTED_PAIR_COUNT]:
        lines.append(f"{result.class_names[first]} and {result.class_names[second]} seem to be one class")
    if result.layer == OUTPUT_LAYER:
        lines.append("judged from the model's output")
    elif result.layer is not None:
        lines.append(f"judged from the layer {result.layer!r}, not from the model's output")
    if result.duplicates is not None:
        lines.append(_FEATURE_TEMPLATE.format_map(result.summary()))
    return "\n  ".join(lines)
