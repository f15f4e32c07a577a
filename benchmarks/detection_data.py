"""Out-of-sample predictions with known label errors. docs/detection.md lists the files of the data directory."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier

HUMAN_FILES = [
    "cifar10h_resnet50",
    "cifar10n_aggregate_resnet18",
    "cifar10n_aggregate_swin",
    "cifar10n_worst_resnet50",
    "cifar10n_worst_twins",
    "agnews_tfidf",
]
INJECTED_FILES = [
    f"cifar10_noise{name}" for name in ("20_sparsity00", "20_sparsity40", "40_sparsity20", "40_sparsity60")
]
CLEAN_FILE, HEAVY_FILE, CLEAN_MODEL_FILE = (
    "cifar10_noise00_sparsity00",
    "cifar10_noise70_sparsity00",
    "cifar10n_random2",
)
TEST_SET_FILES = ["cifar10_test", "imdb_test"]


class Predictions(NamedTuple):
    name: str
    probs: np.ndarray
    given: np.ndarray
    true: np.ndarray
    """For a test set, -1 where reviewers confirmed an error and the given label elsewhere."""

    @property
    def is_wrong(self) -> np.ndarray:
        return self.given != self.true


def load_predictions(directory: Path, name: str) -> Predictions:
    with np.load(directory / f"{name}.npz") as arrays:
        given = arrays["given"].astype(np.int64)
        if "true" in arrays:
            return Predictions(name, arrays["probs"], given, arrays["true"].astype(np.int64))
        is_confirmed = np.isin(np.arange(len(given)), arrays["confirmed"])
        return Predictions(name, arrays["probs"], given, np.where(is_confirmed, -1, given))


def thin_errors(predictions: Predictions, rate: float, seed: int) -> Predictions:
    """Correct random errors until the expected noise rate is `rate`."""
    is_retained = np.random.default_rng(seed).random(len(predictions.given)) < rate / predictions.is_wrong.mean()
    given = np.where(is_retained, predictions.given, predictions.true)
    return predictions._replace(name=f"thinned to {rate:.0%}", given=given)


def reshape_predictions(predictions: Predictions) -> Iterator[Predictions]:
    """The same errors with 500 rows, and with 100 classes: a sample is then a pair of rows."""
    name, probs, given, true = predictions
    yield Predictions(f"{name}, N=500", probs[:500], given[:500], true[:500])
    pair_probs = (probs[::2, :, None] * probs[1::2, None]).reshape(-1, 100)
    yield Predictions(f"{name}, K=100", pair_probs, 10 * given[::2] + given[1::2], 10 * true[::2] + true[1::2])


def fit_other_models(directory: Path) -> Iterator[Predictions]:
    """Three-fold predictions of kinds of model on which no constant was tuned, fitted to people's labels."""

    def predict(name: str, model: object, inputs: object, given: np.ndarray, true: np.ndarray) -> Predictions:
        probs = cross_val_predict(model, inputs, given, cv=3, method="predict_proba")
        return Predictions(name, probs, given.astype(np.int64), true.astype(np.int64))

    with np.load(directory / "cifar10_features.npz") as arrays, np.load(directory / "cifar10_labels.npz") as labels:
        rows = slice(12_000, 20_000)
        features, true = (arrays["codes"] * arrays["scale"])[rows], labels["clean_label"][rows]
        label_sets = {name: labels[name][rows] for name in ("aggre_label", "random_label2")}
    trees = ExtraTreesClassifier(100, min_samples_leaf=3, random_state=0)
    for label_name, given in label_sets.items():
        yield predict(f"CIFAR {label_name}, LDA", LinearDiscriminantAnalysis(), features, given, true)
        yield predict(f"CIFAR {label_name}, extra trees", trees, features, given, true)

    news = pd.read_csv(directory / "agnews.csv.gz")
    news_labels = news["given"].to_numpy(), news["true"].to_numpy()
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4), min_df=3).fit_transform(news["text"])
    words = CountVectorizer(min_df=3, stop_words="english").fit_transform(news["text"])
    topics = TruncatedSVD(100, random_state=0).fit_transform(characters)
    linear = SGDClassifier("log_loss", alpha=2e-5, random_state=0)
    yield predict("AG News, character 4-grams", linear, characters, *news_labels)
    yield predict("AG News, Bernoulli naive Bayes", BernoulliNB(), words, *news_labels)
    yield predict("AG News, 40 neighbors", KNeighborsClassifier(40, metric="cosine"), topics, *news_labels)
