"""An open-vocabulary model with tiny random encoders, trained for a few steps."""

import pytest
import torch
from transformers import SiglipConfig, SiglipModel

from hdc_venice import Predictor, hub
from hdc_venice.data import load_dataset
from hdc_venice.hdc.checkpoint.model_zoo import HubFile
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile, load_encoder
from hdc_venice.hdc.open_vocabulary.network import NameMask, OpenVocabularyNetwork
from hdc_venice.hdc.open_vocabulary.selector import SelectorFeatures, SelectorLogits, SourceSelector
from hdc_venice.hdc.open_vocabulary.training.features import EncoderOutputCache
from hdc_venice.hdc.open_vocabulary.training.pipeline import TrainingRecords, train_heads
from hdc_venice.predictor import load_any_model
from hdc_venice.utils.hashing import hash_file
from tests.generated_models import write_siglip_tokenizer
from tests.support import GOLDEN_DIRECTORY

BASE_DIRECTORY = GOLDEN_DIRECTORY / "format_1_objects"
NAMES = ("sky", "lamp", "window")
# The top left corner of each 2 x 2 instance that `scripted_predictor` finds, as x and y.
SCRIPTED_INSTANCES = {
    "window": [(1, 1), (7, 1), (13, 1)],
    "lamp": [(12, 10)],
    "nose": [(1, 10)],
    "cat": [(6, 6)],
}


@pytest.fixture(scope="package")
def siglip_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    token_count = write_siglip_tokenizer(directory, ["the", "dog", "nose", "red", *NAMES])
    config = SiglipConfig(
        text_config=dict(vocab_size=token_count, **sizes, **special_tokens),
        vision_config=dict(image_size=28, patch_size=2, **sizes),
    )
    torch.manual_seed(0)
    SiglipModel(config).save_pretrained(directory)
    return directory


@pytest.fixture
def siglip_file(siglip_directory, monkeypatch):
    """The `HubFile` of the tiny SigLIP, which a mock of the hub serves."""
    monkeypatch.setattr(hub, "download_file", lambda _, name, **__: str(siglip_directory / name))
    return HubFile("tiny/siglip", "0", hash_file(siglip_directory / "model.safetensors").hex())


@pytest.fixture
def train_tiny_heads(siglip_file, synthetic_directory):
    records = list(load_dataset(synthetic_directory / "train.jsonl"))[:120]
    name_records = [
        record._replace(expression=f"the {NAMES[index % len(NAMES)]}")
        for index, record in enumerate(records)
    ]

    def train_in_directory(directory):
        base = load_any_model(BASE_DIRECTORY / "model_final.pth")
        encoder = load_encoder(siglip_file)
        cache = EncoderOutputCache(directory / "features", base, encoder, torch.float32)
        training_records = TrainingRecords(name_records, records, {"scenes": records[:10]})
        return train_heads(cache, cache, training_records, directory, num_steps=3)

    return train_in_directory


@pytest.fixture
def open_model_path(train_tiny_heads, siglip_file, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "tiny_open_model" / "open.pth"
    if not path.exists():
        state = train_tiny_heads(path.parent).state_dict()
        base_path = str(BASE_DIRECTORY / "model_final.pth")
        OpenVocabularyModelFile(state, base_path, list(siglip_file), torch.zeros(0).long()).write(
            path
        )
    return path


@pytest.fixture
def predictor(open_model_path):
    return Predictor(open_model_path, device="cpu", no_target_threshold=1)


@pytest.fixture
def scripted_predictor(open_model_path, monkeypatch):
    """A predictor whose dense head finds `SCRIPTED_INSTANCES`, and whose selector trusts it."""

    def segment_prompt(prompt):
        text, _ = prompt[0]
        corners = SCRIPTED_INSTANCES.get(text.split()[-1].removesuffix("s"), [])
        logits = torch.full((16, 16), -8.0)
        for x, y in corners:
            logits[y : y + 2, x : x + 2] = 2.0
        presence = torch.tensor(2.0 if corners else -5.0)
        return NameMask(logits, presence, presence, torch.zeros(16))

    def select_dense(_, features):
        presence = SelectorFeatures(*features[0]).dense_presence
        scores = torch.tensor([[-1.0, 1.0]])
        return SelectorLogits(iou=scores, correctness=scores, no_target=-presence.view(1, 1))

    monkeypatch.setattr(
        OpenVocabularyNetwork, "segment_prompts", lambda _, __, xs: list(map(segment_prompt, xs))
    )
    monkeypatch.setattr(SourceSelector, "forward", select_dense)
    predictor = Predictor(open_model_path, device="cpu")
    # The referring head of a few training steps may prefer an empty proposal, so make it neutral.
    predictor.model.heads.referring.score[-1].weight.data.zero_()
    return predictor
