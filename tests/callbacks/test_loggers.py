"""Real event files, an offline W&B run and a local MLflow store, read back."""

import dataclasses
import html
import io
import json
import random
import re
from pathlib import Path

import lightning.pytorch as unified
import matplotlib.pyplot as plt
import numpy as np
import pytest
import pytorch_lightning as standalone
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import LabelNoiseMonitor, audit
from cj_lightning.callbacks.logging import loggers as logger_module
from cj_lightning.pipeline.result import PassJoint
from cj_lightning.reporting.plots import captions
from cj_lightning.reporting.plots.joint import plot_joint_card
from cj_lightning.reporting.plots.layout import render_figure
from cj_lightning.reporting.review.previews import SamplePreview

PREFIX, DETAIL_PREFIX = "label_noise/val", "label_noise_detail/val"
MARKUP_TEXT = "a|b <b>x</b> **c** `d` [e](f) $g$ &amp; _h_ \\ 猫"
TRUE = torch.arange(3).repeat_interleave(200)
GIVEN = TRUE.index_fill(0, torch.arange(200, 230), 0)  # 30 dogs are labeled cat
PROBABILITIES = 0.05 + 0.85 * torch.eye(3)[TRUE]


def make_report(passes=1, class_names=("cat", "dog", "eel"), informative_from=1):
    report = audit(PROBABILITIES, GIVEN, class_names=list(class_names))
    records = [
        {
            "number": number,
            "off_diagonal_share": 0.05,
            "noise_rate": 0.05 if number >= informative_from else np.nan,
            "counted": number < 4,
            "memorising": number >= 4,
        }
        for number in range(1, passes + 1)
    ]
    row_scores = dataclasses.replace(report.row_scores, variability=np.zeros(600, np.float32))
    return dataclasses.replace(report, split="val", pass_records=records, row_scores=row_scores)


def fetch_images(rows):
    return [SamplePreview(image=Image.new("RGB", (8, 8), "green"))] * len(rows)


def fetch_texts(rows):
    return [SamplePreview(text=f"secret {id}") for id in rows["id"]]


def raise_error(name, error):
    raise error


def log_with_defaults(loggers, report, **options):
    defaults = {"step": 1, "previews": None, "share_samples": False, "final": False, "on_error": raise_error}
    logger_module.log_report(loggers, report, **{"prefix": PREFIX} | defaults | options)


def read_events(logger):
    logger.finalize("success")
    return EventAccumulator(logger.log_dir, {"images": 0, "tensors": 0}).Reload()


def render_text(events, name):
    """The last text, as the HTML that TensorBoard sends to the browser."""
    text = events.Tensors(f"{PREFIX}/{name}/text_summary")[-1].tensor_proto.string_val[0]
    return markdown_to_safe_html(text)


def parse_table_rows(markup):
    rows = [re.findall(r"<td>(.*?)</td>", row, re.S) for row in markup.split("<tr>")]
    return [[html.unescape(cell) for cell in row] for row in rows if row]


def assert_image_matches(file, image):
    assert np.array_equal(Image.open(file).convert("RGB"), image)


@pytest.fixture(params=[unified, standalone], ids=lambda module: module.__name__)
def namespace(request):
    return request.param


@pytest.fixture
def tensorboard(tmp_path):
    return unified.loggers.TensorBoardLogger(tmp_path)


