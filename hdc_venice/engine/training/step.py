"""One optimization step, as a `TrainerBase` that a trainer delegates to, like `AMPTrainer`."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.engine.defaults import create_ddp_model
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from hdc_venice.acceleration.cuda_graphs import CudaGraphCache
from hdc_venice.d2.meta_arch import HDC
from hdc_venice.d2.solver import clip_gradient_norm, get_clip_value, get_optimized_parameters
from hdc_venice.devices import choose_dtype, copy_to_device, precision
from hdc_venice.engine.data.loader import Batch
from hdc_venice.engine.training.blocks import compile_blocks
from hdc_venice.hdc.batch import CollatedBatch
from hdc_venice.hdc.network import Output
from hdc_venice.utils.seeding import fork_torch_rng

type Losses = dict[str, Tensor]

# With CUDA graphs, object counts are padded to a multiple of this, so that few graphs are needed.
CUDA_GRAPH_OBJECT_MULTIPLE = 8


class NonFiniteLossError(FloatingPointError):
    """A loss or the gradient norm of `iteration` is infinite or NaN."""

    def __init__(self, iteration: int, scalars: dict[str, float]) -> None:
        super().__init__(iteration, scalars)
        self.iteration = iteration
        self.scalars = scalars


class OptimizerStep(TrainerBase):
    """Updates a model once per `run_step`, and buffers the losses on the model's device.

    Subclasses implement `update_weights`. For an exact resume, it must depend only on the weights,
    the optimizer state and `self.iter`.

    Args:
        is_distributed: whether several processes take each step together.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, grad_scaler: torch.GradScaler, is_distributed: bool
    ) -> None:
        super().__init__()
        self.optimizer = optimizer
        self.grad_scaler = grad_scaler
        self.is_distributed = is_distributed
        self._buffered_losses: list[Losses] = []

    def update_weights(self) -> Losses:
        """Take step `self.iter`. Return its losses, and any other scalar that must be finite."""
        raise NotImplementedError

    def run_step(self) -> None:
        self._buffered_losses.append(self.update_weights())

    @property
    def has_buffered_losses(self) -> bool:
        return bool(self._buffered_losses)

    @property
    def are_losses_on_cpu(self) -> bool:
        return next(iter(self._buffered_losses[-1].values())).is_cpu

    def write_metrics(self, has_stop_signal: bool) -> bool:
        """Average the buffered losses over the processes, and log them. This waits for the GPU.

        Returns:
            Whether `has_stop_signal` is true in any process. The flag is sent in the same
            all-reduce as the losses.

        Raises:
            NonFiniteLossError: in every process, if a buffered value of any process is not finite.
        """
        names = list(self._buffered_losses[0])
        rows = [torch.stack(list(losses.values())).float() for losses in self._buffered_losses]
        self._buffered_losses.clear()
        # (steps, len(names) + 1). The last column is the stop flag.
        table = nn.functional.pad(torch.stack(rows), (0, 1), value=float(has_stop_signal))
        if self.is_distributed:
            torch.distributed.all_reduce(table)
            table /= comm.get_world_size()
        table = table.cpu()

        storage = get_event_storage()
        for iteration, row in enumerate(table, self.iter + 1 - len(table)):
            scalars = dict(zip(names, row.tolist(), strict=False))
            if not row.isfinite().all():
                raise NonFiniteLossError(iteration, scalars)
            total_loss = sum(value for name, value in scalars.items() if name.startswith("loss"))
            storage.put_scalars(total_loss=total_loss, **scalars)
        largest_group = max(self.optimizer.param_groups, key=lambda group: len(group["params"]))
        storage.put_scalar("lr", largest_group["lr"], smoothing_hint=False)
        return bool(table[-1, -1])

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's and scaler's state. Hyperparameters come from the config."""
        optimizer_state = self.optimizer.state_dict()
        return {
            "moments": optimizer_state["state"],
            "groups": [group["params"] for group in optimizer_state["param_groups"]],
            "scaler": self.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer_state = self.optimizer.state_dict()
        # Clone, because the checkpoint is memory-mapped and will be deleted as newer ones appear.
        optimizer_state["state"] = {
            index: {name: tensor.clone() for name, tensor in moments.items()}
            for index, moments in state["moments"].items()
        }
        self.optimizer.load_state_dict(optimizer_state)
        if state["scaler"]:
            self.grad_scaler.load_state_dict(state["scaler"])


class HDCStep(OptimizerStep):
    """HDC's step, with mixed precision, gradient accumulation, clipping and CUDA graphs.

    Args:
        extra_losses: computes further losses from the network's output and the batch.
        allow_cuda_graphs: False if `extra_losses` cannot be captured in a CUDA graph.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: HDC,
        data_loader: Iterable[Batch],
        optimizer: torch.optim.Optimizer,
        *,
        extra_losses: Callable[[Output, CollatedBatch], Losses],
        allow_cuda_graphs: bool,
    ) -> None:
        train_cfg = cfg.MODEL.HDC.TRAIN
        dtype_name = train_cfg.AMP_DTYPE if cfg.SOLVER.AMP.ENABLED else "float32"
        self.dtype = choose_dtype(dtype_name, model.device)
        grad_scaler = torch.GradScaler(model.device.type, enabled=self.dtype == torch.float16)
        super().__init__(optimizer, grad_scaler, is_distributed=comm.get_world_size() > 1)
        self.model = model
        self.data_loader = data_loader
        self.extra_losses = extra_losses
        self.seed = cfg.SEED
        self.num_micro_batches = train_cfg.ACCUMULATION
        self.max_gradient_norm = get_clip_value(cfg)
        self.parameters = get_optimized_parameters(optimizer)
        self.graphs = CudaGraphCache(
            model.supports_cuda_graphs
            and allow_cuda_graphs
            and not (self.is_distributed or train_cfg.RECOMPUTE)
        )
        self.compiled_blocks = compile_blocks(model.network) if train_cfg.COMPILE else None
        self.last_batch: Batch = []
        self._batch_iterator: Iterator[Batch] | None = None

    def create_ddp_model(self) -> None:
        """Wrap the model for data parallelism. Call this once before the first step."""
        # detectron2's default `device_ids` are invalid for a model on the CPU.
        device_ids = [torch.cuda.current_device()] if self.model.device.type == "cuda" else None
        self._ddp_model = create_ddp_model(
            self.model.train(), device_ids=device_ids, broadcast_buffers=False
        )

    def close_data_loader(self) -> None:
        """Terminate the loader's worker processes."""
        self._batch_iterator = None
        if isinstance(self.data_loader, Generator):
            self.data_loader.close()

    def update_weights(self) -> Losses:
        start_time = time.perf_counter()
        if self._batch_iterator is None:
            self._batch_iterator = iter(self.data_loader)
        self.last_batch = next(self._batch_iterator)
        get_event_storage().put_scalar("data_time", time.perf_counter() - start_time)

        device = self.model.device
        blocks = self.compiled_blocks
        with (
            fork_torch_rng(device, self.seed, self.iter, comm.get_rank()),
            blocks.activate(device) if blocks else contextlib.nullcontext(),
        ):
            losses = self._accumulate_gradients(self.last_batch)
        self.grad_scaler.unscale_(self.optimizer)
        gradient_norm = clip_gradient_norm(self.parameters, self.max_gradient_norm)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        # A CUDA graph accumulates into the gradient tensors in place, so they must stay allocated.
        self.optimizer.zero_grad(set_to_none=not self.graphs.enabled)
        if self.grad_scaler.is_enabled():
            # float16 gradients overflow occasionally by design, and the scaler skips that step.
            return losses
        return losses | {"gradient_norm": gradient_norm}

    def _accumulate_gradients(self, batch: Batch) -> Losses:
        label_fractions = self._compute_label_fractions(batch)
        micro_batch_size = len(batch) // self.num_micro_batches
        total_losses: Losses = {}
        for index in range(self.num_micro_batches):
            micro_batch = batch[index * micro_batch_size : (index + 1) * micro_batch_size]
            skip_sync = self.is_distributed and index < self.num_micro_batches - 1
            with self._ddp_model.no_sync() if skip_sync else contextlib.nullcontext():
                inputs = self.model.collate_inputs(micro_batch)
                if self.graphs.enabled:
                    inputs = prepare_graph_inputs(inputs)
                losses = self.graphs(self._run_forward_backward, inputs, label_fractions)
            if index == 0:
                total_losses = dict(losses)
            else:
                total_losses = {name: total_losses[name] + loss for name, loss in losses.items()}
        return total_losses

    def _run_forward_backward(self, inputs: CollatedBatch, label_fractions: Tensor) -> Losses:
        with precision(self.model.device, self.dtype):
            losses = self._ddp_model(inputs, label_fractions, self.extra_losses)
        losses = {name: loss / self.num_micro_batches for name, loss in losses.items()}
        self.grad_scaler.scale(sum(losses.values())).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _compute_label_fractions(self, batch: Batch) -> Tensor:
        """Return (2,): the fractions of target pixels and no-target samples over all processes."""
        sample_fractions = []
        for sample in batch:
            target_fraction = np.count_nonzero(sample["mask"].numpy()) / sample["mask"].numel()
            sample_fractions.append((target_fraction, not sample["categories"]))
        fractions = torch.tensor(np.mean(sample_fractions, axis=0)).float()
        fractions = copy_to_device(fractions, self.model.device)
        if self.is_distributed:
            torch.distributed.all_reduce(fractions)
        return fractions / comm.get_world_size()


def prepare_graph_inputs(batch: CollatedBatch) -> CollatedBatch:
    """Make `batch` share a CUDA graph with other batches. The losses do not change.

    A graph's key holds the tensors' shapes and all other values, so the strings are removed.
    """
    return pad_objects(batch, CUDA_GRAPH_OBJECT_MULTIPLE)._replace(expressions=())


def pad_objects(batch: CollatedBatch, multiple: int) -> CollatedBatch:
    """Pad each image's ground-truth objects to a `multiple`. The losses do not change."""
    if batch.truth is None or (objects := batch.truth.objects) is None:
        return batch
    padding = (0, -objects.classes.shape[1] % multiple)
    objects = objects._replace(
        masks=nn.functional.pad(objects.masks, (0, 0, 0, 0, *padding)),
        is_box=nn.functional.pad(objects.is_box, padding),
        classes=nn.functional.pad(objects.classes, padding),
        is_referred=nn.functional.pad(objects.is_referred, padding),
    )
    return batch._replace(truth=batch.truth._replace(objects=objects))
