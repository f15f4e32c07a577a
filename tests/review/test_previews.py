import base64
import io
import random

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import ExifTags, Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning, audit
from cj_lightning.cli import main
from cj_lightning.reporting.review.images import create_thumbnail
from cj_lightning.reporting.review.masks import get_class_color
from cj_lightning.reporting.review.page import read_queue
from cj_lightning.reporting.review.previews import SamplePreview, fetch_previews
from cj_lightning.utilities.exceptions import InputError
from tests.callbacks.helpers import make_trainer
from tests.review import samples

PIXELS = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)
UNIT_RANGE = PIXELS.transpose(2, 0, 1) / 255
MEAN, STD = np.array([[[0.485]], [[0.456]], [[0.406]]]), np.array([[[0.229]], [[0.224]], [[0.225]]])


class RandomTransform:
    """Draws from private generators and from each global one."""

    def __init__(self):
        self.generators = [np.random.default_rng(1), torch.Generator().manual_seed(1), random.Random(1)]

    def __call__(self):
        numpy_generator, torch_generator, python_generator = self.generators
        value = numpy_generator.random() + torch.rand(1, generator=torch_generator).item() + python_generator.random()
        return value + torch.rand(1).item() + np.random.rand() + random.random()


class AugmentedDataset(Dataset):
    def __init__(self, labels):
        self.labels, self.transform, self.read_count = labels, RandomTransform(), 0

    def __getitem__(self, index):
        self.read_count += 1
        self.file_handle = "opened on first read"
        return f"{self.read_count} {self.transform()}", self.labels[index]


def test_fetch_previews_restores_generators_and_dataset_attributes():
    report, dataset, _ = samples.make_multiclass_case()
    first_items = []
    for row_count in (0, 5):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        augmented = AugmentedDataset(dataset.tensors[1])
        fetch_previews(report, report.top(row_count), augmented)
        assert not hasattr(augmented, "file_handle")
        first_items.append(augmented[0][0])
    assert first_items[0] == first_items[1]


@pytest.mark.parametrize(
    "image",
    [PIXELS, Image.fromarray(PIXELS), UNIT_RANGE, UNIT_RANGE * 2 - 1, (UNIT_RANGE - MEAN) / STD, UNIT_RANGE * 255.0],
)
def test_thumbnail_inverts_normalization(image):
    assert np.array_equal(np.asarray(create_thumbnail(image)), PIXELS)


def test_ids_index_base_dataset_of_subset():
    report, dataset, _ = samples.make_multiclass_case()
    rows = report.top(1)
    (preview,) = fetch_previews(report, rows, Subset(dataset, [3, 2, 1]))
    assert np.array_equal(preview.image, (dataset[rows["id"].iloc[0]][0][0] * 255).round())


def test_text_comes_from_item_fields_or_preview_function():
    report, dataset, _ = samples.make_multiclass_case()
    rows = report.top(1)
    items = [{"idx": "7", "premise": "a", "hypothesis": "b", "label": label} for label in dataset.tensors[1]]
    assert fetch_previews(report, rows, items) == [SamplePreview(text="a\nb")]
    assert fetch_previews(report, rows, items, lambda item: item["premise"]) == [SamplePreview(text="a")]
    assert fetch_previews(report, rows, None, lambda id: ["no.", str(id)])[0].text == f"no. {rows['id'].iloc[0]}"


def test_mismatched_dataset_warns_or_raises():
    report, dataset, _ = samples.make_multiclass_case()
    mismatched_dataset = TensorDataset(dataset.tensors[0], (dataset.tensors[1] + 1) % 3)
    with pytest.warns(LabelNoiseWarning, match="No previews"):
        assert fetch_previews(report, report.top(2), mismatched_dataset) == [SamplePreview(), SamplePreview()]
    with pytest.raises(InputError, match="The dataset has no item"):
        fetch_previews(report, report.issues, [dataset[0]])


def test_token_position_highlights_subword():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["[PAD]", "the", "black", "##bird", "sang", "at", "dawn", "again"]
    model = models.WordLevel({word: index for index, word in enumerate(words)}, "[PAD]")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), pad_token="[PAD]")
    report, dataset, _ = samples.make_token_case()
    encoded = [
        {"words": ["the", "blackbird"], "input_ids": [1, 2, 3, 4, 5, 0, 0], "labels": item["labels"]}
        for item in dataset
    ]
    rows = report.issues[report.issues["position"] == 2][:1]
    assert fetch_previews(report, rows, encoded, tokenizer=tokenizer) == [
        SamplePreview(text="the black ##bird sang at", highlight=(10, 16))
    ]


