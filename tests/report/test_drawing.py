"""The outlines of `data show`, and the plots."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice.data import Record, Target, masks
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.report import drawing, plots
from hdc_venice.venice import Cache, Candidates, build_cache, label
from hdc_venice.venice.fitting.image_paths import write_image_paths

IMAGE_SIZE = 1280  # Four times that of a thumbnail.
GRAY = 120


def make_square(start, size):
    mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), bool)
    mask[start : start + size, start : start + size] = True
    return Target(masks.encode(mask))


def show_record(cli, directory, targets, ignore=()):
    """Return the page of `data show` for one record on a gray image, and its thumbnail."""
    Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), GRAY).save(directory / "a.png")
    record = Record(0, str(directory / "a.png"), "it", tuple(targets), ignore=ignore)
    write_jsonl(directory / "a.jsonl", [record])
    assert cli("data", "show", directory / "a.jsonl", "--output", directory / "a.html").status == 0
    page = (directory / "a.html").read_text()
    (encoded,) = re.findall(r'base64,([^"]+)', page)
    return page, np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))), int)


@pytest.mark.parametrize(
    "squares",
    [[(400, 200), (200, 800)], [(200, 800), (400, 200)], [(400, 1)], [(0, IMAGE_SIZE)]],
    ids=["inner first", "inner last", "one pixel", "whole image"],
)
def test_show_outlines_every_target(cli, tmp_path, squares):
    _, thumbnail = show_record(cli, tmp_path, [make_square(*square) for square in squares])
    for (start, size), color in zip(squares, drawing.GT_COLORS, strict=False):
        is_outline = np.abs(thumbnail - color).max(2) < 60
        assert is_outline.sum() > 80
        assert is_outline[(start + size // 2) // 4, max(start // 4 - 1, 0)]


def test_show_hatches_only_the_ignored_region(cli, tmp_path):
    _, thumbnail = show_record(cli, tmp_path, [], ignore=(make_square(0, 640),))
    assert np.ptp(thumbnail[:160, :160]) > 200
    assert np.ptp(thumbnail[168:]) == 0


def test_show_says_how_many_categories_are_collapsed(cli, tmp_path):
    targets = [make_square(index, 9)._replace(category=f"class {index}") for index in range(13)]
    page, _ = show_record(cli, tmp_path, targets)
    assert "3 more, of 13 categories" in page
    assert page.count("<th>class ") == 13


@pytest.mark.parametrize("seed", range(10))
def test_resize_for_display_keeps_a_single_pixel_in_place(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros(rng.integers(100, 900, 2), bool)
    position = rng.integers(mask.shape)
    mask[tuple(position)] = True
    resized = masks.decode(drawing.resize_for_display(masks.encode(mask), (40, 50)))
    assert resized.any()
    assert np.abs(np.argwhere(resized) - position * (40, 50) / mask.shape).max() <= 1


def test_loss_legend_names_its_runs_below_the_curves():
    losses_by_run = {"a": {}, "_b $^": {"loss": {1: 2.0, 2: 1.0}}, "c": {"loss": {1: 1.0}}}
    figure = plots.plot_loss_curves(losses_by_run)["loss"]
    figure.draw_without_rendering()
    (axes,) = figure.axes
    legend_box = axes.get_legend().get_window_extent()
    assert [text.get_text() for text in axes.get_legend().texts] == ["_b $^", "c"]
    assert 0 <= legend_box.y0 < legend_box.y1 <= axes.xaxis.label.get_window_extent().y0


@pytest.fixture
def repair_cache(tmp_path):
    """A cache of candidate masks on which the Venice re-ranker can repair every prediction.

    In each of its four samples, the candidate with the lower score is correct. Three samples are on
    a red image, and one is on a blue image.
    """
    gt_mask = torch.zeros(16, 16, dtype=torch.bool)
    gt_mask[:8] = True
    logits = torch.stack([~gt_mask, gt_mask]).float().expand(4, -1, -1, -1) - 0.5
    candidates = Candidates(logits, torch.tensor([[0.9, 0.1]] * 4))
    colors = ["red", "red", "red", "blue"]
    for color in colors:
        Image.new("RGB", (40, 30), color).save(tmp_path / f"{color}.png")
    build_cache(tmp_path, 4, lambda _: [label(candidates, [gt_mask] * 4, colors)])
    write_image_paths(tmp_path, [Record(0, f"{tmp_path}/{color}.png", "", ()) for color in colors])
    return Cache.open(tmp_path)


def get_gallery_colors(cache):
    """Return the color inside the ground truth in each row of the plot of Venice's best repairs."""
    gallery = plots.plot_galleries(cache, torch.arange(4), torch.ones(4, dtype=int))["best_repairs"]
    return [row.axes[0].images[0].get_array()[20, 20].tolist() for row in gallery.subfigs]


def test_venice_gallery_shows_each_image_once(repair_cache):
    assert get_gallery_colors(repair_cache) == [[255, 0, 0], [0, 0, 255]]


@pytest.mark.parametrize("file_name", ["red.png", "images.json"])
def test_venice_gallery_is_drawn_without_its_images(repair_cache, tmp_path, file_name):
    (tmp_path / file_name).unlink()
    assert get_gallery_colors(repair_cache)[0] == [200, 200, 200]
