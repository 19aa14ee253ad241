"""The demo page in a browser, with the default model on the packaged example images."""

import shlex
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from hdc_venice import Predictor
from hdc_venice.data import masks
from hdc_venice.deploy.examples import EXAMPLE_DIRECTORY
from hdc_venice.venice.gate import Gate
from tests.support import fits_viewport, open_browser_page, start_server

pytestmark = pytest.mark.slow
httpx = pytest.importorskip("httpx")
expect = pytest.importorskip("playwright.sync_api").expect

CATS_PATH = EXAMPLE_DIRECTORY / "cats.jpg"
CATS_SIZE = (480, 392)
# The x and y of a pixel of each object: the cats in cats.jpg, and the others in bathroom.jpg.
LEFT_CAT = (150, 200)
RIGHT_CAT = (350, 110)
TOILET = (320, 270)
MIRROR = (445, 90)
SERVE_COMMAND = (sys.executable, "-m", "hdc_venice", "serve")
VIEWPORTS = [{"width": 390, "height": 720}, {"width": 1366, "height": 650}]


@pytest.fixture(scope="module")
def server_url():
    with start_server(*SERVE_COMMAND) as (_, url):
        yield url


@pytest.fixture(scope="module")
def browser_page():
    with open_browser_page("http://127.0.0.1:") as (page, _):
        yield page


@pytest.fixture
def page(browser_page, server_url):
    browser_page.set_viewport_size(VIEWPORTS[0])
    browser_page.goto(server_url)
    return browser_page


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("group", name="Download").get_by_role("button", name=button_name).click()
    return download.value


def download_mask(page):
    return np.asarray(Image.open(download_file(page, "Mask").path())) == 255


def click_image(page, point, image_size):
    """Click the pixel `point` of an image of `image_size`, at whatever size the page shows it."""
    image = page.get_by_alt_text("Your image")
    scale = image.bounding_box()["width"] / image_size[0]
    image.click(position={"x": scale * point[0], "y": scale * point[1]})


def run_example(page, expression):
    page.locator("#examples").get_by_role("button", name=expression).click()
    expect(page.locator("#caption")).to_contain_text(expression)


def segment_file(page, path, expression):
    page.locator("#image-file").set_input_files(path)
    page.get_by_label("Expression").fill(expression)
    page.get_by_role("button", name="Segment").click()
    expect(page.locator("#caption")).to_contain_text(expression)


def select_point(page, point, image_size=CATS_SIZE):
    click_image(page, point, image_size)
    expect(page.get_by_label("Status")).to_contain_text("You selected this object")


def list_covered(mask, *points):
    """Return those of the (x, y) `points` that are inside `mask`."""
    return [point for point in points if mask[point[1], point[0]]]


def test_click_on_another_object_changes_every_download(page):
    run_example(page, "the cat on the left")
    assert list_covered(download_mask(page), LEFT_CAT, RIGHT_CAT) == [LEFT_CAT]
    select_point(page, RIGHT_CAT)
    mask = download_mask(page)
    assert list_covered(mask, LEFT_CAT, RIGHT_CAT) == [RIGHT_CAT]
    alpha = np.asarray(Image.open(download_file(page, "Cut-out").path()).getchannel("A"))
    assert np.mean((alpha > 127) != mask) < 0.03
    coco = COCO(download_file(page, "COCO JSON").path())
    assert [annotation["area"] for annotation in coco.anns.values()] == [mask.sum()]


def test_click_on_a_tile_selects_its_object(page):
    run_example(page, "the cat on the left")
    page.get_by_role("button", name="Object 2").click()
    expect(page.get_by_label("Status")).to_contain_text("You selected this object")
    expect(page.get_by_alt_text("Your image")).to_be_in_viewport(ratio=0.99)
    assert list_covered(download_mask(page), LEFT_CAT, RIGHT_CAT) == [RIGHT_CAT]


def test_undo_restores_the_prediction(page):
    run_example(page, "both cats")
    expected_caption = page.locator("#caption").inner_text()
    select_point(page, RIGHT_CAT)
    page.get_by_role("button", name="Undo selection").click()
    expect(page.locator("#caption")).to_have_text(expected_caption)
    assert list_covered(download_mask(page), LEFT_CAT, RIGHT_CAT) == [LEFT_CAT, RIGHT_CAT]


def test_click_selects_an_object_after_no_target(page):
    run_example(page, "the dog")
    expect(page.locator("#caption")).to_contain_text("No target")
    expect(page.get_by_label("Status")).to_contain_text("Probability of no target")
    select_point(page, LEFT_CAT)
    assert list_covered(download_mask(page), LEFT_CAT, RIGHT_CAT) == [LEFT_CAT]


def test_click_without_an_object_keeps_the_prediction(page):
    run_example(page, "the mirror")
    click_image(page, (20, 20), (480, 321))
    expect(page.get_by_role("alert")).to_contain_text("found no object")
    assert list_covered(download_mask(page), MIRROR, TOILET) == [MIRROR]


