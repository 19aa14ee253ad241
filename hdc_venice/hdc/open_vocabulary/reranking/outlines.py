"""Refining a mask of the open-vocabulary model `hdc-open` with SAM's outlines."""

import torch.nn.functional as F
from PIL import Image

from hdc_venice.hdc.open_vocabulary.instances import compute_instance_logits
from hdc_venice.hdc.result import SampleResult
from hdc_venice.venice.outlining import Outliner, resize_to_sam_mask


def outline_result(
    outliner: Outliner, image: Image.Image, result: SampleResult, no_target_threshold: float | None
) -> SampleResult:
    """Refine the mask and its instances. SAM does not run if there is no target.

    Args:
        no_target_threshold: there is no target if `result.no_target_prob` exceeds this. With None,
            `result.no_target` decides.
    """
    no_target = result.no_target
    if no_target_threshold is not None:
        no_target = result.no_target_prob > no_target_threshold
    instances = (result.instance_logits > 0) & (result.logits > 0)
    is_outlined = result.instance_chosen & instances.any((1, 2))
    if no_target or not is_outlined.any():
        return result._replace(logits=resize_to_sam_mask(result.logits[None]).squeeze(0))
    outlined = outliner.outline_instances(image, result.logits, instances[is_outlined])
    height, width = result.logits.shape
    coverage = F.adaptive_avg_pool2d(outlined.instances.float(), (height, width))
    instance_logits = result.instance_logits.clone()
    instance_logits[is_outlined] = compute_instance_logits(coverage > 0.5)
    return result._replace(logits=outlined.logits, instance_logits=instance_logits)