@pytest.fixture
def offline_environment(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    yield
    import wandb

    wandb.teardown()


def create_hosted_loggers(namespace, directory):
    store = {"tracking_uri": f"sqlite:///{directory}/mlflow.db", "artifact_location": str(directory / "artifacts")}
    return namespace.loggers.WandbLogger(save_dir=directory, offline=True), namespace.loggers.MLFlowLogger(**store)


def get_rng_states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def test_tensorboard_gets_the_matrix_tables_and_class_noise(tensorboard):
    report = make_report(passes=5)
    log_with_defaults([tensorboard], report, step=40, previews=fetch_texts)
    events = read_events(tensorboard)

    [matrix] = events.Images(f"{PREFIX}/confident_joint")
    assert matrix.step == 40
    assert_image_matches(io.BytesIO(matrix.encoded_image_string), render_figure(plot_joint_card(report)))
    summary = render_text(events, "summary")
    assert "Passes counted: 1–3; memorization began at pass 4" in summary
    pair, noisiest = parse_table_rows(summary)[:2]
    assert (pair[:2], pair[3]) == (["cat", "dog"], "30")
    assert (noisiest[:2], noisiest[3]) == (["cat", "230"], "30")
    suspects = parse_table_rows(render_text(events, "suspects"))
    assert [row[:3] + row[4:] for row in suspects] == [
        [str(id), "cat", "dog", f"secret {id}"] for id in range(200, 220)
    ]
    assert events.Scalars("label_noise_by_class/val/0_cat")[0].value == pytest.approx(30 / 230, abs=0.02)


def test_memorized_pass_also_logs_the_joint_that_the_flags_rest_on(tensorboard):
    memorized = audit(0.05 + 0.85 * torch.eye(3)[GIVEN], GIVEN)
    latest_joint = PassJoint(memorized.sparse_joint, memorized.thresholds, True)
    report = dataclasses.replace(make_report(5), uncounted_joint=latest_joint)
    log_with_defaults([tensorboard], report)
    events = read_events(tensorboard)
    expected_reports = {
        f"{PREFIX}/confident_joint": report.with_latest_joint(),
        f"{PREFIX}/confident_joint_counted": report,
        f"0_{PREFIX}/confident_joint": report,
    }
    for tag, expected in expected_reports.items():
        image = io.BytesIO(events.Images(tag)[0].encoded_image_string)
        assert_image_matches(image, render_figure(plot_joint_card(expected)))
    assert captions.format_joint_source(report) == "val · pass 3, the last counted · 600 samples"


@pytest.mark.parametrize(
    ("passes", "informative_from", "expected"),
    [(5, 2, [2, 4, 5]), (4, 3, [3, 4])],
)
def test_milestone_images_are_logged_at_intervals_and_once_for_the_last_pass(
    tensorboard, passes, informative_from, expected, monkeypatch
):
    monkeypatch.setattr(logger_module, "_MILESTONE_INTERVAL", 4)
    for number in range(1, passes + 1):
        report = make_report(number, informative_from=informative_from)
        log_with_defaults([tensorboard], report, step=number, previews=fetch_images)
    log_with_defaults([tensorboard], report, step=passes, previews=fetch_images, final=True)
    events = read_events(tensorboard)
    steps = {tag: [image.step for image in events.Images(tag)] for tag in events.Tags()["images"]}
    for name in ("confident_joint", "gallery"):
        assert steps.pop(f"0_{PREFIX}/{name}") == steps[f"{PREFIX}/{name}"]
    assert steps == {
        f"{PREFIX}/confident_joint": list(range(1, passes + 1)),
        f"{PREFIX}/gallery": expected,
        f"{PREFIX}/passes": expected,
        f"{PREFIX}/sample_map": expected,
        f"{DETAIL_PREFIX}/confident_joint": expected,
        f"{DETAIL_PREFIX}/gallery": expected,
    }


def test_markup_in_user_text_is_escaped(tensorboard):
    report = make_report(class_names=[MARKUP_TEXT, "# 007", "eel"])
    log_with_defaults(
        [tensorboard], report, previews=lambda rows: [SamplePreview(text=f"{MARKUP_TEXT}\n\n---")] * len(rows)
    )
    events = read_events(tensorboard)
    markup = render_text(events, "suspects")
    _, given, suggested, _, sample = parse_table_rows(markup)[0]
    assert (given, suggested, sample) == (MARKUP_TEXT, "# 007", f"{MARKUP_TEXT}  ---")
    assert set(re.findall(r"<(\w+)", markup)) == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert parse_table_rows(render_text(events, "summary"))[0][0] == MARKUP_TEXT


def test_token_is_shown_in_context(tensorboard):
    report = audit(PROBABILITIES.view(60, 10, 3), GIVEN.view(60, 10))
    preview = SamplePreview(text=f"{'x' * 500} the <dog> ran {'y' * 500}", highlight=(505, 510))
    log_with_defaults([tensorboard], report, previews=lambda rows: [preview] * len(rows))
    id, position, *_, sample = parse_table_rows(render_text(read_events(tensorboard), "suspects"))[0]
    assert (id, position) == ("20", "0")
    assert sample == f"…{'x' * 75} the <strong>⟦<dog>⟧</strong> ran {'y' * 75}…"


def test_multilabel_suspect_names_its_label(tensorboard):
    report = audit(PROBABILITIES, torch.eye(3)[GIVEN], task="multilabel", class_names=["cat", "dog", "eel"])
    log_with_defaults([tensorboard], report, previews=fetch_images)
    events = read_events(tensorboard)
    pairs = {tuple(row[:3]) for row in parse_table_rows(render_text(events, "summary"))[:2]}
    assert pairs == {("cat", "present", "absent"), ("dog", "absent", "present")}
    assert tuple(parse_table_rows(render_text(events, "suspects"))[0][1:4]) in pairs
    assert len(events.Images(f"{PREFIX}/gallery")) == 1


def test_uninformative_result_logs_an_alert_and_no_tables(tensorboard):
    torch.manual_seed(0)
    log_with_defaults([tensorboard], audit(torch.randn(600, 3), GIVEN), previews=fetch_images)
    events = read_events(tensorboard)
    for name in ("summary", "suspects"):
        assert "Not informative yet" in render_text(events, name)
        assert not parse_table_rows(render_text(events, name))
    assert events.Tags()["images"] == [f"{each}/confident_joint" for each in (PREFIX, DETAIL_PREFIX, f"0_{PREFIX}")]
    assert not events.Tags()["scalars"]


def test_failing_logger_and_previews_do_not_block_other_loggers(tensorboard, tmp_path):
    (tmp_path / "file").touch()
    broken, failures = unified.loggers.TensorBoardLogger(tmp_path / "file", version=0), []
    log_with_defaults(
        [broken, tensorboard],
        make_report(),
        previews=lambda rows: 1 / 0,
        on_error=lambda *failure: failures.append(failure),
    )
    assert [name for name, _ in failures] == ["TensorBoardLogger", "previews"]
    assert len(parse_table_rows(render_text(read_events(tensorboard), "suspects"))) == 20


def test_unsupported_loggers_fetch_no_previews(tmp_path):
    log_with_defaults(
        [unified.loggers.CSVLogger(tmp_path), unified.loggers.logger.DummyLogger()],
        make_report(),
        previews=lambda rows: 1 / 0,
    )
    assert not list(tmp_path.iterdir())


def test_hosted_loggers_get_samples_only_when_shared(namespace, offline_environment, tmp_path):
    wandb, mlflow = loggers = create_hosted_loggers(namespace, tmp_path)
    media, artifacts = (
        Path(wandb.experiment.dir) / "media",
        tmp_path / "artifacts" / mlflow.run_id / "artifacts",
    )
    report = make_report(passes=10, class_names=[MARKUP_TEXT, "007", "eel"])

    def fetch_images_and_texts(rows):
        return [
            SamplePreview(image.image, text.text)
            for image, text in zip(fetch_images(rows), fetch_texts(rows), strict=True)
        ]

    before = get_rng_states(), plt.get_fignums()
    log_with_defaults(loggers, report, prefix="noise/private", previews=fetch_images_and_texts)
    log_with_defaults(loggers, report, prefix="noise/shared", previews=fetch_images_and_texts, share_samples=True)
    assert (get_rng_states(), plt.get_fignums()) == before
    wandb.experiment.finish()

    for directory, separator in ((media, "/"), (artifacts, "~")):
        image_paths = [path.as_posix() for path in directory.rglob("*.png")]
        assert not [path for path in image_paths if f"private{separator}gallery" in path]
        assert [path for path in image_paths if f"shared{separator}gallery" in path]
        [matrix] = [path for path in image_paths if f"noise{separator}private{separator}confident_joint" in path]
        assert_image_matches(matrix, render_figure(plot_joint_card(report)))
        private, shared = (json.loads(path.read_text()) for path in sorted(directory.rglob("suspects*.json")))
        assert private["columns"][:4] == ["id", "given", "suggested", "error probability"]
        assert private["data"][0][:3] == ["200", MARKUP_TEXT, "007"]
        assert shared["data"][0][:5] == [*private["data"][0][:4], "secret 200"]
    log_with_defaults([mlflow], make_report(passes=20), prefix="noise/private")
    table_index = json.loads(mlflow.experiment.get_run(mlflow.run_id).data.tags["mlflow.loggedArtifacts"])
    assert [table["path"] for table in table_index] == ["noise/private/suspects.json", "noise/shared/suspects.json"]
    assert {row[-1] for row in json.loads((artifacts / "noise/private/suspects.json").read_text())["data"]} == {10, 20}


def test_monitor_logs_to_every_attached_logger(namespace, offline_environment, tmp_path):
    class FixedPredictionsModule(namespace.LightningModule):
        def validation_step(self, batch):
            return batch[0].log()

    tensorboard = namespace.loggers.TensorBoardLogger(tmp_path)
    wandb, mlflow = create_hosted_loggers(namespace, tmp_path)
    trainer = namespace.Trainer(
        logger=[namespace.loggers.CSVLogger(tmp_path), wandb, mlflow, tensorboard],
        callbacks=[LabelNoiseMonitor()],
        accelerator="cpu",
        enable_progress_bar=False,
    )
    trainer.validate(FixedPredictionsModule(), DataLoader(TensorDataset(PROBABILITIES, GIVEN), batch_size=100))
    media = Path(wandb.experiment.dir) / "media"
    wandb.experiment.finish()

    assert len(read_events(tensorboard).Images(f"{PREFIX}/confident_joint")) == 1
    for directory in (media, tmp_path / "artifacts"):
        assert len(list(directory.rglob("*confident_joint*.png"))) == 2  # the card and the detail
        [table] = directory.rglob("suspects*.json")
        assert json.loads(table.read_text())["data"][0][:3] == ["200", "0", "1"]
    assert mlflow.experiment.get_run(mlflow.run_id).data.metrics[f"{PREFIX}/flagged"] == 30
