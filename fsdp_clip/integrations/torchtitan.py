"""The guarded step for torchtitan, and a clipper that only clips."""

from __future__ import annotations

import copy
import io
import os
from dataclasses import dataclass, fields
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_clip import ClipResult, GradClipper, Rule

from .._guard.optimizers import is_of_torchft
from .._guard.options import CommonOptions, MaxNorm
from ._adapter import require_release
from ._pretraining import (
    REPORTING_OPTIONS,
    WATCHING_OPTIONS,
    UnsyncedClipper,
    options_in,
    whole_job,
)
from ._stored_count import StoredCount

require_release("torchtitan", (0, 4), (0, 6))

from torchtitan.components.optim import optim  # noqa: E402

__all__ = ["GradientClipper", "GuardedOptim"]

# The field that captures the update in a graph. Release 0.5 has renamed it.
_GRAPH = "enable_cuda_graph"
if not hasattr(optim.Optim.Config, _GRAPH):
    _GRAPH = "enable_accelerator_graph"


class GuardedOptim(optim.Optim):
    """Clips, skips bad steps, logs and checkpoints, through a `GradClipper`.

    Use as `config.optim = GuardedOptim.Config(optimizer=..., max_norm=1.0, track="layers")`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CommonOptions, optim.Optim.Config):
        """The fields of `Optim.Config`, and the options of `GradClipper`."""

        max_norm: MaxNorm = 1.0

        def __post_init__(self) -> None:
            UnsyncedClipper(self.max_norm, options_in(self))  # which checks them
            if type(self.gradient_clipper) is not optim.GradientClipper.Config:
                raise ValueError(
                    "GuardedOptim does the clipping, so gradient_clipper would never run. Leave "
                    "it out, and give norm_type to GuardedOptim.Config."
                )
            if is_of_torchft(self.optimizer):
                raise ValueError(
                    "Under TorchFT, a step that GuardedOptim skips would lack this replica's vote. "
                    "Use TorchFTOptim, with gradient_clipper=GradientClipper.Config()."
                )
            if getattr(self, _GRAPH) and (causes := _causes_of_a_sync(self)):
                raise ValueError(
                    f"{_GRAPH} cannot capture the host sync of {' and '.join(causes)}. "
                    "Turn it off, or use fused optimizers and leave such options out."
                )

        def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
            """An earlier release's pickle lacks some options, and a slot has no default."""
            defaults = {field.name: field.default for field in fields(CommonOptions)}
            attributes, slots = state
            for name, value in (defaults | (attributes or {}) | slots).items():
                setattr(self, name, value)

        def to_dict(self) -> dict[str, Any]:
            """As torchtitan's, which would drop the name of a rule, and complain of a path."""
            shown = copy.copy(self)
            for name in ("max_norm", "skip_above", "skip_loss_above", "incident_log"):
                if isinstance(value := getattr(self, name), (Rule, os.PathLike)):
                    setattr(shown, name, str(value))
            return optim.Optim.Config.to_dict(shown)

    def __init__(self, config: Config, *, model_parts: list[nn.Module], **others: Any) -> None:
        super().__init__(config, model_parts=model_parts, **others)
        self._host = UnsyncedClipper(config.max_norm, options_in(config))
        self._host.bind_to_world(model_parts, self.parallelism_context.get_optional_mesh("pp"))
        self._extras = _SchedulerExtras(self.lr_schedulers, self._host)
        self._result: ClipResult  # each replay of a CUDA graph writes to its tensors
        modules = (module for part in model_parts for module in part.modules())
        self._qk_clipped: list[Any] = [m for m in modules if hasattr(m, "max_attention_logits_H")]

    @property
    def clipper(self) -> GradClipper:
        return self._host.clipper

    def step(self, loss: Tensor, *, current_step: int) -> Tensor:
        self._host.begin(current_step)
        norm = super().step(loss, current_step=current_step)
        self._host.end(self._result)
        self._extras.complete_metrics()
        return norm

    def _update(self, loss: Tensor) -> Tensor:
        """The guarded step. This is what torchtitan captures in a graph."""
        # QK clipping scales weights by these after every step, also after one that is skipped.
        for attention in self._qk_clipped:
            for logits in attention.max_attention_logits_H:
                logits.nan_to_num_(0, 0)
        has_loss = self.pp_has_last_stage or not self.parallelism_context.pp_enabled
        arguments = self._host.arguments(self.optimizers, loss if has_loss else None)
        # torchtitan divides by the tokens of all ranks, so the loss that it logs is their sum.
        mesh = self.parallelism_context.get_optional_mesh("loss")
        if mesh is not None and arguments["loss"] is not None:
            arguments["loss"] *= mesh.size()
        skip = ~loss.isfinite().all()
        self._result = self.clipper.step(self.optimizers, skip=skip, **arguments)
        return self._result.total_norm