def test_overlay_covers_mislabeled_region():
    report, dataset, _ = samples.make_segmentation_case()
    (preview,) = fetch_previews(report, report.top(1), dataset)
    tinted = (np.asarray(preview.image) != np.asarray(preview.panels["Image"])).any(2)
    assert tinted[:128, :128].all() and tinted.sum() == 128 * 128


def test_predicted_mask_is_not_drawn_on_differently_augmented_image():
    report, dataset, true_masks = samples.make_segmentation_case()
    rows = report.top(1)
    (aligned,) = fetch_previews(report, rows, dataset)
    (flipped,) = fetch_previews(report, rows, TensorDataset(*(each.flip(-1) for each in dataset.tensors)))
    assert aligned.legend == flipped.legend == [0, 1, 2]
    colors = np.asarray(aligned.panels["Predicted mask"])[::8, ::8]
    assert np.array_equal(colors, np.array([get_class_color(label) for label in range(3)])[true_masks[0]])
    assert flipped.panels["Given mask, as transformed"] == aligned.panels["Given mask"]
    assert np.array_equal(np.asarray(flipped.image)[128:], np.asarray(aligned.panels["Given mask"])[128:])


DATA = samples.make_predictions()
REPORT = audit(DATA.probs, DATA.given_labels, budget=6)
FEATURES, PRIVATE = np.array([0.25, 0.5]), "private"


def fetch_linked(dataset, report=REPORT):
    linked = report.with_dataset(dataset)
    return fetch_previews(linked, linked.issues, dataset)


