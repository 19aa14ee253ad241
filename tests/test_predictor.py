import copy
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageSequence

from hdc_venice import InputError, Predictor
from hdc_venice.acceleration.int8 import Int8Linear
from hdc_venice.hdc.batch import to_input_tensor
from hdc_venice.prediction import logits_to_mask
from hdc_venice.venice import Venice
from hdc_venice.venice.gate import CLOSED_GATE, Gate
from tests.support import DEVICES, ROOT, train_model

IMAGE_SIZE = (40, 60)
PIXELS = np.random.default_rng(0).integers(0, 256, (*IMAGE_SIZE, 3), dtype=np.uint8)
CATS_PATH = ROOT / "hdc_venice/deploy/examples/cats.jpg"
# The gate holds the thresholds above which the Venice re-ranker replaces the model's mask by
# another candidate, one of `Prediction.rivals`. This gate always does so, and `CLOSED_GATE` never.
ALWAYS_OPEN_GATE = Gate(threshold=0, margin=-99)


@pytest.fixture(scope="module")
def dense_model_path(trained_run_directory):
    """A model that predicts one mask per expression, without object proposals."""
    return trained_run_directory / "model_final.pth"


@pytest.fixture(scope="module")
def object_model_path(tiny_starter_overrides, tmp_path_factory):
    """A model with object proposals, transformers encoders, and layers large enough for int8."""
    output_directory = tmp_path_factory.mktemp("object_model")
    overrides = ["MODEL.HDC.WIDTH", 96, "SOLVER.MAX_ITER", 1, "DATASETS.TEST", ()]
    train_model(output_directory, tiny_starter_overrides, *overrides, config="starter.yaml")
    return output_directory / "model_final.pth"


@pytest.fixture(scope="module")
def cpu_predictor(dense_model_path):
    return Predictor(dense_model_path, device="cpu")


@pytest.fixture
def venice_predictor_factory(trained_run_directory, dense_model_path, tmp_path):
    def build_predictor(gate, device="cpu", **options):
        venice = Venice.load(trained_run_directory / "venice_final.pth")
        venice.gate = gate
        venice.save(tmp_path / "venice.pth")
        return Predictor(dense_model_path, tmp_path / "venice.pth", device, **options)

    return build_predictor


def resize_logits(logits):
    return F.interpolate(torch.from_numpy(logits)[None, None], IMAGE_SIZE, mode="bilinear")[0, 0]


@torch.no_grad()
def compute_uncached_logits(model, pixels, expression):
    image = to_input_tensor(Image.fromarray(pixels), model.input_size)
    (result,) = model([{"image": image, "expression": expression}])
    return result.logits


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def test_predictor_returns_the_documented_fields(dense_model_path, nonempty_masks):
    predictor = Predictor(dense_model_path, device="cpu", clean_masks=False)
    prediction = predictor(PIXELS, "the red circle")
    assert prediction.mask.any()
    expected_mask = resize_logits(prediction.logits) > 0
    np.testing.assert_array_equal(prediction.mask, expected_mask & (not prediction.no_target))
    assert prediction.logits.shape == (16, 16)
    assert prediction.no_target is (prediction.no_target_prob > 0.5 or not expected_mask.any())
    assert list(prediction.counts) == ["circle", "square", "triangle"]


def test_predictor_returns_an_empty_list_for_no_expressions(cpu_predictor):
    assert cpu_predictor(PIXELS, []) == []


@pytest.mark.parametrize(
    ("image", "expression"),
    [(b"bytes", "red"), ([PIXELS, PIXELS], "red"), (PIXELS, None), (PIXELS, [5])],
)
def test_predictor_rejects_arguments_of_the_wrong_type(cpu_predictor, image, expression):
    with pytest.raises(InputError, match=r"(not|got) (bytes|list|None|5)$"):
        cpu_predictor(image, expression)


@pytest.mark.parametrize(
    ("expression", "message"), [("หมาสีแดง!", "knows no word"), (" ", "empty"), ("?", "empty")]
)
def test_predictor_rejects_an_expression_without_known_words(cpu_predictor, expression, message):
    with pytest.raises(InputError, match=message):
        cpu_predictor(PIXELS, expression)


