import itertools

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hdc_venice.hdc.heads.instance import InstanceLogits
from hdc_venice.hdc.losses.instance_losses import instance_loss


def test_instance_loss_equals_the_minimum_over_all_matchings():
    torch.manual_seed(0)
    logits = 3 * torch.randn(1, 3, 4, 4)
    scores = torch.randn(1, 3)
    label_maps = torch.randint(3, (1, 8, 8))

    def compute_reference_loss(matched_queries):
        labels = torch.tensor([float(query in matched_queries) for query in range(3)])
        loss = 0.25 * F.binary_cross_entropy_with_logits(scores[0], labels, reduction="sum")
        for instance_id, query in enumerate(matched_queries, 1):
            gt_mask = F.avg_pool2d((label_maps == instance_id).float(), 2)[0]
            probabilities = logits[0, query].sigmoid()
            intersection = (probabilities * gt_mask).mean()
            total_area = (probabilities + gt_mask).mean()
            loss += 1 - (2 * intersection + 1e-3) / (total_area + 1e-3)
            loss += 2 * F.binary_cross_entropy_with_logits(logits[0, query], gt_mask)
        return loss

    instances = InstanceLogits(logits, scores)
    expected = min(map(compute_reference_loss, itertools.permutations(range(3), 2)))
    assert_close(instance_loss(instances, label_maps), expected)
    assert_close(instance_loss(instances, torch.zeros_like(label_maps)), compute_reference_loss(()))
