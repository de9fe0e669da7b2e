"""Clipping for Hugging Face's `Trainer`."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._result import ClipResult
from .._zclip import ZClip
from ._adapter import HostedClipper, require

require("transformers", (5, 17), (6, 0))

from transformers import Trainer, TrainerCallback  # noqa: E402

__all__ = ["attach"]

_STATE_FILE = "fsdp_clip.pt"
# Trainer clips and measures before its callbacks run, so we stand in for these methods.
_METHODS = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "log",
)
_HIDING_BACKENDS = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def attach(
    trainer: Trainer, *, max_norm: float | Tensor | ZClip | None = None, **options: Any
) -> None:
    """Make `trainer` clip, skip bad steps, log and checkpoint through a `GradClipper`.

    Call it before `trainer.train()`, on every rank. `max_norm` defaults to
    `args.max_grad_norm`, where 0 only measures. `options` go to `GradClipper`.
    """
    _check(trainer)
    if max_norm is None:
        limit = trainer.args.max_grad_norm
        max_norm = limit if limit and limit > 0 else math.inf
    takeover = _Takeover(trainer, max_norm, options)
    for name in _METHODS:
        setattr(trainer, name, getattr(takeover, name))
    trainer.add_callback(takeover)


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
    if backend in _HIDING_BACKENDS or optimizer.endswith(("lomo", "layerwise")):
        raise ValueError(
            f"{backend if backend in _HIDING_BACKENDS else optimizer} keeps its gradients to "
            "itself, so fsdp_clip cannot clip them. Use its own clipping, or train with FSDP or "
            "DDP and an ordinary optimizer."
        )


class _Takeover(TrainerCallback):
    def __init__(
        self, trainer: Trainer, max_norm: float | Tensor | ZClip, options: dict[str, Any]
    ) -> None:
        self._trainer = trainer
        self._original = {name: getattr(trainer, name) for name in _METHODS}
        self._host = HostedClipper(max_norm, options)
        self._fresh = self._start = self._host.clipper.state_dict()
        self._result: ClipResult | None = None
        self._has_clipped = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._host.bind(self._trainer.model_wrapped)
        self._host.clipper.load_state_dict(self._start)
        self._start, self._result = self._fresh, None  # the next train() is a new run

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_clipped:
            raise RuntimeError(
                "This Trainer is about to step without having called _get_grad_norm, so "
                "fsdp_clip has not clipped. Use Trainer's own loop, or GradClipper in yours."
            )
        self._has_clipped = False

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Trainer calls `_get_grad_norm` next, whether or not it clips. One pass does both."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> Tensor:
        optimizer: Any = self._trainer.optimizer  # accelerate's wrapper; the scaler has the inner
        self._result = self._host.before_step(optimizer.optimizer, optimizer.scaler)
        self._has_clipped = True
        return self._result.total_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._result is not None and "grad_norm" in logs:  # and not in an evaluation's
            logs.update(self._result.metrics())
        self._original["log"](logs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._original["_save_optimizer_and_scheduler"](output_dir)
        if self._trainer.args.should_save:
            torch.save(self._host.clipper.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._original["_load_optimizer_and_scheduler"](checkpoint)
        if checkpoint is None:
            return
        path = Path(checkpoint, _STATE_FILE)
        if path.exists():
            self._start = torch.load(path, weights_only=True)
        else:
            warnings.warn(f"{path} is missing, so the clipper starts afresh.", stacklevel=2)