def test_predictor_flags_unknown_words(cpu_predictor):
    assert [x.lost_words for x in cpu_predictor(PIXELS, ["red หมา", "red"])] == [True, False]


def test_predictor_applies_the_exif_orientation(cpu_predictor, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate by 90 degrees clockwise.
    Image.fromarray(PIXELS).save(tmp_path / "rotated.png", exif=exif)
    actual = cpu_predictor(tmp_path / "rotated.png", "red")
    expected = cpu_predictor(np.rot90(PIXELS, -1), "red")
    assert actual.mask.shape == (60, 40)
    np.testing.assert_array_equal(actual.logits, expected.logits)


def test_closed_gate_keeps_the_default_prediction(cpu_predictor, venice_predictor_factory):
    expected = cpu_predictor(PIXELS, "red")
    actual = venice_predictor_factory(CLOSED_GATE)(PIXELS, "red")
    np.testing.assert_array_equal(actual.logits, expected.logits)
    assert actual.no_target == expected.no_target


def test_open_gate_selects_the_best_alternative(venice_predictor_factory):
    prediction = venice_predictor_factory(ALWAYS_OPEN_GATE)(PIXELS, "red")
    (selected,) = (candidate for candidate in prediction.rivals if candidate.is_chosen)
    assert not selected.is_default
    assert selected.gain == max(x.gain for x in prediction.rivals if not x.is_default)
    is_empty = not logits_to_mask(torch.from_numpy(selected.logits), IMAGE_SIZE).any()
    assert prediction.no_target == (selected.no_target or is_empty)
    np.testing.assert_array_equal(prediction.logits, selected.logits)


def test_candidate_gains_are_clipped_to_the_range_of_iou(venice_predictor_factory):
    predictor = venice_predictor_factory(ALWAYS_OPEN_GATE)
    for member in predictor.reranking.model.members:
        member.gain_head[2].weight.data *= 1e4
    assert max(abs(candidate.gain) for candidate in predictor(PIXELS, "red").rivals) == 1


def test_candidates_have_distinct_names(venice_predictor_factory):
    candidates = venice_predictor_factory(ALWAYS_OPEN_GATE)(PIXELS, "red").rivals
    assert [candidate.name for candidate in candidates if candidate.no_target] == ["no target"]
    assert len({candidate.name for candidate in candidates}) == len(candidates)


def test_int8_quantizes_only_image_modules_and_stays_close(tiny_overrides, tmp_path):
    train_model(tmp_path, tiny_overrides, "MODEL.HDC.SWIN.WIDTH", 32, "DATASETS.TEST", ())
    int8_predictor = Predictor(tmp_path / "model_final.pth", device="cpu", dtype=torch.int8)
    quantized_components = {
        name.split(".")[0]
        for name, module in int8_predictor.model.network.named_modules()
        if isinstance(getattr(module, "packed", None), Int8Linear)
    }
    assert quantized_components == {"backbone", "fusion"}
    actual = int8_predictor(PIXELS, "red").logits
    expected = Predictor(tmp_path / "model_final.pth", device="cpu")(PIXELS, "red").logits
    assert 0 < np.abs(actual - expected).max() < 0.1 * np.ptp(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_to_float32(cpu_predictor, venice_predictor_factory, dtype, device):
    actual = venice_predictor_factory(CLOSED_GATE, device, dtype=dtype)(PIXELS, "red").logits
    expected = cpu_predictor(PIXELS, "red").logits
    assert 0 < np.abs(actual - expected).max() < 0.1 * np.abs(expected).max()


def test_feature_cache_rounds_like_an_uncached_call_in_float16(dense_model_path):
    predictor = Predictor(dense_model_path, device="cpu", dtype=torch.float16)
    for pixels in np.random.default_rng(1).integers(0, 256, (12, *IMAGE_SIZE, 3), dtype=np.uint8):
        with torch.autocast("cpu", torch.float16):
            expected = compute_uncached_logits(predictor.model, pixels, "red")
        np.testing.assert_array_equal(predictor(pixels, "red").logits, expected)


@pytest.mark.parametrize("model_fixture", ["dense_model_path", "object_model_path"])
def test_feature_cache_is_valid_until_the_image_or_weights_change(model_fixture, request):
    model_path = request.getfixturevalue(model_fixture)
    predictor = Predictor(model_path, device="cpu")
    reference_model = Predictor(model_path, device="cpu").model
    backbone_calls = []
    predictor.model.network.backbone.register_forward_hook(lambda *_: backbone_calls.append(1))
    pixels = PIXELS.copy()

    def assert_prediction_matches(expression, expected_call_count):
        expected = compute_uncached_logits(reference_model, pixels, expression)
        np.testing.assert_allclose(predictor(pixels, expression).logits, expected, atol=1e-4)
        assert len(backbone_calls) == expected_call_count

    for expression in ("red", "the blue circle", "red"):
        assert_prediction_matches(expression, expected_call_count=1)
    pixels[:20] = 0
    assert_prediction_matches("red", expected_call_count=2)
    halved_weights = {key: value / 2 for key, value in reference_model.state_dict().items()}
    predictor.model.load_state_dict(halved_weights)
    reference_model.load_state_dict(halved_weights)
    assert_prediction_matches("red", expected_call_count=3)


def test_predictor_is_thread_safe(venice_predictor_factory):
    predictor = venice_predictor_factory(ALWAYS_OPEN_GATE)
    requests = [(np.roll(PIXELS, index, 1), "red " * (1 + index % 5)) for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(lambda request: predictor(*request), requests))
    for request, actual in zip(requests, predictions, strict=True):
        np.testing.assert_allclose(actual.logits, predictor(*request).logits, atol=1e-5)


def test_stream_matches_separate_calls_in_order(cpu_predictor):
    requests = []
    for index in range(20):
        expressions = ["red " * word_count for word_count in range(1, 1 + index % 4)]
        requests.append((np.roll(PIXELS[: 20 + index], index, 1), expressions))
    requests.append((PIXELS, ["blue"] * 40))
    expected_predictions = [x for request in requests for x in cpu_predictor(*request)]
    requests.append((PIXELS, "green"))
    expected_predictions.append(cpu_predictor(PIXELS, "green"))
    for actual, expected in zip(cpu_predictor.stream(requests), expected_predictions, strict=True):
        assert actual.expression == expected.expression
        assert actual.image.size == expected.image.size
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-4)


def test_stream_reads_eight_images_ahead(cpu_predictor):
    counter = itertools.count()
    next(cpu_predictor.stream((PIXELS, "red") for _ in counter))
    assert next(counter) == 8


def test_stream_yields_the_predictions_before_an_invalid_request(cpu_predictor):
    stream = cpu_predictor.stream([(PIXELS, "red"), ("missing.png", "red")])
    assert next(stream).expression == "red"
    with pytest.raises(InputError, match=r"missing\.png"):
        next(stream)


def test_stream_rejects_a_request_that_is_not_a_pair(cpu_predictor):
    with pytest.raises(InputError, match="pairs"):
        next(cpu_predictor.stream(["image.png"]))


def test_stream_keeps_each_page_of_a_tiff(cpu_predictor, tmp_path):
    pages = [PIXELS[:height] for height in (10, 20, 30)]
    first_page, *other_pages = map(Image.fromarray, pages)
    first_page.save(tmp_path / "pages.tif", save_all=True, append_images=other_pages)
    with Image.open(tmp_path / "pages.tif") as tiff:
        requests = ((page, "red") for page in ImageSequence.Iterator(tiff))
        predictions = list(cpu_predictor.stream(requests))
    for prediction, expected in zip(predictions, pages, strict=True):
        assert prediction.mask.shape == expected.shape[:2]
        np.testing.assert_array_equal(prediction.image, expected)


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (8, 8, 4)])
def test_stream_copies_a_reused_array(cpu_predictor, shape):
    def generate_requests():
        buffer = np.empty(shape, np.uint8)
        for value in (255, 0):
            buffer.fill(value)
            yield buffer, "red"

    predictions = list(cpu_predictor.stream(generate_requests()))
    assert [x.image.getpixel((0, 0)) for x in predictions] == [(255,) * 3, (0,) * 3]


