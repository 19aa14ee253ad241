"""The training loop of HDC and the Venice re-ranker. It can stop and resume exactly at any step."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from detectron2.engine import HookBase, TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from hdc_venice.engine.checkpointer import Checkpoint, Checkpointer
from hdc_venice.engine.training.step import NonFiniteLossError, OptimizerStep
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.signals import StopRequested, collect_signals

logger = logging.getLogger(__name__)

# Losses on a GPU are read once in this many steps, as reading them makes the CPU wait for the GPU.
GPU_METRICS_PERIOD = 10


class CheckpointHook(HookBase):
    """Saves a checkpoint every `checkpoint_period` steps, and whenever training ends."""

    def after_step(self) -> None:
        trainer = self.trainer
        is_ending = trainer.is_stop_requested or trainer.has_converged
        if is_ending or trainer.is_due(trainer.checkpoint_period):
            trainer.save_checkpoint()


class StopOnSignalHook(HookBase):
    """Ends all processes after the same step, once any of them has received SIGTERM or SIGINT."""

    def after_step(self) -> None:
        trainer = self.trainer
        if not trainer.is_stop_requested:
            return
        if trainer.is_distributed:
            comm.synchronize()  # The main process must finish writing the checkpoint.
        message = f"Stopped after step {trainer.iter + 1}. Go on with --resume."
        if trainer.received_signals:
            raise StopRequested(message, trainer.received_signals[0])
        raise StopRequested(message)  # Another process received the signal.


class ResumableTrainer(TrainerBase):
    """A trainer whose resumed runs equal uninterrupted ones. A subclass sets the attributes below.

    Attributes:
        _trainer: the `OptimizerStep` that `run_step` delegates to.
        checkpoint_period: the number of steps between checkpoints.
        has_converged: a hook sets this to end training after the current step.
    """

    iter: int
    _trainer: OptimizerStep
    checkpointer: Checkpointer
    checkpoint_period: int

    has_converged = False
    is_stop_requested = False  # Whether any process had a stop signal at the last `write_metrics`.
    received_signals: Sequence[int] = ()  # The stop signals of this process.
    _pending_hook_name = ""  # The class name of the hook that is inside `checkpoint_on_stop`.

    @property
    def is_distributed(self) -> bool:
        return self._trainer.is_distributed

    def prepare_training(self) -> None:
        """Called once before the loop, unless the run has already finished."""

    def describe_step(self, iteration: int) -> str:
        """Return the words that identify `iteration` in an error message."""
        return f"step {iteration}"

    def is_due(self, period: int) -> bool:
        """Return whether the current step completes a `period` or is the last one."""
        num_steps = self.iter + 1
        return num_steps == self.max_iter or (period > 0 and num_steps % period == 0)

    def resume_from(self, checkpoint: Checkpoint) -> None:
        self.checkpointer.restore(checkpoint)
        self.start_iter = self.iter + 1

    def save_checkpoint(self) -> None:
        self.checkpointer.save(f"model_{self.iter:07}", iteration=self.iter)

    def train(self) -> None:
        """Take the remaining steps."""
        if not (self._pending_hook_name or self._has_steps_left()):
            return
        self.prepare_training()
        self._rerun_pending_hook()
        if not self._has_steps_left():
            return
        # Registered last, so that a checkpoint holds every other hook's state of the same step.
        self.register_hooks([CheckpointHook(), StopOnSignalHook()])
        with collect_signals(self._save_if_hook_pending) as self.received_signals:
            if self.is_distributed:
                comm.synchronize()  # From here on, all processes handle signals and stop together.
            self._run_loop()

    def _run_loop(self) -> None:
        """Run the loop of `TrainerBase.train`, which itself has no way to end early."""
        logger.info(f"Starting training from iteration {self.start_iter}")
        self.iter = self.start_iter
        with EventStorage(self.start_iter) as self.storage:
            try:
                self.before_train()
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    if self.has_converged:
                        break
                    self.iter += 1
            except Exception:
                logger.exception("Exception during training:")
                raise
            finally:
                self.after_train()

    def run_step(self) -> None:
        self._trainer.iter = self.iter
        self._trainer.run_step()
        if (
            self._trainer.are_losses_on_cpu
            or self.is_due(self.checkpoint_period)
            or self.is_due(GPU_METRICS_PERIOD)
            or self._poll_stop_signals()
        ):
            self.write_metrics()

    def write_metrics(self) -> None:
        """Log the buffered losses, raise if one is not finite, and update `is_stop_requested`."""
        if not self._trainer.has_buffered_losses:
            return
        try:
            self.is_stop_requested = self._trainer.write_metrics(bool(self.received_signals))
        except NonFiniteLossError as error:
            raise InputError(
                f"training is no longer finite at {self.describe_step(error.iteration)}: "
                f"{error.scalars}. No checkpoint holds this step. Check those samples, or lower "
                "the learning rate"
            ) from error

    @contextlib.contextmanager
    def checkpoint_on_stop(self, hook: HookBase) -> Iterator[None]:
        """Save a checkpoint as soon as a stop signal arrives, without waiting for the block.

        torchrun sends SIGKILL 30 seconds after SIGTERM, and a validation can take longer. The
        block must change no training state. A run that resumes from this checkpoint first calls
        `hook.after_step` again.
        """
        self._pending_hook_name = type(hook).__qualname__
        if self.received_signals:
            self.save_checkpoint()
        try:
            yield
        finally:
            self._pending_hook_name = ""

    def state_dict(self) -> dict[str, Any]:
        # Not `super()`: on detectron2's main branch, `DefaultTrainer` nests the step's state under
        # "_trainer", and checkpoints must have one layout for both versions.
        return {
            **TrainerBase.state_dict(self),
            "has_converged": self.has_converged,
            "pending_hook": self._pending_hook_name,
            **self._trainer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["groups"] != self._trainer.state_dict()["groups"]:
            raise InputError(
                f"{self.checkpointer.directory}: its run trained other groups of weights than this "
                "config does. Resume with its config.yaml, or set another OUTPUT_DIR"
            )
        TrainerBase.load_state_dict(self, state)
        self.has_converged = state["has_converged"]
        self._pending_hook_name = state["pending_hook"]
        self._trainer.load_state_dict(state)

    def _has_steps_left(self) -> bool:
        return self.start_iter < self.max_iter and not self.has_converged

    def _poll_stop_signals(self) -> bool:
        """Return whether any process has a stop signal. This uses Gloo, so no GPU synchronizes."""
        has_signal = bool(self.received_signals)
        return any(comm.all_gather(has_signal)) if self.is_distributed else has_signal

    def _save_if_hook_pending(self) -> None:
        if self._pending_hook_name:
            self.save_checkpoint()

    def _rerun_pending_hook(self) -> None:
        hook_name = self._pending_hook_name
        self._pending_hook_name = ""
        for hook in self._hooks:
            if type(hook).__qualname__ == hook_name:
                with EventStorage(self.iter) as self.storage:
                    hook.after_step()
                self.save_checkpoint()
