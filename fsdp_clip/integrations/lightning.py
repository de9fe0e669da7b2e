"""Clipping for Lightning's `Trainer`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._zclip import ZClip
from ._adapter import HostedClipper, require

require("lightning", (2, 6), (3, 0))

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402
from lightning.pytorch.strategies import DeepSpeedStrategy, XLAStrategy  # noqa: E402

__all__ = ["GradClipCallback"]


class GradClipCallback(Callback):
    """Clips by norm, skips bad steps, logs and checkpoints, through a `GradClipper`.

    Use it in place of `gradient_clip_val`. `options` go to `GradClipper`.
    """

    def __init__(self, max_norm: float | Tensor | ZClip, **options: Any) -> None:
        self._host = HostedClipper(max_norm, options)
        self._has_gradients = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError(
                "GradClipCallback and gradient_clip_val would both clip. Remove "
                "gradient_clip_val from the Trainer."
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy | XLAStrategy):
            raise ValueError(
                f"{type(trainer.strategy).__name__} reduces its gradients out of sight, so "
                "GradClipCallback cannot clip them. Use gradient_clip_val with this strategy."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) > 1:
            raise ValueError(
                "GradClipCallback guards one optimizer, as it cannot tell which of several step "
                "together. Call GradClipper.step in your training_step instead."
            )
        assert trainer.model is not None
        self._host.bind(trainer.model)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_gradients = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not self._has_gradients:  # training_step returned None
            return
        self._has_gradients = False
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        metrics = self._host.before_step(optimizer, scaler).metrics()
        pl_module.log_dict(metrics, on_step=True, on_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        return self._host.clipper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._host.clipper.load_state_dict(state_dict)
