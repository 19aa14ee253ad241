"""Fitting Venice on some images of a cache, and measuring its gain on the others.

Venice re-ranks the candidate masks of a host model. Its gate is the set of thresholds above which
it replaces the host's prediction, so a closed gate changes nothing. A failure is a sample on which
another candidate's IoU exceeds that prediction's by more than `failure_margin`.
"""

import logging
import math

import torch
from torch import Tensor

from hdc_venice.acceleration.cuda_graphs import CudaGraphCache
from hdc_venice.devices import copy_to_device
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.utils.hashing import hash_to_unit_interval
from hdc_venice.utils.progress import show_progress
from hdc_venice.utils.schedule import compute_lr_factor
from hdc_venice.utils.seeding import fork_torch_rng, get_batch_indices
from hdc_venice.venice.baselines import tune_rule
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.features import Features
from hdc_venice.venice.fitting.cache import Cache
from hdc_venice.venice.fitting.losses import gain_loss, gate_loss
from hdc_venice.venice.gate import CLOSED_GATE, Gate, search_gate
from hdc_venice.venice.model import Selection, Venice
from hdc_venice.venice.recipe import Recipe

logger = logging.getLogger(__name__)

MIN_IMAGES_PER_SPLIT = 10
MIN_FAILURES = 10
MIN_STEPS_PER_MEMBER = 100
MAX_STANDARDIZATION_SAMPLES = 2048
MAX_GRADIENT_NORM = 1.0
INFERENCE_BATCH_SIZE = 512


def fit(
    cache: Cache,
    recipe: Recipe | None = None,
    *,
    sample_indices: Tensor | None = None,
    device: torch.device | str = "cpu",
) -> Venice:
    """Fit a Venice, and open its gate only if it has a significant gain on held-out images.

    Args:
        cache: labeled samples, from images that the host was not trained on.
        recipe: the settings. By default, `Recipe()`.
        sample_indices: the samples of `cache` to use. By default, all.
        device: where to fit.

    Returns:
        The fitted Venice, on `device`. Its `summary` says whether the gate is open, and why.
    """
    fitter = VeniceFitter(cache, recipe or Recipe(), sample_indices=sample_indices, device=device)
    for step_index in show_progress(range(fitter.num_steps), "Fitting Venice"):
        fitter.run_step(step_index)
    return fitter.finish_fitting()


def select_on_cache(
    venice: Venice, cache: Cache, sample_indices: Tensor, member_index: int | None = None
) -> Selection:
    """Run `venice`, or one of its members, on cached samples. The result is on the CPU."""
    num_samples = len(sample_indices)
    # Preallocated: small results between the large batches would fragment the heap.
    selection = Selection(
        choice=torch.empty_like(sample_indices),
        failure=torch.empty(num_samples),
        gains=torch.empty(num_samples, cache.host.candidates),
    )
    for start in range(0, num_samples, INFERENCE_BATCH_SIZE):
        batch = slice(start, start + INFERENCE_BATCH_SIZE)
        features = cache.gather_features(sample_indices[batch], venice.device)
        batch_selection = venice.select_from_features(features, member_index)
        selection.choice[batch] = batch_selection.choice
        selection.failure[batch] = batch_selection.failure
        selection.gains[batch] = batch_selection.gains
    return selection


