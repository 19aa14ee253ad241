"""A substitute for the HDC authors' code, to compare speeds with.

It is BERT-base, Swin-T and Mask2Former's pixel decoder from transformers, in eager torch. It has no
vision-language fusion and no semantic decoder, so it does less work than HDC.
"""

import torch

from benchmarks.harness import Job, select_size
from hdc_venice.devices import precision

IMAGE_SIZE = select_size(480, smoke_test=64)
NUM_TOKENS = 20
SWIN_SETTINGS = select_size({}, smoke_test={"embed_dim": 6, "depths": [1] * 4})
PIXEL_DECODER_SETTINGS = select_size({}, smoke_test={"feature_size": 32, "encoder_layers": 1})
BERT_SETTINGS = select_size({}, smoke_test={"hidden_size": 12, "num_hidden_layers": 1})


def build_baseline_job(
    device: str, training_batch_size: int = 0, dtype: torch.dtype = torch.float32
) -> Job:
    """Return a job that runs one prediction or, with a `training_batch_size`, one AdamW step."""
    from transformers import BertConfig, BertModel, Mask2FormerConfig, SwinConfig
    from transformers.models.mask2former.modeling_mask2former import Mask2FormerPixelLevelModule

    stages = [f"stage{index}" for index in range(1, 5)]
    backbone_config = SwinConfig(image_size=IMAGE_SIZE, out_features=stages, **SWIN_SETTINGS)
    image_config = Mask2FormerConfig(backbone_config=backbone_config, **PIXEL_DECODER_SETTINGS)
    image_encoder = Mask2FormerPixelLevelModule(image_config)
    text_encoder = BertModel(BertConfig(**BERT_SETTINGS))
    image_encoder.decoder.level_embed.data.normal_()  # Only a whole Mask2Former initializes it.
    is_training = training_batch_size > 0
    model = torch.nn.ModuleList([image_encoder, text_encoder]).to(device).train(is_training)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch_size = max(training_batch_size, 1)
    images = torch.randn(batch_size, 3, IMAGE_SIZE, IMAGE_SIZE, device=device)
    token_ids = torch.randint(1000, 9000, (batch_size, NUM_TOKENS), device=device)

    def compute_loss() -> torch.Tensor:
        with precision(torch.device(device), dtype):
            image_features = image_encoder(images).decoder_last_hidden_state
            text_features = text_encoder(token_ids).last_hidden_state
        return image_features.square().mean() + text_features.square().mean()

    def run_training_step() -> None:
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_training_step if is_training else torch.no_grad()(compute_loss)
