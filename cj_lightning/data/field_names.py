"""The conventional names of fields in dataset items, step outputs and prediction files.

The lists for files are in order of preference. A name outside the shared part means something else in the other
context: an item's `true_label` is not its training label, and a table's `tags` or `y_pred` is metadata.
"""

import re
from collections.abc import Iterable

_SHARED_LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class")
LABEL_NAMES = (*_SHARED_LABEL_NAMES, "cls", "label_ids", "ner_tags", "tags")
FILE_LABEL_NAMES = (*_SHARED_LABEL_NAMES, "given_label", "given", "y_true", "true_label")
FALLBACK_LABEL_NAMES = (  # for a file without any of the above
    *("actual", "actuals", "actual_label", "actual_class", "true", "true_class", "true_labels", "truth"),
    *("ground_truth", "gt", "gold", "gold_label", "y_test", "noisy_label", "observed"),
)

PROBABILITY_NAMES = (
    *("probs", "prob", "probabilities", "probability", "proba", "pred_probs", "pred_prob", "y_prob"),
    *("pred_proba", "y_proba", "y_pred_prob", "y_pred_proba", "predicted_prob", "predicted_probability"),
)
_SHARED_SCORE_NAMES = ("preds", "pred", "predictions")
STEP_SCORE_NAMES = (*_SHARED_SCORE_NAMES, "probs", "probabilities", "log_probs", "scores", "y_hat", "y_pred")
FILE_SCORE_NAMES = (
    *PROBABILITY_NAMES,
    *(
        "logits",
        "logit",
        "scores",
        "score",
        "y_score",
        "p",
        *_SHARED_SCORE_NAMES,
    ),
    *("pred_score", "prediction_score", "y_pred"),
)
# A score column whose class consists of these words, such as pred_label or logit_max, describes the whole row.
SUMMARY_WORDS = {
    *("label", "labels", "class", "target", "y", "name", "id", "idx", "index", "argmax", "true", "given", "actual"),
    *("pred", "predicted", "prediction", "prob", "proba", "probability", "logit", "score", "conf", "confidence"),
    *("max", "min", "mean", "avg", "std", "var", "sum", "total", "top", "top1", "top2", "best", "norm"),
    *("entropy", "margin", "loss", "energy", "logsumexp", "uncertainty", "correct", "fold", "epoch"),
}

FEATURE_NAMES = ("features", "embeddings", "embedding", "feature", "vectors", "x")
SPLIT_NAMES = ("split", "splits")
INDEX_NAMES = ("", "unnamed:_0")  # pandas writes its index without a name, and reads it back as "Unnamed: 0"
EXPLICIT_ID_NAMES = ("id", "ids", "sample_id", "idx", "index")
ID_NAMES = (*EXPLICIT_ID_NAMES, *INDEX_NAMES)
PREVIEW_NAMES = ("image", "images", "image_path", "path", "file", "filename", "text", "texts", "sentence", "tokens")

# Of an item's text and of its other model inputs, in lower case.
TEXT_NAME = re.compile(
    r"(\w+_)?text(_[ab12])?|(text|sentence|question|review|tweet|comment|message|document|title|word|token)s?\d?"
    r"|content|body|premise|hypothesis|context|passage|headline|utterance|sms"
)
INPUT_NAME = re.compile(r"x|data|(input|feature|image|img|embedding)s?|input_ids|pixel_values|audio")
FILE_NAME = re.compile(
    r"[^\n]*\.(jpe?g|png|bmp|gif|tiff?|webp|avif|p[bgp]m|dcm|nii(\.gz)?|wav|flac|mp[34]|ogg|avi|mov|np[yz]|pt|h5|txt)",
    re.IGNORECASE,
)


def select_text_keys[Key](keys: Iterable[Key], *, has_other_input: bool) -> list[Key]:
    """Return the keys that name the model's text. Next to another input, a `comment` or a `title` is metadata."""
    names = {key: name for key in keys if TEXT_NAME.fullmatch(name := str(key).strip("_").lower())}
    if has_other_input:
        return [key for key, name in names.items() if name in ("text", "texts")]
    return [key for key, name in names.items() if not name.startswith(("comment", "message"))] or list(names)