def test_click_maps_to_a_large_image_with_exif_rotation(page, tmp_path):
    scale = 4
    size = (scale * CATS_SIZE[0], scale * CATS_SIZE[1])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = Image.open(CATS_PATH).resize(size).transpose(Image.Transpose.ROTATE_90)
    rotated.save(tmp_path / "rotated.jpg", exif=exif)
    segment_file(page, tmp_path / "rotated.jpg", "the cat on the left")
    select_point(page, RIGHT_CAT)
    mask = download_mask(page)
    assert mask.shape == size[::-1]
    assert list_covered(mask[::scale, ::scale], LEFT_CAT, RIGHT_CAT) == [RIGHT_CAT]


@pytest.mark.parametrize(
    ("expression", "stem"),
    [("both cats", "cats_both-cats"), ("<b>猫</b> ../cat", "cats_b-猫-b-cat")],
)
def test_download_names_have_the_submitted_expression(page, expression, stem):
    segment_file(page, CATS_PATH, expression)
    page.get_by_label("Expression").fill("not submitted")
    names = [download_file(page, x).suggested_filename for x in ("Mask", "Cut-out", "COCO JSON")]
    assert names == [f"{stem}_mask.png", f"{stem}_cutout.png", f"{stem}.json"]


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_waiting_and_the_result_are_in_view(page, viewport):
    page.set_viewport_size(viewport)
    held_routes = []
    with page.expect_request("**/demo/answer"):
        page.route("**/demo/answer", lambda route: held_routes.append(route), times=1)
        page.get_by_role("button", name="the wine glass").click()  # The last and tallest image.
    expect(page.get_by_role("progressbar")).to_be_in_viewport()
    expect(page.get_by_text("Segmenting…")).to_be_in_viewport(ratio=0.99)
    held_routes[0].continue_()
    expect(page.locator("#caption")).to_contain_text("the wine glass")
    for selector in ("#overlay", "#caption", "#status", "#downloads"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert fits_viewport(page)


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_error_is_in_view(page, viewport):
    page.set_viewport_size(viewport)
    page.locator("#image-file").set_input_files(EXAMPLE_DIRECTORY / "pizza.jpg")
    page.get_by_label("Expression").fill("?")
    page.get_by_role("button", name="Segment").click()
    expect(page.get_by_role("alert")).to_contain_text("empty of words")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=0.99)


def test_venices_candidates_and_the_earlier_mask_can_be_downloaded(browser_page, tmp_path):
    page = browser_page
    predictor = Predictor("starter", venice="starter")
    venice = predictor.reranking.model
    # These thresholds make the Venice re-ranker always replace the model's mask.
    venice.gate = Gate(0, -99)
    venice.save(tmp_path / "venice.pth")
    expressions = ["the cat", "both cats", "the cat on the right", "the toilet", "a sitting animal"]
    predictions = (predictor(CATS_PATH, expression) for expression in expressions)
    prediction = next(x for x in predictions if (x.mask != x.select_default().mask).any())
    flags = ("--weights", "starter", "--venice", tmp_path / "venice.pth")
    with start_server(*SERVE_COMMAND, *flags) as (_, url):
        page.goto(url)
        status = page.get_by_label("Status")
        segment_file(page, CATS_PATH, prediction.expression)
        expect(status).to_contain_text("Venice")
        np.testing.assert_array_equal(download_mask(page), prediction.mask)
        page.get_by_role("button", name="Before Venice", exact=True).click()
        expect(status).to_contain_text("before Venice")
        np.testing.assert_array_equal(download_mask(page), prediction.select_default().mask)
        tiles = page.locator("#candidates button")
        expect(tiles).to_have_count(len(prediction.rivals))
        for index in (1, len(prediction.rivals) - 1):
            tiles.nth(index).click()
            expect(tiles.nth(index)).to_have_attribute("aria-pressed", "true")
            np.testing.assert_array_equal(download_mask(page), prediction.select_rival(index).mask)
        select_point(page, RIGHT_CAT)
        assert list_covered(download_mask(page), LEFT_CAT, RIGHT_CAT) == [RIGHT_CAT]


def test_api_selects_the_object_at_a_point(server_url):
    x, y = RIGHT_CAT
    response = httpx.post(
        f"{server_url}/api/predict",
        files={"image": CATS_PATH.read_bytes()},
        data={"sentences": "the cat on the left", "x": x, "y": y},
        timeout=60,
        trust_env=False,
    )
    (prediction,) = response.json()["predictions"]
    assert list_covered(masks.decode(prediction["mask"]), LEFT_CAT, RIGHT_CAT) == [RIGHT_CAT]


def test_openapi_page_sends_each_expression_as_its_own_field(page):
    expressions = ["the cat on the left", "a dog, an elephant"]
    page.get_by_role("link", name="its API").click()
    page.get_by_text("/api/predict").click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("input[type=file]").set_input_files(CATS_PATH)
    page.get_by_role("button", name="Add string item").click()
    page.locator(".json-schema-form-item input").nth(1).fill(expressions[1])
    with page.expect_response("**/api/predict") as response:
        page.get_by_role("button", name="Execute").click()
    assert [x["expression"] for x in response.value.json()["predictions"]] == expressions
    curl_arguments = shlex.split(page.locator(".curl-command pre").inner_text())
    assert {f"sentences={expression}" for expression in expressions} <= set(curl_arguments)