@pytest.mark.parametrize("quantile", [0.2, 0.7])
def test_mask_threshold_is_a_probability(dense_model_path, cpu_predictor, quantile):
    probabilities = resize_logits(cpu_predictor(PIXELS, "red").logits).sigmoid()
    threshold = probabilities.quantile(quantile).item()
    predictor = Predictor(
        dense_model_path, mask_threshold=threshold, clean_masks=False, no_target_threshold=1
    )
    expected = (probabilities > threshold).numpy()
    assert np.mean(predictor(PIXELS, "red").mask != expected) < 0.005


def test_no_target_threshold_overrides_venice(cpu_predictor, venice_predictor_factory):
    default_prediction = cpu_predictor(PIXELS, "red")
    predictor = venice_predictor_factory(
        ALWAYS_OPEN_GATE,
        mask_threshold=resize_logits(default_prediction.logits).sigmoid().quantile(0.7).item(),
        no_target_threshold=default_prediction.no_target_prob - 1e-3,
    )
    assert predictor(PIXELS, "red").no_target


@pytest.mark.parametrize(
    "options", [{"mask_threshold": 1}, {"mask_threshold": np.nan}, {"no_target_threshold": 50}]
)
def test_predictor_rejects_an_invalid_threshold(dense_model_path, options):
    with pytest.raises(InputError, match="threshold must"):
        Predictor(dense_model_path, **options)


