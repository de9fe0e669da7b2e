"""Clipping for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_clip import GradClipper

from .._core.internals import replaced_attribute
from .._core.model import shown_parameters
from .._guard import gate
from .._guard.options import MaxNorm
from ._adapter import HostedClipper, held_by, require_release, set_aside

__all__ = ["GradClipCallback"]

_SUPPORTED = (2, 6), (3, 0)
_LOG_KEY = "fsdp_clip_log"
_HOOK = "clip_gradients"  # Lightning files each metric under a hook, and ours under this one


def _callback_classes() -> tuple[type, ...]:
    """Each package's `Trainer` takes only its own `Callback`, so ours derives from both."""
    packages, missing = [], None
    try:
        require_release("lightning", *_SUPPORTED)
        packages.append("lightning.pytorch")
    except ModuleNotFoundError as error:
        missing = error
    try:
        require_release("pytorch_lightning", *_SUPPORTED)
        packages.append("pytorch_lightning")
    except ImportError as error:
        if missing:
            raise (missing if isinstance(error, ModuleNotFoundError) else error) from None
    return tuple(importlib.import_module(package).Callback for package in packages)


class GradClipCallback(*_callback_classes()):  # type: ignore[misc]
    """Clips by norm, skips bad steps, logs and checkpoints, through a `GradClipper`.

    Use it in place of `gradient_clip_val`. Like that, it measures the gradients that the optimizer
    holds, after the module's `on_before_optimizer_step`.

    Args:
        max_norm: As for `GradClipper`, but 0 only measures.
        options: The other options of `GradClipper`.
    """

    def __init__(self, max_norm: MaxNorm, **options: Any) -> None:
        self._host = HostedClipper(max_norm, options)
        self._has_gradients = False

    @property
    def clipper(self) -> GradClipper:
        """The `GradClipper`. It is built anew, from the wrapped model, when training starts."""
        return self._host.clipper

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError(
                "GradClipCallback and gradient_clip_val would both clip. Remove "
                "gradient_clip_val from the Trainer."
            )
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
            raise ValueError(
                f"{type(trainer.strategy).__name__} reduces its gradients out of sight, so "
                "GradClipCallback cannot clip them. Use gradient_clip_val with this strategy."
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) > 1:
            raise ValueError(
                "GradClipCallback guards one optimizer, as it cannot tell which of several step "
                "together. Call GradClipper.step in your training_step instead."
            )
        for optimizer in trainer.optimizers:
            gate.install(optimizer)
            with contextlib.suppress(AttributeError):  # a wrapper that takes no hooks
                optimizer.register_step_post_hook(self._after_update)
        group = self._host.group_for([trainer.model], trainer.world_size)
        self._host.bind(trainer.model, trainer.is_global_zero, process_group=group)
        # Later, fully_shard may show copies in their place.
        self._first_parameters: list[Tensor] = list(trainer.model.parameters())

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        # Under a loss scaler, Lightning takes no step if a window's last batch returns None.
        if pl_module.automatic_optimization and _scaler_of(trainer) is not None:
            self._has_gradients = False

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._host.loss.close()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._host.loss.add(loss)  # it carries the loss scale

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._has_gradients = True

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        """Arrange to guard the step after the module's own hook and Lightning's clip."""
        if not self._has_gradients:  # training_step returned None
            return
        plugin = trainer.precision_plugin

        def clip(*args: Any, **kwargs: Any) -> None:
            del plugin._clip_gradients
            plugin._clip_gradients(*args, **kwargs)
            self._guard(trainer, pl_module, optimizer)

        plugin._clip_gradients = clip

    def _after_update(self, *_: object) -> None:
        if self._has_gradients:
            raise RuntimeError(
                "The optimizer has stepped past Lightning's hooks, so fsdp_clip has not clipped. "
                "Step the wrapper that self.optimizers() returns, or call GradClipper.step."
            )

    def _guard(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._has_gradients = False
        # Nobody zeroes the gradients that the optimizer does not hold, so they grow without end.
        held = held_by([optimizer])
        params = shown_parameters(trainer.model) + self._first_parameters
        scaler = _scaler_of(trainer)
        loss_scale = None if scaler is None else lambda loss: scaler.scale(torch.ones_like(loss))
        with set_aside(param for param in params if id(param) not in held and param.is_leaf):
            self._host.before_step([optimizer], scaler, trainer.global_step + 1, loss_scale)
        is_logged = trainer._logger_connector.should_update_logs
        _log(self._host.metrics(is_logged), trainer._results, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_LOG_KEY] = self._host.log_state()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _LOG_KEY in checkpoint:
            self._host.load_log_state(checkpoint[_LOG_KEY])

    def state_dict(self) -> dict[str, Any]:
        return self._host.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._host.load_state_dict(state_dict)


def _log(metrics: dict[str, float], results: Any, pl_module: Any) -> None:
    """Log the step's metrics. `results` is the trainer's table of those that are logged."""
    for logged in results.values():
        if logged.meta.fx != _HOOK:  # the module's own keep their names
            metrics.pop(logged.meta.name, None)
    # Lightning would upload each Python number to the GPU, with a sync. Tensors stay put.
    tensors = torch.tensor(list(metrics.values()), device="cpu").unbind()
    values = dict(zip(metrics, tensors, strict=True))
    # `log` takes 0.4 ms a metric. So only new ones go through it.
    for key, logged in results.items():
        if logged.meta.name in values:
            results.update_metrics(key, values.pop(logged.meta.name), batch_size=1)
    with replaced_attribute(pl_module, "_current_fx_name", _HOOK):
        pl_module.log_dict(values)


def _scaler_of(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
