"""The report in a browser."""

import io

import numpy as np
import pytest
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.report.drawing import GT_COLORS, PREDICTION_COLORS
from tests.report.run_files import MARKUP, write_outcome_run, write_predictions, write_run
from tests.support import fits_viewport, get_sample_directory, open_browser_page

pytestmark = pytest.mark.slow

ROW_SELECTOR = ".samples tbody tr"
# For each search query, the indices of the `EXPRESSIONS` that it must match.
SEARCH_CASES = {
    "man": [0, 2],
    "HAT, red": [0, 1],
    "left man": [2],
    "ha": [],
    "café": [3],
    "caf": [],
    "猫": [4],
    "c++ (": [5],
}
EXPRESSIONS = [
    "man in a red hat",
    "the woman whose hat is red",
    "the man's left arm",
    "cafe\u0301 table",
    "左边的猫咪",
    "the c++ book ( open",
]


@pytest.fixture(scope="module")
def browser_page():
    with open_browser_page("file:", width=390) as page_and_expect:
        yield page_and_expect


@pytest.fixture
def comparison_page(browser_page, synthetic_directory, cli, tmp_path):
    """The report of 600 samples, against a predictions file that always says "no target"."""
    records = write_outcome_run(tmp_path / "ours", synthetic_directory / "test/0.png", repeats=60)
    predictions_path = write_predictions(tmp_path / "theirs.jsonl", records)
    assert cli("report", tmp_path / "ours", predictions_path).status == 0
    page, _ = browser_page
    page.goto((tmp_path / "ours/report.html").as_uri())
    return browser_page


def get_cells(page, label):
    return page.locator(f'{ROW_SELECTOR} td[data-label="{label}"]')


def test_table_sorts_and_extends(comparison_page):
    page, expect = comparison_page
    expect(page.locator(ROW_SELECTOR)).to_have_count(500)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(ROW_SELECTOR)).to_have_count(600)
    for first_iou in ("0", "100"):
        page.get_by_role("button", name="IoU of ours").click()
        expect(get_cells(page, "IoU of ours").first).to_have_text(first_iou)


def test_table_is_readable_on_a_phone(comparison_page):
    page, _ = comparison_page
    assert fits_viewport(page)
    boxes = [cell.bounding_box() for cell in page.locator(ROW_SELECTOR).first.locator("td").all()]
    assert all(box["x"] + box["width"] <= 390 and box["height"] < 60 for box in boxes)


def test_table_lists_all_won_and_lost_samples(comparison_page):
    page, expect = comparison_page
    page.get_by_role("heading", name="Samples won: 300").get_by_role("button").click()
    expect(get_cells(page, "IoU of theirs.jsonl")).to_have_text(["0"] * 300)
    page.get_by_label("Won or lost").select_option(label="lost against theirs.jsonl (60)")
    expect(get_cells(page, "IoU of theirs.jsonl")).to_have_text(["100"] * 60)


def test_filters_and_table_agree_after_back(comparison_page):
    page, expect = comparison_page
    page.get_by_label("Kind").select_option("false alarm")
    page.get_by_label("Search").fill("593")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(page.get_by_label("Kind")).to_have_value("false alarm")
    expect(page.get_by_label("Search")).to_have_value("593")
    expect(get_cells(page, "expression")).to_have_text([f"case 593 {MARKUP}"])


def test_viewer_steps_through_the_filtered_rows_and_closes_on_back(comparison_page):
    page, expect = comparison_page
    page.get_by_label("Kind").select_option("false alarm")
    viewer = page.get_by_role("dialog")
    page.locator(ROW_SELECTOR).first.click()
    page.keyboard.press("Escape")
    page.locator(ROW_SELECTOR).last.click()
    page.keyboard.press("ArrowLeft")
    expect(viewer.get_by_role("heading")).to_have_text(f"case 583 {MARKUP}")
    page.go_back()
    expect(viewer).to_be_hidden()
    expect(page.locator(ROW_SELECTOR)).to_have_count(60)


def test_search_matches_whole_words_in_any_order(browser_page, synthetic_records, cli, tmp_path):
    records = [
        synthetic_records[0]._replace(id=index, expression=expression)
        for index, expression in enumerate(EXPRESSIONS)
    ]
    assert cli("report", write_run(tmp_path, records)).status == 0
    page, expect = browser_page
    page.goto((tmp_path / "report.html").as_uri())
    for query, expected_ids in SEARCH_CASES.items():
        page.get_by_label("Search").fill(query)
        expect(get_cells(page, "id")).to_have_text(list(map(str, expected_ids)))


def read_drawn_mask(panel, size):
    """Return the mask that a panel shows, at every eighth pixel in each direction.

    A panel dims the background with an SVG path, so the mask is the area outside that path's fill.
    """
    script = """(path, [height, width]) =>
        Array.from({ length: height }, (_, y) => Array.from({ length: width }, (_, x) =>
            !path.isPointInFill({ x: 8 * x + 0.5, y: 8 * y + 0.5 })))"""
    grid_size = np.zeros(size)[::8, ::8].shape
    return np.array(panel.locator(".background").evaluate(script, list(grid_size)))


def has_color(panel, color):
    pixels = np.asarray(Image.open(io.BytesIO(panel.screenshot())).convert("RGB"), int)
    return (np.abs(pixels - color).max(2) < 30).sum() > 20


def test_rows_open_with_real_images_and_the_default_models_masks(browser_page, cli, tmp_path):
    dataset = load_dataset(get_sample_directory("real") / "val.jsonl")
    records_by_image = {record.image: record for record in dataset if record.targets}
    records = list(records_by_image.values())[:4]
    write_jsonl(tmp_path / "real.jsonl", records)
    predictor = Predictor()
    predictions = [predictor(record.image, record.expression) for record in records]
    assert any(prediction.mask.any() for prediction in predictions)
    rles = [None if entry.no_target else masks.encode(entry.mask) for entry in predictions]
    paths = [
        write_predictions(tmp_path / "default.jsonl", records, rles),
        write_predictions(tmp_path / "none.jsonl", records),
    ]
    assert cli("report", *paths, "--dataset", tmp_path / "real.jsonl").status == 0
    page, expect = browser_page
    page.goto((tmp_path / "report.html").as_uri())
    viewer = page.get_by_role("dialog")
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        page.locator(ROW_SELECTOR).nth(index).click()
        expect(viewer.get_by_role("heading")).to_have_text(record.expression)
        image_panel, gt_panel, default_panel, none_panel = viewer.locator(".panel").all()
        size = prediction.mask.shape
        expect(image_panel.locator("img")).to_have_js_property("naturalHeight", size[0])
        gt_mask = masks.decode(masks.draw(record.targets, size))
        np.testing.assert_array_equal(read_drawn_mask(gt_panel, size), gt_mask[::8, ::8])
        np.testing.assert_array_equal(
            read_drawn_mask(default_panel, size), prediction.mask[::8, ::8]
        )
        assert not read_drawn_mask(none_panel, size).any()
        assert has_color(gt_panel, GT_COLORS[0])
        assert has_color(default_panel, PREDICTION_COLORS[0]) == prediction.mask.any()
        viewer.get_by_role("button", name="Close").click()