def test_predictor_can_be_built_in_inference_mode(dense_model_path, cpu_predictor):
    with torch.inference_mode():
        actual = Predictor(dense_model_path, device="cpu")(PIXELS, "red")
    np.testing.assert_allclose(actual.logits, cpu_predictor(PIXELS, "red").logits, atol=1e-5)


def test_predictor_does_not_change_the_dtype_of_a_given_model(object_model_path):
    original = Predictor(object_model_path, device="cpu")
    expected = original(PIXELS, "red").logits
    quantized = Predictor(original.model, device="cpu", dtype=torch.int8)
    assert not np.array_equal(quantized(PIXELS, "red").logits, expected)
    original(PIXELS[::-1], "red")  # Evicts the cached features.
    np.testing.assert_array_equal(original(PIXELS, "red").logits, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_predictor_does_not_change_the_mode_or_device_of_a_given_model(dense_model_path, device):
    model = Predictor(dense_model_path, device="cpu").model.train()
    Predictor(model, device=device)(PIXELS, "red")
    assert model.training
    assert model.device.type == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("copy_function", [copy.deepcopy, copy_by_pickling])
def test_predictor_copy_gives_equal_logits_after_use(object_model_path, copy_function, dtype):
    original = Predictor(object_model_path, device="cpu", dtype=dtype)
    expected = original(PIXELS, "red").logits
    for predictor in (copy_function(original), original):
        np.testing.assert_array_equal(predictor(PIXELS, "red").logits, expected)


@pytest.mark.slow
def test_predictor_with_sam_unpickles_in_another_process(tmp_path):
    original = Predictor("starter-sam", device="cpu", dtype=torch.int8)
    expected = original(CATS_PATH, "both cats").mask
    code = (
        "import pickle, sys; predictor = pickle.load(sys.stdin.buffer); "
        "predictor(sys.argv[1], 'both cats').save_mask(sys.argv[2])"
    )
    command = [sys.executable, "-c", code, CATS_PATH, tmp_path / "mask.png"]
    subprocess.run(command, input=pickle.dumps(original), cwd=ROOT, check=True)
    assert expected.any()
    np.testing.assert_array_equal(Image.open(tmp_path / "mask.png"), 255 * expected)
