"""What the adapters share. Stored pickles name `HostedClipper` in this file."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import pkgutil
import re
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_clip import AdaGC, ClipResult, GradClipper, Incident

from .._core.arguments import parameters_in
from .._core.internals import DTensor, local_of
from .._core.wrappers import kind_of
from .._core.wrappers.fsdp1 import FSDP1
from .._core.wrappers.fully_shard import FullyShard
from .._guard.options import ASSIGNABLE, MaxNorm, prepared_log
from .._reports import FromTrainer

LossFactor = Callable[[Tensor], float | Tensor]  # it gets the loss, for its device
STATE_FILE = "fsdp_clip.pt"
_logger = logging.getLogger("fsdp_clip")


class HostedClipper:
    """A `GradClipper` in a framework that wraps the model late and steps the optimizer itself.

    Until `bind`, `clipper` has no parameters. It checks the options, and keeps what is assigned.
    """

    def __init__(self, max_norm: MaxNorm, options: Mapping[str, Any]) -> None:
        if type(max_norm) in (int, float) and max_norm == 0:  # as in Trainer and Lightning
            max_norm = math.inf
        self.options = dict(options)
        self.is_leader = False  # this rank logs the incidents
        self.result: ClipResult | None = None
        self.incident: Incident | None = None  # of the last step, if it was skipped
        self.loss = StepLoss()
        self._step: int | None = None
        self._largest: Tensor | float = -math.inf
        self._last_skip_step: Tensor | int = 0
        self._state: Mapping[str, Any] | None = None  # one that has to wait for the real groups
        self._groups_unknown = options.get("clip_by") is not None or isinstance(max_norm, AdaGC)

        checked = {k: v for k, v in options.items() if k not in ("pp_mesh", "process_group")}
        if isinstance(options.get("track"), Mapping):
            # A generator of parameters can be read only once, and the model may be bound again.
            self.options["track"], checked["track"] = _listed(options["track"]), None
        if isinstance(clip_by := options.get("clip_by"), Mapping):
            self.options["clip_by"] = _listed(clip_by)
        is_misspelt = isinstance(clip_by, str) and clip_by not in ("parameters", "layers")
        if self._groups_unknown and not is_misspelt:
            labels = max_norm if isinstance(max_norm, Mapping) else ["all"]
            checked["clip_by"] = {label: [] for label in labels}
        self.clipper = GradClipper([], max_norm, **checked)
        if options.get("incident_log") is not None:  # the working directory may change till `bind`
            self.options["incident_log"] = prepared_log(options["incident_log"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loss"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" in state:  # as the first release pickled it
            HostedClipper.__init__(self, state["clipper"].max_norm, state.pop("_options"))
        vars(self).update(state, loss=StepLoss())

    def bind(self, model: Any, is_leader: bool, afresh: bool = False, **changes: Any) -> None:
        """Build the real clipper, once the model is wrapped. Every rank must call this.

        Args:
            is_leader: This rank logs the incidents.
            afresh: Drop the state so far, as a new run begins.
            changes: Options that the adapter overrides.
        """
        state = None if afresh else self.state_dict()
        self.clipper, self.is_leader = self.build(model, changes), is_leader
        self.result, self._groups_unknown, self._state = None, False, None
        if state:
            self.clipper.load_state_dict(state)
        if afresh:
            self._largest, self._last_skip_step = -math.inf, 0

    def group_for(self, models: Iterable[nn.Module], ranks: int) -> Any:
        """The `process_group` for a trainer in which `ranks` ranks all hold `models`.

        Shards may lie along axes that their meshes lack. DDP has a group of all ranks itself, and
        without a `process_group` it can go on under `Join`.
        """
        if (given := self.options.get("process_group")) is not None:
            return given
        is_the_world = dist.is_initialized() and dist.get_world_size() == ranks > 1
        return dist.group.WORLD if is_the_world and any(map(_is_sharded, models)) else None

    def build(self, model: Any, changes: Mapping[str, Any]) -> GradClipper:
        """A new clipper, with the options and whatever has been assigned to `clipper`."""
        on_skip = self._on_skip if self.reports_incidents else None
        options = {**self.assigned_options(), **changes, "on_skip": on_skip}
        return GradClipper(model, self.clipper.max_norm, **options)

    @property
    def reports_incidents(self) -> bool:
        """Whether each skip is reported at once. That takes `before_step`'s host sync."""
        return True

    def assigned_options(self) -> dict[str, Any]:
        """The options but `max_norm`, with whatever has been assigned to `clipper` since."""
        names = set(ASSIGNABLE) - {"max_norm"}
        return self.options | {name: getattr(self.clipper, name) for name in names}

    def before_step(
        self,
        optimizers: list[Any],
        scaler: Any,
        step: int | None,
        loss_factor: LossFactor | None = None,
    ) -> ClipResult:
        self.begin(step)
        arguments = self._arguments(optimizers, self.loss.close(), loss_factor)
        result = self._clipper_of_step().before_step(optimizers, scaler, **arguments)
        self.end(result)
        return result

    def begin(self, step: int | None) -> None:
        """Start a step. `step` is the framework's number for it, from 1."""
        self._step, self.incident = step, None

    def end(self, result: ClipResult) -> None:
        """Keep what the next log needs of this step. This costs no host sync."""
        self.result = result
        finite = result.total_norm.nan_to_num(-math.inf, -math.inf)
        self._largest = finite.clamp(min=self._largest)

    def arguments(self, optimizers: Iterable[Any], loss: Tensor | None) -> dict[str, Any]:
        """Those of a step whose loss the trainer has added up itself. Call `begin` first."""
        return self._arguments(optimizers, [] if loss is None else [loss], None)

    def _arguments(
        self, optimizers: Iterable[Any], losses: list[Tensor], loss_factor: LossFactor | None
    ) -> dict[str, Any]:
        """The step's number, loss and context. The loss is added up only if someone needs it.

        Args:
            loss_factor: Tells by what the sum of `losses` is too large.
        """

        def loss() -> Tensor:
            total = torch.stack([local_of(each).float().sum() for each in losses]).sum()
            return total / loss_factor(total) if loss_factor else total

        def read_context() -> dict[str, Any]:
            facts = {"loss": loss().item()} if losses else {}
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            if groups and "lr" in groups[0]:
                facts["lr"] = groups[0]["lr"]
            return facts

        return {
            "step_number": self._step,
            "loss": loss() if losses and self.clipper._guard.needs_loss else None,
            "context": FromTrainer(read_context),
        }

    def _clipper_of_step(self) -> GradClipper:
        return self.clipper

    def _on_skip(self, incident: Incident) -> None:
        self.incident, self._last_skip_step = incident, incident.step
        if self.is_leader and incident.reason != "overflow":
            _logger.warning("%s", incident)
        if (on_skip := self.options.get("on_skip")) is not None:
            on_skip(incident)

    def metrics(self, is_logged: bool = True) -> dict[str, float]:
        """The last step's numbers. Once they are logged, the largest norm starts over."""
        assert self.result is not None
        largest = float(self._largest)
        if is_logged:
            self._largest = -math.inf
        return self.result.metrics() | {
            "grad_norm_max": largest if largest >= 0 else math.nan,
            "clip/last_skip_step": float(self._last_skip_step),
        }

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state or {}) if self._groups_unknown else self.clipper.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._groups_unknown:
            self._state = state
        else:
            self.clipper.load_state_dict(state)

    def log_state(self) -> dict[str, Any]:
        """What the next log needs. It is stored apart, as the clipper's keys are fixed."""
        return {"largest": float(self._largest), "last_skip_step": int(self._last_skip_step)}

    def load_log_state(self, state: Mapping[str, Any]) -> None:
        self._largest, self._last_skip_step = state["largest"], state["last_skip_step"]

    def save(self, folder: str) -> None:
        save_atomically(self.state_dict(), Path(folder, STATE_FILE))
        save_atomically(self.log_state(), Path(folder, f"log_{STATE_FILE}"))

    def load(self, folder: str) -> None:
        if (path := Path(folder, STATE_FILE)).exists():
            self.load_state_dict(torch.load(path, weights_only=True))
        else:
            warnings.warn(f"{path} is missing, so the clipper starts afresh.", stacklevel=2)
        if (path := Path(folder, f"log_{STATE_FILE}")).exists():
            self.load_log_state(torch.load(path, weights_only=True))


