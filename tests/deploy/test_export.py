import json

import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoTokenizer

from hdc_venice import Predictor
from hdc_venice.data import load_dataset
from hdc_venice.data.images import read_image, resize_image
from hdc_venice.deploy.export import export_to_onnx
from hdc_venice.hdc.encoders.tokenizer import Tokenizer
from hdc_venice.prediction import divide
from hdc_venice.venice import Candidates, Venice
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.gate import Gate
from tests.support import (
    ROOT,
    TRANSFORMERS,
    WITH_VENICE,
    train_model,
    write_text_encoder,
    write_vision,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# The variants, named after their configs, that predict instances and get a Venice re-ranker.
VARIANTS_WITH_VENICE_AND_INSTANCES = ("recommended", "starter")


@pytest.fixture
def variant_trainer(tiny_overrides, tiny_starter_overrides, tiny_bert, tmp_path):
    def train_variant(variant):
        """Return the paths of the model file and of its Venice, which is None if it has none."""
        if variant == "recommended":
            train_model(tmp_path, tiny_overrides, *WITH_VENICE, config="recommended.yaml")
        elif variant == "starter":
            train_model(tmp_path, tiny_starter_overrides, *WITH_VENICE, config="starter.yaml")
        elif variant == "released":
            overrides = ["MODEL.HDC.LAYERS", 2, "MODEL.HDC.IMAGE_SIZE", 96]
            train_model(tmp_path, tiny_overrides, *overrides, config="grefcoco/cohd_swin_tiny.yaml")
        else:
            vision_directory = write_vision(tmp_path / "vision", variant)
            text_directory = write_text_encoder(tmp_path / "text", "roberta", tiny_bert)
            overrides = ["MODEL.HDC.VISION.ENCODER", str(vision_directory)]
            overrides += ["MODEL.HDC.TEXT.ENCODER", str(text_directory)]
            train_model(tmp_path, tiny_overrides, *TRANSFORMERS, *overrides)
        if variant not in VARIANTS_WITH_VENICE_AND_INSTANCES:
            return tmp_path / "model_final.pth", None
        venice_path = tmp_path / "venice_final.pth"
        venice = Venice.load(venice_path)
        venice.gate = Gate(threshold=0, margin=-99)  # Always selects an alternative.
        venice.save(venice_path)
        return tmp_path / "model_final.pth", venice_path

    return train_variant


def assert_instances_match(expected, logits, instance_logits, instance_scores):
    instances = divide(
        expected.mask,
        torch.from_numpy(logits),
        torch.from_numpy(instance_logits),
        torch.from_numpy(instance_scores),
    )
    assert len(instances) == len(expected.instances) > 0
    for actual_instance, expected_instance in zip(instances, expected.instances, strict=True):
        assert np.mean(actual_instance.mask == expected_instance.mask) > 0.999
        assert actual_instance.score == pytest.approx(expected_instance.score, abs=1e-3)


@pytest.mark.parametrize("variant", ["recommended", "released", "starter", "convnext"])
def test_exported_model_matches_the_predictor(
    variant, variant_trainer, synthetic_directory, cli, tmp_path, request
):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    has_instances = variant in VARIANTS_WITH_VENICE_AND_INSTANCES
    if has_instances:
        request.getfixturevalue("nonempty_masks")
    model_path, venice_path = variant_trainer(variant)
    onnx_path = tmp_path / "hdc.onnx"
    venice_flags = ["--venice", venice_path] if venice_path else []
    result = cli("export", "--weights", model_path, *venice_flags, "--output", onnx_path)
    assert result.status == 0, result.err
    assert {node.domain for node in onnx.load(onnx_path).graph.node} == {""}
    assert str(ROOT).encode() not in onnx_path.read_bytes()

    session = onnxruntime.InferenceSession(onnx_path)
    assert session.get_inputs()[1].shape == ["batch", "tokens"]
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer = tokenizers.Tokenizer.from_str(metadata["tokenizer"])
    categories = json.loads(metadata["categories"])
    predictor = Predictor(model_path, venice_path, "cpu")
    # This threshold keeps the mask and its instances where Venice selects "no target".
    instance_predictor = Predictor(
        model_path, venice_path, "cpu", no_target_threshold=1, clean_masks=False
    )
    image_paths = load_dataset(synthetic_directory / "test.jsonl").images
    for expressions in (["red"], ["the large blue circle on the left " * 4, "a", "all squares"]):
        images = [read_image(path) for path in image_paths[: len(expressions)]]
        encodings = tokenizer.encode_batch(expressions)
        inputs = {
            "images": np.stack([resize_image(x, predictor.model.input_size) for x in images]),
            "token_ids": np.array([encoding.ids for encoding in encodings]),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        }
        outputs = session.run(None, inputs)
        for image, expression, *sample_outputs in zip(images, expressions, *outputs, strict=True):
            logits, no_target, no_target_prob, counts, *instance_outputs = sample_outputs
            expected = predictor(image, expression)
            np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-3)
            assert no_target == expected.no_target
            assert no_target_prob == pytest.approx(expected.no_target_prob, abs=1e-4)
            actual_counts = dict(zip(categories, counts, strict=True))
            assert actual_counts == pytest.approx(expected.counts, abs=1e-3)
            assert len(instance_outputs) == (2 if has_instances else 0)
            if has_instances:
                expected = instance_predictor(image, expression)
                assert_instances_match(expected, logits, *instance_outputs)
    with pytest.raises(Exception, match="invalid dimensions"):
        session.run(None, inputs | {"images": inputs["images"][:, :32]})


@pytest.mark.parametrize("word_count", [1, 40])
def test_exported_tokenizer_ignores_stored_padding_and_truncation(tiny_bert, word_count):
    stored_tokenizer = AutoTokenizer.from_pretrained(tiny_bert).backend_tokenizer
    stored_tokenizer.enable_padding(direction="left", pad_id=1, length=16)
    stored_tokenizer.enable_truncation(16)
    tokenizer = Tokenizer(stored_tokenizer.to_str(), encoder_limit=512, max_length=0)
    exported_tokenizer = tokenizers.Tokenizer.from_str(tokenizer.serialize_for_export())
    expressions = ["red " * word_count, "the blue circle"]
    token_ids, attention_mask = tokenizer(expressions)
    encodings = exported_tokenizer.encode_batch(expressions)
    assert [encoding.ids for encoding in encodings] == token_ids.tolist()
    assert [encoding.attention_mask for encoding in encodings] == attention_mask.tolist()
    assert exported_tokenizer.encode(expressions[0]).attention_mask == [1] * (word_count + 2)


def test_grid_signature_exports_at_a_size_not_divisible_by_the_grids():
    onnxruntime = pytest.importorskip("onnxruntime")

    class FeatureExtractor(torch.nn.Module):
        def forward(self, logits):
            return compute_features(Candidates(logits, logits[..., 0, 0])).values

    logits = torch.randn(2, 3, 120, 120, generator=torch.Generator().manual_seed(0))
    program = export_to_onnx(FeatureExtractor(), (logits,))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (actual,) = session.run(None, {"logits": logits.numpy()})
    expected = FeatureExtractor()(logits).numpy()
    # Features are rounded to float16, so a value at a rounding boundary may differ by one ULP.
    np.testing.assert_allclose(actual, expected, rtol=2**-10, atol=1e-4)
    assert np.sum(np.abs(actual - expected) > 1e-4) <= 4