class VeniceFitter:
    """The steps of `fit`, so that a trainer can run them. A step's batch depends only on its index.

    The members of the ensemble are fitted one after another. Each holds out different images, and
    its predictions on those tune the gate. The audit images are used for neither, so the gain on
    them estimates the gain on new images.

    Attributes:
        num_steps: the total number of steps. 0 if the samples are not enough to fit on.
        sample_indices: all samples in use. No-target samples occur `no_target_repeats` times.
        audit_indices: the samples of the audit images.
        train_indices, tune_indices: for each member, the samples that it trains on and holds out.
    """

    def __init__(
        self,
        cache: Cache,
        recipe: Recipe,
        *,
        sample_indices: Tensor | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.cache = cache
        self.recipe = recipe
        self.device = torch.device(device)
        self.is_failure = cache.find_failures(recipe.failure_margin)
        if sample_indices is None:
            sample_indices = torch.arange(len(cache))
        self._split_samples(sample_indices)
        self.skip_reason = self._find_skip_reason(int(self.is_failure[sample_indices].sum()))
        self.steps_per_epoch = math.ceil(len(self.train_indices[0]) / recipe.batch)
        self.steps_per_member = max(recipe.epochs * self.steps_per_epoch, MIN_STEPS_PER_MEMBER)
        self.num_steps = 0 if self.skip_reason else recipe.members * self.steps_per_member

        with fork_torch_rng(self.device, recipe.seed):
            self.venice = Venice(recipe, cache.host).to(self.device)
        if recipe.standardize and self.num_steps:
            self._fit_standardization()
        param_group = {"params": self.venice.parameters(), "base_lr": recipe.rate}
        self.optimizer = torch.optim.AdamW(
            [param_group], weight_decay=recipe.weight_decay, fused=True
        )
        uses_amp = recipe.mixed_precision and self.device.type == "cuda"
        self.scaler = torch.GradScaler(self.device.type, enabled=uses_amp)
        self.graphs = CudaGraphCache()
        self._member_parameters = [list(member.parameters()) for member in self.venice.members]
        self._gpu_features = cache.copy_features_to_gpu(self.device) if self.num_steps else None

    def _split_samples(self, sample_indices: Tensor) -> None:
        """Split the samples by image, and weight the failures to balance the gate's loss."""
        cache = self.cache
        recipe = self.recipe
        # A no-target candidate has IoU 1 exactly if the sample has no target.
        gt_no_target = (cache.no_target & cache.valid & (cache.ious == 1))[sample_indices].any(1)
        repeats = torch.where(gt_no_target, recipe.no_target_repeats, 1)
        self.sample_indices = sample_indices.repeat_interleave(repeats)

        audit_hashes = hash_to_unit_interval(cache.images[self.sample_indices], "audit")
        is_audit = torch.from_numpy(audit_hashes < recipe.audit_share)
        self.audit_indices = self.sample_indices[is_audit]
        fitting_indices = self.sample_indices[~is_audit]

        gate_hashes = hash_to_unit_interval(cache.images[fitting_indices], "gate")
        folds = torch.from_numpy(gate_hashes // recipe.tune_share)
        self.train_indices = [fitting_indices[folds != fold] for fold in range(recipe.members)]
        self.tune_indices = [fitting_indices[folds == fold] for fold in range(recipe.members)]

        num_failures = int(self.is_failure[fitting_indices].sum())
        self.positive_weight = max(1, len(fitting_indices) - num_failures) / max(1, num_failures)

    def _count_images(self, sample_indices: Tensor) -> int:
        return len(self.cache.images[sample_indices].unique())

    def _find_skip_reason(self, num_failures: int) -> str:
        """Return why the samples are not enough to fit on, or "" if they are."""
        if self.cache.host.candidates < 2:
            return "the host offers one candidate, so there is nothing to choose"
        num_train_images = min(self._count_images(indices) for indices in self.train_indices)
        num_tune_images = self._count_images(torch.cat(self.tune_indices))
        num_audit_images = self._count_images(self.audit_indices)
        if min(num_train_images, num_tune_images, num_audit_images) < MIN_IMAGES_PER_SPLIT:
            return (
                f"there are {num_train_images} images to fit on, {num_tune_images} to tune on and "
                f"{num_audit_images} to measure the gain on, and each part needs "
                f"{MIN_IMAGES_PER_SPLIT}"
            )
        if num_failures < MIN_FAILURES:
            return f"the host fails on {num_failures} samples, too few to learn from"
        return ""

    def _fit_standardization(self) -> None:
        for member_index, indices in enumerate(self.train_indices):
            stride = math.ceil(len(indices) / MAX_STANDARDIZATION_SAMPLES)
            features = self.cache.gather_features(indices[::stride], self.device)
            self.venice.get_member(member_index).fit_standardization(features)

    def run_step(self, step_index: int) -> dict[str, Tensor]:
        """Run one optimizer step, with `step_index` below `num_steps`, and return its losses."""
        recipe = self.recipe
        member_index, member_step = divmod(step_index, self.steps_per_member)
        train_indices = self.train_indices[member_index]
        positions = get_batch_indices(
            step_index, batch_size=recipe.batch, num_samples=len(train_indices), seed=recipe.seed
        )
        batch_indices = train_indices[positions]
        features = self._gather_features(batch_indices)
        is_failure = copy_to_device(self.is_failure[batch_indices], self.device)
        gt_gains = copy_to_device(self.cache.gt_gains[batch_indices], self.device)

        warmup_steps = recipe.warmup_epochs * self.steps_per_epoch
        lr_factor = compute_lr_factor(member_step, self.steps_per_member, warmup_steps)
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr_factor * param_group["base_lr"]
        # A CUDA graph needs the gradient tensors to stay allocated. Those of the previous member
        # must become None, or the optimizer would keep updating it.
        self.optimizer.zero_grad(set_to_none=member_step == 0)
        with fork_torch_rng(self.device, recipe.seed, step_index):
            losses = self.graphs(
                self._run_forward_backward, member_index, features, is_failure, gt_gains
            )
        self.scaler.unscale_(self.optimizer)
        parameters = self._member_parameters[member_index]
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return losses

    def _gather_features(self, sample_indices: Tensor) -> Features:
        if self._gpu_features is None:
            return self.cache.gather_features(sample_indices, self.device)
        gpu_indices = copy_to_device(sample_indices, self.device)
        features = Features(*(tensor[gpu_indices] for tensor in self._gpu_features))
        return features._replace(values=features.values.float())

    def _run_forward_backward(
        self, member_index: int, features: Features, is_failure: Tensor, gt_gains: Tensor
    ) -> dict[str, Tensor]:
        recipe = self.recipe
        with torch.autocast(self.device.type, enabled=self.scaler.is_enabled()):
            output = self.venice.get_member(member_index).train()(features)
        loss_gate = gate_loss(output.failure_logits, is_failure, self.positive_weight)
        loss_gain = recipe.gain_weight * gain_loss(
            output.gains, gt_gains, features.valid, is_failure, recipe.objective, recipe.gain_beta
        )
        self.scaler.scale(loss_gate + loss_gain).backward()
        return {"loss_gate": loss_gate.detach(), "loss_gain": loss_gain.detach()}

    def finish_fitting(self) -> Venice:
        """Tune the baseline rule and the gate after the last step, and return the fitted Venice."""
        venice = self.venice.eval()
        indices = self.sample_indices
        venice.seen_images = self.cache.images[indices].unique()
        venice.rule = tune_rule(self.cache.gather_scalars(indices), self.cache.ious[indices])
        if self.skip_reason:
            venice.summary = f"Venice's gate stays shut: {self.skip_reason}."
        else:
            self._fit_input_range()
            venice.gate = self._tune_gate()
            self._audit_gate()
        logger.log(logging.WARNING if venice.gate == CLOSED_GATE else logging.INFO, venice.summary)
        return venice

    def _fit_input_range(self) -> None:
        # Together, these are all samples except those of the audit images.
        indices = torch.cat([self.train_indices[0], self.tune_indices[0]])
        batches = (
            self.cache.gather_features(chunk, self.device)
            for chunk in indices.split(INFERENCE_BATCH_SIZE)
        )
        member = self.venice.get_member(0)
        self.venice.input_range.fit_batches(
            member.build_inputs(batch)[batch.valid] for batch in batches
        )

    def _tune_gate(self) -> Gate:
        selections = [
            select_on_cache(self.venice, self.cache, indices, member_index)
            for member_index, indices in enumerate(self.tune_indices)
            if len(indices)
        ]
        all_indices = torch.cat(self.tune_indices)
        return search_gate(
            torch.cat([selection.failure for selection in selections]),
            torch.cat([selection.gains for selection in selections]),
            self.cache.gather_flags(all_indices),
            self.cache.gt_gains[all_indices],
        )

    def _audit_gate(self) -> None:
        """Close the gate unless the 95% interval of the gain on the audit images is above 0."""
        indices = self.audit_indices
        selection = select_on_cache(self.venice, self.cache, indices)
        sample_gains = gather_candidates(self.cache.gt_gains[indices], selection.choice)
        gain = bootstrap_mean(sample_gains, self.cache.images[indices])
        result = f"on {len(indices)} held-out samples, it changes the IoU by {gain}"
        if gain.low > 0:
            self.venice.summary = f"Venice's gate is open: {result}."
        else:
            self.venice.gate = CLOSED_GATE
            self.venice.summary = f"Venice's gate stays shut: {result}, which is no clear gain."