def save_atomically(value: object, path: Path) -> None:
    """Save so that a kill leaves the old file or the new one, and never a part of one."""
    # Several nodes may write to one folder.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_sharded(model: nn.Module) -> bool:
    has_units = any(kind_of(module) in (FullyShard, FSDP1) for module in model.modules())
    return has_units or any(isinstance(param, DTensor) for param in model.parameters())


def _listed(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, Iterator) else v for k, v in mapping.items()}


def held_by(optimizers: Iterable[Any]) -> dict[int, Tensor]:
    """The optimizers' parameters, by their ids."""
    return {id(param): param for param in parameters_in(optimizers)}


@contextlib.contextmanager
def set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, these parameters have no gradients, so that a clip of their model passes them over.

    The clipper keeps the whole model, which is what knows the names, the marks and FSDP1's groups.
    """
    taken = {id(param): (param, param.grad) for param in parameters if param.grad is not None}
    for param, _ in taken.values():
        param.grad = None
    try:
        yield
    finally:
        for param, grad in taken.values():
            try:
                param.grad = grad
            except RuntimeError:  # FSDP1 gives it another dtype or size, and does so this way too
                param.grad = torch.empty_like(param)
                param.grad.data = grad


_MOST_PARTS = 1024  # a loop may run backward without ever stepping


class StepLoss:
    """The losses of one step's micro-batches, which add up to this rank's loss."""

    def __init__(self) -> None:
        self._parts: deque[Tensor] = deque(maxlen=_MOST_PARTS)
        self._is_closed = False

    def add(self, loss: Tensor) -> None:
        if self._is_closed:
            self._parts.clear()
        self._parts.append(loss.detach())
        self._is_closed = False

    def close(self) -> list[Tensor]:
        """End the step, and return its losses. The next one that is added begins a new step."""
        self._is_closed = True
        return list(self._parts)


def require_release(
    package: str, oldest: tuple[int, int], too_new: tuple[int, int], version_at: str | None = None
) -> None:
    """Raise unless a supported release of `package` is installed, as adapters use its internals.

    `version_at` is "module:name", for a package that does not have a `__version__`.
    """
    wanted = "{}>={}.{},<{}.{}".format(package, *oldest, *too_new)
    version_at = version_at or f"{package}:__version__"
    try:
        version = pkgutil.resolve_name(version_at)
    except ModuleNotFoundError as error:
        if not version_at.startswith((f"{error.name}:", f"{error.name}.")):
            raise
        raise ModuleNotFoundError(
            f'This adapter needs {package}: pip install "{wanted}"', name=error.name
        ) from error
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < too_new:
        raise ImportError(
            f"This adapter supports {wanted}, but {version} is installed. Install one of those, "
            "or upgrade fsdp_clip."
        )
