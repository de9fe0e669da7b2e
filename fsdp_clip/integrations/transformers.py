"""Clipping for Hugging Face's `Trainer`, and for trainers built on it, such as TRL's."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_clip import GradClipper

from .._core.internals import HIDING_BACKENDS, local_of
from .._guard.options import MaxNorm
from ._adapter import HostedClipper, held_by, require_release

require_release("transformers", (4, 57), (6, 0))

from transformers import Trainer, TrainerCallback  # noqa: E402

__all__ = ["attach"]

# Trainer clips and measures before its callbacks run, so we stand in for these methods. Older
# releases lack the first two, and call accelerator.clip_grad_norm_ from their loop.
_HAS_CLIP_METHODS = hasattr(Trainer, "_get_grad_norm")
_METHODS = (
    *(("_clip_grad_norm", "_get_grad_norm") if _HAS_CLIP_METHODS else ()),
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "log",
    "train",
    "training_step",
)
_NOT_CLIPPED = (
    "This Trainer steps without having called _get_grad_norm, so fsdp_clip has not clipped. Use "
    "Trainer's own loop and optimizer step, or GradClipper in yours."
)


def attach(trainer: Trainer, *, max_norm: MaxNorm | None = None, **options: Any) -> _Takeover:
    """Make a `Trainer` clip, skip bad steps, log and checkpoint through a `GradClipper`.

    Call it before `trainer.train()`, on every rank.

    Args:
        trainer: The trainer.
        max_norm: As for `GradClipper`. It follows `args.max_grad_norm` by default, and 0 only
            measures.
        options: The other options of `GradClipper`.

    Returns:
        An object whose `clipper` is the `GradClipper`, which is built anew when training starts.
    """
    _check(trainer)
    takeover = _Takeover(trainer, max_norm, options)
    for name in _METHODS:
        setattr(trainer, name, getattr(takeover, name))
    trainer.add_callback(takeover)
    return takeover


def _check(trainer: Trainer) -> None:
    if missing := [name for name in _METHODS if not hasattr(trainer, name)]:
        raise TypeError(
            f"{type(trainer).__name__} has no {missing[0]}, so fsdp_clip cannot take over its "
            "clipping. Pass a transformers.Trainer of a supported release."
        )
    if any(isinstance(each, _Takeover) for each in trainer.callback_handler.callbacks):
        raise ValueError("fsdp_clip is already attached to this trainer. Call attach once.")
    backend = "DEEPSPEED" if trainer.args.deepspeed else trainer.accelerator.distributed_type.name
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if backend in HIDING_BACKENDS or optimizer.endswith(("lomo", "layerwise")):
        raise ValueError(
            f"{backend if backend in HIDING_BACKENDS else optimizer} keeps its gradients to "
            "itself, so fsdp_clip cannot clip them. Use its own clipping, or train with FSDP or "
            "DDP and an ordinary optimizer."
        )


class _Takeover(TrainerCallback):
    """Stands in for the trainer's `_METHODS`, and listens as one of its callbacks."""

    def __init__(self, trainer: Trainer, max_norm: MaxNorm, options: dict[str, Any]) -> None:
        self._trainer = trainer
        self._original = {name: getattr(trainer, name) for name in _METHODS}
        self._followed = self._trainers_limit() if max_norm is None else None
        self._host = HostedClipper(self._followed if max_norm is None else max_norm, options)
        self._checkpoint: str | None = None
        self._has_begun = self._has_clipped = self._has_backward = False

    @property
    def clipper(self) -> GradClipper:
        return self._host.clipper

    def _trainers_limit(self) -> float:
        limit = self._trainer.args.max_grad_norm
        return limit if limit and limit > 0 else math.inf

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, and raise if a subclass's own loop has stepped without our clip."""
        self._has_begun = self._has_clipped = self._has_backward = False
        with register_optimizer_step_pre_hook(self._before_any_step):
            output = self._original["train"](*args, **kwargs)
        if self._has_backward and not (self._has_begun and self._host.result):
            raise RuntimeError(_NOT_CLIPPED)
        return output

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._has_clipped:
            return
        trainer: Any = self._trainer
        ours = set(map(id, trainer.model.parameters()))
        held = (param for key, param in held_by([optimizer]).items() if key in ours)
        shards = (local_of(param.grad) for param in held if param.grad is not None)
        # To save or load an optimizer that has no state yet, torch steps it on zeros.
        if any(shard.to_dense().any() for shard in shards):
            raise RuntimeError(_NOT_CLIPPED)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer, self._has_begun = self._trainer, True
        model, is_leader = trainer.model_wrapped, trainer.is_world_process_zero()
        group = self._host.group_for([model], trainer.accelerator.num_processes)
        self._host.bind(model, is_leader, afresh=True, process_group=group)
        if self._checkpoint is not None:
            self._host.load(self._checkpoint)
        self._checkpoint, self._has_clipped = None, False  # the next train() is a new run
        if not _HAS_CLIP_METHODS:  # here, because a search for hyperparameters makes new ones
            trainer.accelerator.clip_grad_norm_ = self._clip_for_accelerator

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not (self._has_clipped or _HAS_CLIP_METHODS):  # max_grad_norm is 0
            self._clip()
        if not self._has_clipped:
            raise RuntimeError(_NOT_CLIPPED)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._has_clipped = False

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._has_clipped, self._has_backward = False, True
        loss = self._original["training_step"](*args, **kwargs)
        self._host.loss.add(loss)
        return loss

    def _clip(self) -> Tensor:
        if not self._has_begun:
            self.on_train_begin()
        # Only a change is followed, so that what the user has assigned to the clipper holds.
        if self._followed is not None and (limit := self._trainers_limit()) != self._followed:
            self.clipper.max_norm = self._followed = limit
        trainer = self._trainer  # its optimizer is Accelerate's wrapper, which brings the scaler
        result = self._host.before_step([trainer.optimizer], None, trainer.state.global_step + 1)
        self._has_clipped = True
        return result.total_norm

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Trainer calls `_get_grad_norm` next, whether or not it clips. One pass does both."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> Tensor:
        return self._clip()

    def _clip_for_accelerator(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        accelerator = self._trainer.accelerator
        if max_norm != self._trainer.args.max_grad_norm:  # the call is not Trainer's own
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        return self._clip()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # An evaluation's logs have neither key.
        if self._host.result is not None and ("grad_norm" in logs or "learning_rate" in logs):
            logs.update(self._host.metrics())
        self._original["log"](logs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._original["_save_optimizer_and_scheduler"](output_dir)
        if self._trainer.args.should_save:
            self._host.save(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._original["_load_optimizer_and_scheduler"](checkpoint)
        self._checkpoint = checkpoint
