"""Alternatives to this package's models, built from transformers' configs with random weights.

Each job is one image and one expression, in eager float32. It omits resizing the image and the
masks, which the time of this package's `Predictor` includes.
"""

import torch
import transformers

from benchmarks.harness import Job, select_size

NUM_TOKENS = 10
GROUNDING_DINO_INPUT_SIZE = select_size((800, 1066), smoke_test=(256, 256))
CLIPSEG_INPUT_SIZE = 352
CLIPSEG_PATCH_SIZE = 16  # As in the published checkpoints. The default config has 32.
SAM3_NUM_TOKENS = 32  # Its processor pads every expression to this length.
BERT_START_ID = 101
BERT_END_IDS = (1012, 102)  # A period, which ends each of Grounding DINO's phrases, and [SEP].

_ONE_LAYER = {"num_hidden_layers": 1}
GROUNDING_DINO_SETTINGS = select_size(
    {}, smoke_test={"encoder_layers": 1, "decoder_layers": 2, "text_config": _ONE_LAYER}
)
SAM2_SETTINGS = select_size(
    {}, smoke_test={"vision_config": {"backbone_config": {"blocks_per_stage": [1, 1, 1, 1]}}}
)
CLIPSEG_TOWER_SETTINGS = select_size({}, smoke_test={"hidden_size": 24, "intermediate_size": 8})
SAM3_SETTINGS = select_size(
    {},
    smoke_test={
        "vision_config": {"backbone_config": _ONE_LAYER | {"hidden_size": 64}},
        "text_config": _ONE_LAYER | {"hidden_size": 64},
        "geometry_encoder_config": {"num_layers": 1},
        "detr_encoder_config": {"num_layers": 1},
        "detr_decoder_config": {"num_layers": 1, "num_queries": 4},
    },
)


def _make_pixels(height: int, width: int, device: str) -> torch.Tensor:
    return torch.randn(1, 3, height, width, device=device)


def _make_token_ids(num_tokens: int, device: str) -> torch.Tensor:
    return torch.randint(2000, 9000, (1, num_tokens), device=device)


def build_grounded_sam_job(device: str) -> Job:
    """Grounding DINO tiny predicts boxes, and SAM 2.1 tiny segments the best one."""
    detector_config = transformers.GroundingDinoConfig(**GROUNDING_DINO_SETTINGS)
    detector = transformers.GroundingDinoForObjectDetection(detector_config).to(device).eval()
    sam = transformers.Sam2Model(transformers.Sam2Config(**SAM2_SETTINGS)).to(device).eval()
    sam_size = sam.config.prompt_encoder_config.image_size
    detector_pixels = _make_pixels(*GROUNDING_DINO_INPUT_SIZE, device)
    sam_pixels = _make_pixels(sam_size, sam_size, device)
    token_ids = _make_token_ids(NUM_TOKENS, device)
    token_ids[0, 0] = BERT_START_ID
    token_ids[0, -len(BERT_END_IDS) :] = torch.tensor(BERT_END_IDS)

    @torch.no_grad()
    def predict_mask() -> torch.Tensor:
        detections = detector(pixel_values=detector_pixels, input_ids=token_ids)
        best_index = detections.logits[0].amax(1).argmax()
        center, size = detections.pred_boxes[0, best_index].chunk(2)
        box = sam_size * torch.cat([center - size / 2, center + size / 2])
        return sam(pixel_values=sam_pixels, input_boxes=box[None, None]).pred_masks

    return predict_mask


def build_clipseg_job(device: str) -> Job:
    config = transformers.CLIPSegConfig(
        text_config=CLIPSEG_TOWER_SETTINGS,
        vision_config=CLIPSEG_TOWER_SETTINGS | {"patch_size": CLIPSEG_PATCH_SIZE},
    )
    model = transformers.CLIPSegForImageSegmentation(config).to(device).eval()
    pixels = _make_pixels(CLIPSEG_INPUT_SIZE, CLIPSEG_INPUT_SIZE, device)
    token_ids = _make_token_ids(NUM_TOKENS, device)
    return torch.no_grad()(lambda: model(input_ids=token_ids, pixel_values=pixels).logits)


def build_sam3_job(device: str) -> Job:
    model = transformers.Sam3Model(transformers.Sam3Config(**SAM3_SETTINGS)).to(device).eval()
    image_size = model.config.vision_config.backbone_config.image_size
    pixels = _make_pixels(image_size, image_size, device)
    token_ids = _make_token_ids(SAM3_NUM_TOKENS, device)
    return torch.no_grad()(lambda: model(pixel_values=pixels, input_ids=token_ids).pred_masks)
