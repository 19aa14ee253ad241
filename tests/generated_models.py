"""The pretrained models `starter` and `hdc-open`, with random encoders that need no download.

Their heads, which are all layers outside the encoders, have the packaged weights.
"""

import functools
from pathlib import Path
from unittest import mock

import sentencepiece
import torch
from transformers import SiglipConfig, SiglipModel

from hdc_venice.hdc.build import build_model_arguments
from hdc_venice.hdc.checkpoint import open_model_file
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.open_vocabulary import siglip
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from tests.support import WORDS


def build_generated_starter():
    file = ModelFile.read("starter")
    torch.manual_seed(0)
    model = Model(**build_model_arguments(file.cfg, stored=file))
    model.load_state_dict(file.weights, strict=False)
    return model.eval()


def write_siglip_tokenizer(directory, words):
    """Write a tokenizer with one token for each of `words`. Return the size of its vocabulary."""
    token_count = len({"<pad>", "<eos>", "<unk>", *words})
    with (directory / siglip.TOKENIZER_FILENAME).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(words),
            model_writer=file,
            model_type="word",
            vocab_size=token_count,
            character_coverage=1.0,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    return token_count


def build_generated_open_model(directory):
    """`hdc-open` over a SigLIP of full width and one layer, whose files go in `directory`."""
    words = [*WORDS.split(), "cat", "dog", "nose", "windows"]
    token_count = write_siglip_tokenizer(directory, words)
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = SiglipConfig(
        text_config={"vocab_size": token_count, "num_hidden_layers": 1, **special_tokens},
        vision_config={"num_hidden_layers": 1},
    )
    torch.manual_seed(0)
    SiglipModel(config).save_pretrained(directory)
    encoder = siglip.load_siglip(functools.partial(Path, directory))
    file = open_model_file.OpenVocabularyModelFile.read_if_open_vocabulary("hdc-open")
    with mock.patch.object(open_model_file, "load_encoder", return_value=encoder):
        return file.build_model(OpenVocabularyModel, build_generated_starter())
