"""The guarded step for OLMo-core's `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fsdp_clip import ClipResult, GradClipper

from .._core.arguments import parameters_in
from .._core.internals import local_of, replaced_attribute
from .._guard.options import ASSIGNABLE, CommonOptions
from ._adapter import require_release
from ._pretraining import UnsyncedClipper, options_in

require_release("ai2-olmo-core", (3, 0), (4, 0), version_at="olmo_core.version:VERSION")

from olmo_core.optim import SkipStepOptimizer  # noqa: E402
from olmo_core.train import ReduceType, common, train_module  # noqa: E402
from olmo_core.train.callbacks import Callback  # noqa: E402
from olmo_core.utils import cuda_sync_debug_mode  # noqa: E402

__all__ = ["GradClipCallback"]

_SKIPPED, _TRUE_LOSS = "optim/step skipped", "clip/true loss"
_Pipeline = train_module.TransformerPipelineTrainModule
_MODULES = train_module.TransformerTrainModule, _Pipeline, train_module.BasicTrainModule


@dataclass
class GradClipCallback(CommonOptions, Callback):
    """Clips, skips bad steps, logs and checkpoints, through a `GradClipper`.

    It takes the place of the train module's own clip, whose `max_grad_norm` is the default for
    `max_norm`. The other fields are the options of `GradClipper`.
    """

    # Before OLMo-core's own, so that none of them sees a stand-in for a loss.
    priority: ClassVar[int] = 10

    max_norm: Any = None

    def __post_init__(self) -> None:
        self._build_host(1.0)  # which checks the options

    def _build_host(self, default: float | None) -> None:
        max_norm = default if self.max_norm is None else self.max_norm
        self._host = UnsyncedClipper(math.inf if max_norm is None else max_norm, options_in(self))
        self._built_with = {name: getattr(self.clipper, name) for name in ASSIGNABLE}

    @property
    def clipper(self) -> GradClipper:
        """The `GradClipper`. It is built anew, from the fields and the model, with the trainer."""
        return self._host.clipper

    def post_attach(self) -> None:
        module = self.trainer.train_module
        if not isinstance(module, _MODULES):
            raise ValueError(
                f"{type(module).__name__} keeps its gradients or its step to itself, so "
                "GradClipCallback cannot guard it. Remove the callback, and use its own clip."
            )
        if sum(isinstance(each, GradClipCallback) for each in self.trainer.callbacks.values()) > 1:
            raise ValueError("Two GradClipCallbacks would both clip. Remove one of them.")
        # The fields may have changed since, and so may the clipper.
        early, built_with = self.clipper, self._built_with
        self._build_host(module.max_grad_norm)
        for name in ASSIGNABLE:
            if (value := getattr(early, name)) is not built_with.get(name):
                setattr(self.clipper, name, value)
        if isinstance(module, _Pipeline):
            self._host.bind_to_world(module.model_parts, module.pp_mesh)
            self._optimizers = module.optimizers
        else:
            self._host.bind_to_world(module.model, None)
            self._optimizers = [module.optim]
        self._stand_ins = contextlib.ExitStack()
        self._last_accepted: dict[str, Tensor] = {}
        self._has_accepted = self._is_loaded = False
        self._hidden: dict[str, float] = {}  # metrics, until the other callbacks have judged theirs
        self._due_step = self._done_step = 0

    def pre_optim_step(self) -> None:
        """Switch the train module's clip off, and make its last optimizer take the guarded step.

        The module sets the learning rates in between, so the step cannot be taken here.
        """
        module, (*others, last) = self.trainer.train_module, self._optimizers
        self._due_step = self.step
        self._stand_ins.enter_context(replaced_attribute(module, "max_grad_norm", None))
        for optimizer in others:
            self._stand_ins.enter_context(replaced_attribute(optimizer, "step", lambda: None))
        self._stand_ins.enter_context(replaced_attribute(last, "step", self._guarded_step))

    def on_error(self, exc: BaseException) -> None:
        self._stand_ins.close()

    def _guarded_step(self) -> None:
        self._stand_ins.close()
        trainer = self.trainer
        loss = trainer.get_metric(common.TRAIN_CE_LOSS_METRIC)  # only a last stage may have one
        skip = False if loss is None else ~loss.isfinite()
        true_loss = None if loss is None else loss.clone()
        if loss is not None:
            trainer.record_metric(_TRUE_LOSS, true_loss, ReduceType.mean)
            loss.nan_to_num_(0, 0, 0)  # or the trainer would end the run when it logs this step
        self._host.begin(self.step)
        arguments = self._host.arguments(self._optimizers, true_loss)
        if isinstance(self._optimizers[0], SkipStepOptimizer):
            result = self.clipper.clip_(skip=skip, **arguments)
            self._step_skipping_optimizers(result)  # the module records their flag
        else:
            result = self.clipper.step(self._optimizers, skip=skip, **arguments)
            trainer.record_metric(_SKIPPED, result.skipped)
        trainer.record_metric(common.OPTIM_GRAD_NORM_METRIC, result.total_norm)
        self._host.end(result)
        self._done_step = self.step

    def _step_skipping_optimizers(self, result: ClipResult) -> None:
        """Step OLMo-core's `SkipStepOptimizer`s, which skip by multiplying their update by 0.

        A NaN survives that, so skipped gradients are zeroed. They also judge each step by the
        losses and norms before it, and one NaN among those would skip all steps until it is
        forgotten. So a skipped step repeats the last accepted one there. Until there is one, it
        leaves nothing, which takes a host sync.
        """
        skipped = result.skipped
        if not self._has_accepted:
            with cuda_sync_debug_mode(0):
                self._has_accepted = not skipped
        has_limit = self.max_norm is not None or self.trainer.train_module.max_grad_norm is not None
        norm = self._unless_skipped("norm", result.total_norm, skipped)
        for optimizer in self._optimizers:
            if has_limit:  # without one, the module gives it no norm either
                optimizer.latest_grad_norm = norm
            if (loss := optimizer.latest_loss) is not None:
                loss.copy_(self._unless_skipped("loss", loss, skipped))
            for param in parameters_in([optimizer]):
                if param.grad is not None:
                    local_of(param.grad).masked_fill_(skipped, 0)
            factor = functools.partial(_factor, optimizer.get_step_factor, skipped)
            with replaced_attribute(optimizer, "get_step_factor", factor):
                optimizer.step()
            if not self._has_accepted:
                optimizer._losses.clear()
                optimizer._grad_norms.clear()

    def _unless_skipped(self, name: str, value: Tensor, skipped: Tensor) -> Tensor:
        """`value`, or else that of the last step that was accepted."""
        self._last_accepted[name] = torch.where(skipped, self._last_accepted.get(name, 0), value)
        return self._last_accepted[name]

    def post_train_batch(self) -> None:
        """Record our metrics. They cost a host sync, so only where the trainer has one anyway."""
        trainer = self.trainer
        if self._done_step != self._due_step:
            raise RuntimeError(
                f"{type(trainer.train_module).__name__}.optim_step did not call its optimizer's "
                "step, so GradClipCallback could not clip. Call it there, or remove the callback."
            )
        is_due = self.step % trainer.metrics_collect_interval == 0 or self.step == trainer.max_steps
        if is_due and self._done_step == self.step:  # `steps_to_skip` leaves some out
            with cuda_sync_debug_mode(0):
                metrics = self._host.metrics()
            for name, value in metrics.items():
                trainer.record_metric(name, value)

    def pre_log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Give a skipped step its true loss back, now that the trainer has checked the loss.

        A NaN would blind a callback that keeps a window of losses, so only the loggers get that.
        """
        loss, self._hidden = metrics.pop(_TRUE_LOSS, None), {}
        if not metrics.get(_SKIPPED):
            return
        if loss is not None:
            metrics[common.TRAIN_CE_LOSS_METRIC] = loss
            metrics.pop(common.TRAIN_PPL_METRIC, None)
            if loss < 10:  # the trainer's own bound
                metrics[common.TRAIN_PPL_METRIC] = math.exp(loss)
        for name in (common.TRAIN_CE_LOSS_METRIC, common.OPTIM_GRAD_NORM_METRIC):
            if not math.isfinite(metrics.get(name, 0)):
                self._hidden[name] = metrics.pop(name)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        metrics.update(self._hidden)

    def state_dict(self) -> dict[str, Any]:
        return self._host.whole_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._host.load_whole_state(state_dict)
        self._is_loaded = True

    def post_checkpoint_loaded(self, path: Any) -> None:
        if self.step and not self._is_loaded:  # a run that starts from weights alone is at step 0
            self._host.warn_of_fresh_start()


@torch.compiler.disable  # as OLMo-core's own is, for optimizers that are compiled
def _factor(own: Callable[[], Tensor], skipped: Tensor) -> Tensor:
    return own() * ~skipped
