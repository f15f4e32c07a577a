import dataclasses
import io
import pickle
import shutil
import tracemalloc

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from PIL import Image

from cj_lightning import audit
from cj_lightning.reporting.plots import captions, fonts
from cj_lightning.reporting.plots.class_selection import select_classes
from cj_lightning.reporting.plots.gallery import plot_gallery, plot_gallery_card
from cj_lightning.reporting.plots.history import plot_passes, plot_sample_map
from cj_lightning.reporting.plots.joint import plot_joint, plot_joint_card, plot_joint_tensor
from cj_lightning.reporting.plots.layout import render_figure
from cj_lightning.utilities.exceptions import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib warns about each missing glyph


def make_report(class_names=("cat", "dog", "eel"), class_size=200):
    """15% of class 1 is labeled as class 0."""
    true = torch.arange(len(class_names)).repeat_interleave(class_size)
    given = true.clone()
    given[class_size : class_size + class_size * 15 // 100] = 0
    return audit(9 * torch.eye(len(class_names))[true], given, class_names=list(class_names))


def add_passes(report, counted, memorization_onset=None):
    records = [
        {
            "number": number,
            "off_diagonal_share": 0.3 / number,
            "noise_rate": 0.05 if number > 1 else np.nan,
            "counted": number in counted,
            "memorising": memorization_onset is not None and number >= memorization_onset,
        }
        for number in range(1, 10)
    ]
    row_scores = dataclasses.replace(report.row_scores, variability=np.full(report.num_samples, 0.2, np.float32))
    return dataclasses.replace(report, split="val", pass_records=records, row_scores=row_scores)


def get_strings(texts):
    return [text.get_text() for text in texts]


def get_cell_texts(ax):
    """The annotations, by row name and column name."""
    rows, columns = get_strings(ax.get_yticklabels()), get_strings(ax.get_xticklabels())
    texts = [text for text in ax.texts if text.get_ha() == "center"]
    return {(rows[text.get_position()[1]], columns[text.get_position()[0]]): text.get_text() for text in texts}


def assert_nothing_is_clipped(figure):
    FigureCanvasAgg(figure).draw()
    ax = figure.axes[0]
    axis_labels = [ax.xaxis.label, ax.yaxis.label] if ax.axison else []  # a tight box ignores their length
    for box in [ax.get_tightbbox(), *(label.get_window_extent() for label in axis_labels)]:
        assert all(figure.bbox.padded(1).contains(*corner) for corner in box.corners())


@pytest.mark.parametrize("plot", [plot_joint, plot_joint_card])
def test_rows_are_given_labels_and_columns_are_true_labels(plot):
    [ax] = plot(make_report()).axes
    expected = {("cat", "cat"): "200", ("cat", "dog"): "30", ("dog", "dog"): "170", ("eel", "eel"): "200"}
    assert get_cell_texts(ax) == expected
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("Given label", "Likely true label")
    assert ax.images[1].get_array().tolist() == [[None, 30, 0], [0, None, 0], [0, 0, None]]


def test_bars_are_proportional_to_class_noise_rates():
    report = make_report()
    [ax] = report.plot().axes
    widths, rates = np.array([bar.get_width() for bar in ax.patches]), report.classes["noise_rate"]
    np.testing.assert_allclose(widths / widths.max(), rates / rates.max(), atol=1e-6)
    assert {"13%", "600 samples · 5.0% off the diagonal"} <= set(get_strings(ax.texts))


def test_diagonal_has_a_separate_color_scale():
    _, ax = plot_joint_tensor(torch.tensor([[1e9, 3], [0, 1e9]]))
    assert [image.norm.vmax for image in ax.images] == [1e9, 3]


def test_card_annotates_the_diagonal_and_the_largest_other_cells():
    generator = torch.Generator().manual_seed(0)
    report = audit(torch.randn(20_000, 10, generator=generator), torch.arange(20_000) % 10)
    cells = {(int(row), int(column)) for row, column in get_cell_texts(plot_joint_card(report).axes[0])}
    largest = report.calibrated.clone().fill_diagonal_(np.inf).flatten().topk(40).indices.tolist()
    assert cells == {divmod(index, 10) for index in largest}


def test_selection_from_twenty_thousand_classes_allocates_no_dense_matrix():
    size = 20_000
    cells = pd.DataFrame({"given_label": np.arange(size), "true_label": np.arange(size), "calibrated": 50.0})
    ones = cells.assign(true_label=(cells["true_label"] + 1) % size, calibrated=1.0)
    largest = pd.DataFrame({"given_label": [19_000, 7], "true_label": [400, 123], "calibrated": [20.0, 30.0]})
    cells, names = pd.concat([cells, ones, largest]), [f"c{label}" for label in range(size)]
    tracemalloc.start()
    submatrix = select_classes(cells, names, 21, 12)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6
    assert submatrix.row_names[:4] == ["c7", "c123", "c19000", "c400"]
    assert submatrix.values.shape == (12, 13)
    assert (submatrix.values[0, 1], submatrix.values[2, 3], submatrix.values[2, -1]) == (30, 20, 1)
    assert submatrix.values.sum(axis=1)[:4].tolist() == [81, 51, 71, 51]
    assert submatrix.column_title == "Likely true label (12 most confused of 20,000)"


def test_multilabel_joints_show_missing_and_spurious_counts():
    _, ax = plot_joint_tensor(torch.tensor([[[500, 11], [22, 300]], [[800, 0], [0, 0]]]), ["sky", "sea"])
    sky = {column: text for (row, column), text in get_cell_texts(ax).items() if row == "sky"}
    assert sky == {"missing": "11", "spurious": "22", "present": "300", "absent": "500"}


def test_noisiest_of_many_labels_is_the_first_row():
    joints = torch.eye(2).repeat(40, 1, 1)
    joints[33, 0, 1] = 9
    _, ax = plot_joint_tensor(joints)
    assert get_strings(ax.get_yticklabels())[:2] == ["33", "0"]
    assert "12 noisiest of 40" in ax.get_xlabel()


@pytest.mark.parametrize(("shape", "row_count"), [((1, 1), 1), ((21, 21), 21), ((22, 22), 12), ((1, 2, 2), 1)])
def test_empty_joint_has_rows_but_no_annotations(shape, row_count):
    figure, ax = plot_joint_tensor(torch.zeros(shape))
    assert (len(ax.get_yticks()), get_cell_texts(ax)) == (row_count, {})
    assert_nothing_is_clipped(figure)


@pytest.mark.parametrize(
    ("shape", "names", "parameter"), [((3,), None, "val"), ((2, 3), None, "val"), ((2, 2), ["a"], "class_names")]
)
def test_invalid_tensor_raises_invalid_argument_error(shape, names, parameter):
    with pytest.raises(InvalidArgumentError) as error:
        plot_joint_tensor(torch.ones(shape), names)
    assert error.value.parameter == parameter


@pytest.mark.parametrize("plot", [plot_joint, plot_joint_card])
def test_alerts_are_shown_in_full(plot):
    report = audit(torch.randn(900, 3, generator=torch.Generator().manual_seed(0)), torch.arange(900) % 3)
    report = dataclasses.replace(add_passes(report, [2], memorization_onset=9), exact=False)
    alerts = captions.format_alerts(report)
    assert [alert.split(":")[0] for alert in alerts] == ["Not informative yet", "Memorized pass", "Not exact"]
    [ax] = plot(report).axes
    assert set(alerts) <= set(get_strings(ax.texts))
    assert not ax.patches


@pytest.mark.parametrize(("class_count", "class_size"), [(2, 20), (10, 20), (1000, 7)])
def test_long_names_are_distinct_and_nothing_is_clipped(class_count, class_size):
    names = [f"{'shared/' * 9}{label}{'/shared' * 9}" for label in range(class_count)]
    report = add_passes(make_report(names, class_size), [2, 3], memorization_onset=9)
    rows, images = report.samples.head(7), [Image.new("RGB", (8, 8))] * 7
    cards = [plot_joint_card(report), plot_gallery_card(rows, images), plot_passes(report), plot_sample_map(report)]
    for figure in [*cards, report.plot(), plot_gallery(report, rows, images)]:
        assert_nothing_is_clipped(figure)
    assert {tuple(card.bbox.size.round()) for card in cards} == {(600, 430)}
    assert pd.Index(get_strings(cards[0].axes[0].get_yticklabels())).is_unique


def test_names_are_not_parsed_as_math_or_tex():
    with plt.rc_context({"text.usetex": True}):
        figure = make_report([r"$\frac{$ <b>", "кошка\nγάτα", " "]).plot()
    render_figure(figure)
    assert get_strings(figure.axes[0].get_yticklabels()) == [r"$\frac{$ <b>", "кошка γάτα", "#2"]


def test_name_uses_an_installed_font_or_becomes_its_label(monkeypatch, tmp_path):
    monkeypatch.setattr(fonts, "_find_font_family", fonts._find_font_family.__wrapped__)  # no cache
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if font.name == "DejaVu Sans"])
    assert fonts.format_class_name("a ⌖", 7) == "#7"
    fontManager.addfont(shutil.copy(f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf", tmp_path))
    figure = make_report(["a ⌖", "b", "c"]).plot()
    render_figure(figure)
    label = figure.axes[0].get_yticklabels()[0]
    assert (label.get_text(), label.get_fontfamily()) == ("a ⌖", ["DejaVu Sans", "STIXGeneral"])


def test_figure_displays_in_a_notebook_and_leaves_global_state_unchanged():
    before = plt.get_fignums(), dict(plt.rcParams.items())
    figure = make_report().plot()
    displayed = Image.open(io.BytesIO(pickle.loads(pickle.dumps(figure))._repr_png_())).convert("RGB")
    assert np.array_equal(displayed, render_figure(figure))
    assert (plt.get_fignums(), dict(plt.rcParams.items())) == before


@pytest.mark.parametrize("engine", ["none", "tight", "constrained"])
def test_nothing_is_clipped_on_given_axes(engine):
    figure = Figure(layout=engine)
    add_passes(make_report(["cat" * 20, "dog", "eel"]), [2], memorization_onset=9).plot(figure.subplots())
    assert_nothing_is_clipped(figure)


def test_plot_draws_on_the_given_axes_only():
    figure = Figure((10, 4), layout="constrained")
    other_ax, ax = (subfigure.subplots() for subfigure in figure.subfigures(1, 2))
    assert make_report().plot(ax) is figure
    render_figure(figure)
    assert get_cell_texts(ax)["cat", "dog"] == "30"
    assert figure.axes == [other_ax, ax] and not other_ax.has_data()


@pytest.mark.parametrize(
    ("counted", "expected"), [([2, 3, 4, 6], "2–4, 6"), ([], "none yet"), ([1, 3, 5, 7, 9], "1, 3, …, 9")]
)
def test_counted_passes_are_formatted_as_ranges(counted, expected):
    assert captions.format_counted_passes(add_passes(make_report(), counted)) == f"Passes counted: {expected}"


def test_passes_chart_shades_counted_passes_and_marks_memorization():
    [ax] = plot_passes(add_passes(make_report(), [2, 3, 5], memorization_onset=6)).axes
    noise_rate, off_diagonal, onset = ax.lines
    np.testing.assert_equal(noise_rate.get_ydata(), [np.nan] + [0.05] * 8)
    np.testing.assert_allclose(off_diagonal.get_ydata(), 0.3 / off_diagonal.get_xdata())
    assert onset.get_xdata() == [5.5, 5.5]
    assert [(span.get_x(), span.get_width()) for span in ax.patches] == [(1.5, 2), (4.5, 1)]


def test_sample_map_has_one_point_per_sample():
    [ax] = plot_sample_map(add_passes(make_report(), [2, 3])).axes
    confidence = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert (len(confidence["flagged"]), len(confidence["not flagged"])) == (30, 570)
    assert confidence["flagged"].max() < confidence["not flagged"].min()


def test_gallery_captions_each_image_and_keeps_its_aspect_ratio():
    report = make_report()
    rows, images = report.top(3), [Image.new("RGB", (8, 8), "lime"), None, Image.new("L", (3000, 1000))]
    [ax] = plot_gallery(report, rows, images).axes
    assert ax.images[0].get_array()[0, 0].tolist() == [0, 255, 0]
    left, right, bottom, top = ax.images[1].get_extent()
    assert (right - left) / (bottom - top) == pytest.approx(3)
    expected = [line for id in rows["id"].iloc[[0, 2]] for line in ("cat", "→ dog", f"99% · id {id}")]
    assert get_strings(ax.texts)[-6:] == expected
    assert images[2].size == (3000, 1000)