def _causes_of_a_sync(config: GuardedOptim.Config) -> list[str]:
    causes = [name for name in (*REPORTING_OPTIONS, *WATCHING_OPTIONS) if getattr(config, name)]
    if not all(getattr(each, "fused", False) for each in config.optimizer.optimizers):
        causes.append("an optimizer that is not fused")
    return causes


class _SchedulerExtras:
    """Adds the clipper's metrics and state to those of the learning-rate schedulers.

    They are the one part of an `Optim` that torchtitan both logs and saves.
    """

    def __init__(self, schedulers: Any, host: UnsyncedClipper) -> None:
        self._host = host
        self._metrics: dict[str, float] | None = None
        self._own_metrics, schedulers.get_metrics = schedulers.get_metrics, self._get_metrics
        self._own_state, schedulers.state_dict = schedulers.state_dict, self._state_dict
        self._own_load, schedulers.load_state_dict = schedulers.load_state_dict, self._load

    def _get_metrics(self) -> dict[str, float]:
        """The schedulers' metrics. The trainer asks for them before a step, and logs them after."""
        metrics = self._metrics = self._own_metrics()
        return metrics

    def complete_metrics(self) -> None:
        if self._metrics is not None:
            self._metrics.update(self._host.metrics())
            self._metrics = None

    def _state_dict(self) -> dict[str, Any]:
        state, stored = self._own_state(), io.BytesIO()
        torch.save(self._host.whole_state(), stored)
        count = StoredCount(state["last_epoch"])
        count.clipper = stored.getvalue()
        return {**state, "last_epoch": count}

    def _load(self, state: dict[str, Any]) -> None:
        count = state["last_epoch"]
        if hasattr(count, "clipper"):
            self._host.load_whole_state(torch.load(io.BytesIO(count.clipper), weights_only=True))
        else:
            self._host.warn_of_fresh_start()
        self._own_load({**state, "last_epoch": int(count)})


class GradientClipper(optim.GradientClipper):
    """Only clips, in one all-reduce for any parallelism.

    Use as `Optim.Config(gradient_clipper=GradientClipper.Config())`. A non-finite norm is returned
    with the gradients as they were, and torchtitan decides what follows.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(optim.GradientClipper.Config):
        norm_type: float = 2.0
        """The order of the norm."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._parameters: list[nn.Parameter] = []
        self._clipper: GradClipper | None = None

    def clip_grad_norm_(
        self, parameters: list[nn.Parameter], max_norm: float, *, parallelism_context: Any
    ) -> Tensor:
        same = len(parameters) == len(self._parameters) and all(
            map(is_, parameters, self._parameters)
        )
        if self._clipper is None or not same:
            stages = parallelism_context.get_optional_mesh("pp")
            self._parameters = list(parameters)
            self._clipper = GradClipper(
                parameters,
                max_norm,
                self.config.norm_type,
                pp_mesh=stages,
                process_group=whole_job(stages),
                max_consecutive_skips=None,
            )
        self._clipper.max_norm = max_norm
        return self._clipper.clip_().total_norm