def decode_image(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


@pytest.mark.parametrize(
    ("make_item", "expected_text"),
    [
        (lambda label: {"email": PRIVATE, "features": FEATURES, "scan": PIXELS, "label": label}, "[0.25 0.5 ]"),
        (lambda label: {"signal": FEATURES, "comment": PRIVATE, "meta": {"text": PRIVATE}, "y": label}, "[0.25 0.5 ]"),
        (lambda label: {"name": PRIVATE, "text": "read", "comment": PRIVATE, "label": label}, "read"),
        (lambda label: {"age": 3, "email": PRIVATE, "label": label}, None),
        (lambda label: {"left": FEATURES, "scan": PIXELS, "label": label}, None),
        (lambda label: {"email": "read", "id": 1, "label": label}, "read"),
        (lambda label: (FEATURES, label, PRIVATE, {"email": PRIVATE}), "[0.25 0.5 ]"),
        (lambda label: (PRIVATE, FEATURES, label), "[0.25 0.5 ]"),
        (lambda label: ("read", label, PRIVATE), "read"),
        (lambda label: (("read", "too"), label), "read too"),
        (lambda label: ({"input_ids": [7, 8], "email": PRIVATE}, label), "[7 8]"),
    ],
)
def test_preview_holds_only_the_model_input(make_item, expected_text):
    assert fetch_linked([make_item(int(label)) for label in DATA.given_labels])[0] == SamplePreview(text=expected_text)


def test_series_and_data_frame_are_read_by_position():
    texts = pd.Series([f"text {index}" for index in range(240)], index=np.arange(240)[::-1] * 2)
    for data in (texts, pd.DataFrame({"text": texts, "email": PRIVATE, "label": DATA.given_labels})):
        assert [each.text for each in fetch_linked(data)] == [f"text {index}" for index in REPORT.issues["id"]]


def test_ids_from_shuffled_series_index_show_their_own_text():
    ids = np.random.default_rng(0).permutation(240)
    report, texts = audit(DATA.probs, DATA.given_labels, ids), pd.Series(ids.astype(str), ids)
    assert [each.text for each in fetch_linked(texts, report)] == report.issues["id"].astype(str).tolist()


def crop_randomly(image):
    return torch.tensor(np.array(image))[random.randrange(4) :][:8]


class ImageFiles(Dataset):
    def __init__(self, directory, transform=crop_randomly):
        self.samples = [(str(directory / f"{index}.png"), int(label)) for index, label in enumerate(DATA.given_labels)]
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(Image.open(self.samples[index][0])), self.samples[index][1]


class InlineCropFiles(ImageFiles):
    def __getitem__(self, index):
        return crop_randomly(Image.open(self.samples[index][0])), self.samples[index][1]


class CropWrapper(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return crop_randomly(self.dataset[index][0]), self.dataset[index][1]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Each file is `PIXELS + index`, stored sideways with an EXIF orientation."""
    directory, exif = tmp_path_factory.mktemp("images"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index in range(240):
        Image.fromarray(np.rot90(PIXELS + np.uint8(index))).save(directory / f"{index}.png", exif=exif)
    return directory


@pytest.mark.parametrize(
    "make_dataset",
    [
        ImageFiles,
        InlineCropFiles,
        lambda directory: CropWrapper(Subset(ImageFiles(directory, lambda image: image), range(239, -1, -1))),
        lambda directory: ConcatDataset([Subset(ImageFiles(directory), part) for part in (range(9), range(9, 240))]),
        lambda directory: ImageFiles(directory).samples,
    ],
)
def test_preview_is_the_stored_image_upright(image_directory, make_dataset):
    for sample_id, preview in zip(REPORT.issues["id"], fetch_linked(make_dataset(image_directory)), strict=True):
        assert np.array_equal(preview.image, PIXELS + np.uint8(sample_id))


def test_preview_function_receives_item_of_the_outer_wrapper(image_directory):
    dataset = CropWrapper(Subset(ImageFiles(image_directory, lambda image: image), range(239, -1, -1)))
    previews = fetch_previews(REPORT, REPORT.issues, dataset, lambda item: f"{item[0].ndim} {item[1]}")
    assert [each.text for each in previews] == [f"3 {label}" for label in REPORT.issues["given_label"]]


def test_unreadable_item_costs_only_its_own_preview(image_directory):
    dataset, bad_id = ImageFiles(image_directory), REPORT.issues["id"].iloc[0]
    dataset.samples[bad_id] = (__file__, dataset.samples[bad_id][1])
    with pytest.warns(LabelNoiseWarning, match=f"1 of 6 samples.* id {bad_id} "):
        previews = fetch_linked(dataset)
    assert [each.image is None for each in previews] == [True] + [False] * 5


@pytest.mark.parametrize("size", [8, 128], ids=["png", "jpeg"])
def test_embedded_image_has_no_metadata(tmp_path, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8))
    image.info = {"comment": b"private", "icc_profile": b"private", "xmp": b"private"}
    REPORT.write_review(tmp_path / "review.html", preview=lambda id: image)
    embedded = decode_image(read_queue(tmp_path / "review.html")["suspects"][0]["image"])
    assert not embedded.info.keys() & image.info.keys()


def test_monitor_with_custom_ids_shows_stored_text_and_no_other_field(tmp_path):
    class Model(LightningModule):
        def validation_step(self, batch, batch_index):
            return {"logits": batch["x"]}

    items = [
        {"key": f"k{239 - index}", "x": x, "text": f"text {index}", "email": PRIVATE, "label": int(label)}
        for index, (x, label) in enumerate(zip(np.log(DATA.probs, dtype="f"), DATA.given_labels, strict=True))
    ]
    monitor = LabelNoiseMonitor(ids="key", dirpath=tmp_path, verbose=False)
    make_trainer(tmp_path, monitor).validate(Model(), DataLoader(items, 60), verbose=False)
    suspects = read_queue(tmp_path / "val/review.html")["suspects"]
    assert [each["text"][0] for each in suspects] == [f"text {239 - int(each['id'][1:])}" for each in suspects]
    assert len(suspects) == 30 and not [
        each for each in tmp_path.glob("val/*.*") if PRIVATE.encode() in each.read_bytes()
    ]


@pytest.mark.filterwarnings("always::cj_lightning.LabelNoiseWarning")
@pytest.mark.parametrize(
    ("column", "cells", "options", "is_embedded", "note"),
    [
        ("path", ["inside.png"] * 2, [], True, ""),
        ("path", ["../outside.png", "inside.png"], [], False, "--previews path"),
        ("path", ["link.png", "inside.png"], [], False, "outside"),
        ("path", ["../outside.png"] * 2, ["--previews", "path"], True, ""),
        ("path", ["huge.png", "inside.png"], [], False, "DecompressionBombError"),
        ("text", ["inside.png"] * 2, ["--previews", "text"], False, ""),
        ("caption", ["inside.png", "a cat"], ["--previews", "caption"], False, ""),
    ],
)
def test_command_embeds_only_permitted_files(tmp_path, monkeypatch, capsys, column, cells, options, is_embedded, note):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    (directory := tmp_path / "table").mkdir()
    for name, size in (("inside.png", 8), ("../outside.png", 8), ("huge.png", 50)):
        Image.new("RGB", (size, size)).save(directory / name)
    (directory / "link.png").symlink_to(tmp_path / "outside.png")
    table = pd.DataFrame(DATA.probs).add_prefix("prob_").assign(label=DATA.given_labels)
    table.assign(**{column: [cells[0], *[cells[1]] * 239]}).to_csv(directory / "p.csv", index=False)
    assert main(["audit", str(directory / "p.csv"), "--output", str(tmp_path), *options]) == 0
    has_image = {each["id"]: "image" in each for each in read_queue(tmp_path / "review.html")["suspects"]}
    assert (has_image["0"], has_image["8"]) == (is_embedded, column == "path")
    assert note in capsys.readouterr().err
