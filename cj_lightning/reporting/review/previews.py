"""Images and text of samples, fetched from a dataset."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from PIL import Image

from cj_lightning.data.label_values import as_array, read_label
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.review import images, masks
from cj_lightning.reporting.review.content import SampleContent, read_item, read_preview_output
from cj_lightning.reporting.review.sample_reader import SampleReader
from cj_lightning.utilities.exceptions import warn
from cj_lightning.utilities.rng_isolation import preserve_rng_state

type PreviewFunction = Callable[[Any], object]  # takes a dataset item, or an id


class Tokenizer(Protocol):
    """The methods of a Hugging Face tokenizer that previews use."""

    def decode(self, token_ids: list[int], /, *, skip_special_tokens: bool) -> str: ...
    def convert_ids_to_tokens(self, token_ids: list[int], /) -> list[str]: ...


@dataclass(frozen=True)
class SamplePreview:
    image: Image.Image | None = None
    text: str | None = None
    highlight: tuple[int, int] | None = None  # the flagged token's character range in `text`
    panels: Mapping[str, Image.Image] = field(default_factory=dict)  # additional images, by caption
    legend: Sequence[int] = ()  # the classes whose colors the panels show
    problem: str | None = None  # why there is no preview


class _Row(NamedTuple):
    result: AuditResult
    row_index: int  # in `result.row_scores`
    cells: Mapping[str, Any]
    key: object  # in the dataset


def fetch_previews[T = SamplePreview](
    result: AuditResult,
    rows: pd.DataFrame,
    dataset: object,
    preview: PreviewFunction | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    encode: Callable[[SamplePreview], T] = lambda preview: preview,  # type: ignore[assignment, return-value]
) -> list[T]:
    """Return a preview for each of `rows`, without changing generator states or the dataset.

    A sample that cannot be read costs only its own preview, and one warning reports all such samples.

    Args:
        dataset: None, or the audited data.
        preview: Converts an item to an image, a text or a list of tokens. Without a dataset, it receives the id.
        tokenizer: Decodes `input_ids`.
        encode: Applied to each preview immediately, so that only one decoded image is in memory.

    Raises:
        InputError: An id is not in `dataset`.
    """
    render = _HANDLERS[result.adapter.preview_kind][1]
    reader, ids = None if dataset is None else SampleReader(dataset, result.catalog), result.row_scores.ids[rows.index]
    keys = ids.tolist() if reader is None else reader.find_keys(ids)
    validates_labels = preview is None and not result.adapter.has_positions and "position" not in rows
    previews, failures, mismatch_count = [], [], 0
    with preserve_rng_state(dataset, preview):
        for index, cells, key in zip(rows.index, rows.to_dict("records"), keys, strict=True):
            row = _Row(result, index, cells, key)
            try:
                content = _read_content(row, reader, preview)
                mismatch_count += validates_labels and _is_label_mismatch(content.label, cells)
                previews.append(encode(render(content, row, tokenizer)))
            except Exception as error:  # from the user's code, or an image decoder
                failures.append(f"id {cells['id']!r} raised {type(error).__name__}: {error}")
                previews.append(encode(SamplePreview(problem=f"No preview: {type(error).__name__}")))
    if failures:
        warn(f"The previews of {len(failures):,} of {len(rows):,} samples failed. The first, {failures[0]}")
    if mismatch_count > len(rows) / 2:
        warn(
            f"No previews: for {mismatch_count:,} of {len(rows):,} samples, the dataset's label differs from the "
            "report's, so the report's ids do not index this dataset. Pass the audited dataset, or use preview=."
        )
        return [encode(SamplePreview())] * len(rows)
    return previews


def _read_content(row: _Row, reader: SampleReader | None, preview: PreviewFunction | None) -> SampleContent:
    if reader is None:
        return read_preview_output(row.cells.get("text") if preview is None else preview(row.key), None)
    if preview is not None and (output := preview(item := reader.get_item(row.key))) is not item:
        return read_preview_output(output, read_item(item).label)
    return _HANDLERS[row.result.adapter.preview_kind][0](reader, row)


def _is_label_mismatch(label: object, cells: Mapping[str, Any]) -> bool:
    """A field that equals the id was mistaken for the label."""
    with suppress(ValueError, TypeError):  # NumPy's errors for a field that is not a label
        stored = read_label(label, None)
        return stored.index not in (None, cells["id"], cells["given_label"])
    return False


def _read_sample(reader: SampleReader, row: _Row) -> SampleContent:
    return reader.read_stored(row.key)


def _render_sample(content: SampleContent, row: _Row, tokenizer: Tokenizer | None) -> SamplePreview:
    texts = content.texts + [" ".join(words) for words in content.word_lists]
    if not texts and content.token_ids and tokenizer is not None:
        texts = [tokenizer.decode(content.token_ids, skip_special_tokens=True)]
    if not texts and content.image is None and content.array is not None:
        texts = [np.array2string(content.array, precision=3, threshold=64, edgeitems=24, max_line_width=10**6)]
    image = None if content.image is None else images.create_thumbnail(content.image)
    return SamplePreview(image, "\n".join(texts) or None)


def _read_tokens(reader: SampleReader, row: _Row) -> SampleContent:
    """Positions index the tokens that the model receives."""
    content = read_item(reader.get_item(row.key))
    stored_words = reader.add_stored_text(content, row.key).word_lists
    return replace(content, word_lists=content.word_lists + stored_words)


def _render_tokens(content: SampleContent, row: _Row, tokenizer: Tokenizer | None) -> SamplePreview:
    """`position` indexes the labels, so only a sequence with one token per label can highlight it."""
    sequences, position = list(content.word_lists), row.cells["position"]
    if ids := content.token_ids:
        sequences.append(list(map(str, ids)) if tokenizer is None else tokenizer.convert_ids_to_tokens(ids))
    label_count = None if content.label is None else as_array(content.label).size
    aligned = (tokens for tokens in sequences if label_count in (None, len(tokens)) and position < len(tokens))
    if (tokens := next(aligned, None)) is None:
        return SamplePreview(text=" ".join(next(iter(sequences), content.texts)) or None)
    pad_token = getattr(tokenizer, "pad_token", None)
    prefix = [token for token in tokens[:position] if token != pad_token]
    suffix = [token for token in tokens[position + 1 :] if token != pad_token]
    offset = sum(len(token) + 1 for token in prefix)
    text = " ".join([*prefix, tokens[position], *suffix])
    return SamplePreview(text=text, highlight=(offset, offset + len(tokens[position])))


def _get_class_grids(row: _Row) -> np.ndarray:
    assert row.result.row_scores.class_grids is not None, "every segmentation result has them"
    return np.asarray(row.result.row_scores.class_grids[row.row_index])


def _read_mask(reader: SampleReader, row: _Row) -> SampleContent:
    """Prefer the item that the model receives, on which the predictions can be drawn, unless it is augmented."""
    content = read_item(reader.get_item(row.key))
    return content if masks.is_aligned(content, _get_class_grids(row)[0]) else reader.read_stored(row.key)


def _render_mask(content: SampleContent, row: _Row, tokenizer: Tokenizer | None) -> SamplePreview:
    suspect_mask, class_count = row.result.suspect_mask(row.cells["id"]), len(row.result.class_names)
    overlay, panels, labels = masks.draw_panels(content, suspect_mask, _get_class_grids(row), class_count)
    return SamplePreview(overlay, panels=panels, legend=labels)


_HANDLERS = {
    "sample": (_read_sample, _render_sample),
    "tokens": (_read_tokens, _render_tokens),
    "mask": (_read_mask, _render_mask),
}
