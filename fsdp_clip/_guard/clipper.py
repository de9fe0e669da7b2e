"""`GradClipper`: its arguments, its methods and its pickles. `guard.py` does the work."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from .._core.arguments import MultiplyBy, Parameters, Selection, is_flag, norm_order, whole_number
from .._core.gradients import named_pieces
from .._core.internals import entry_point, needed_by, never_compiled
from .._core.labels import ByName, Labeling, Labels, labeler_for
from .._core.layout import Group, this_rank
from .._core.model import Model
from .._core.norms import check_order
from .._core.peers import require_replicas
from .._reports import Context, Explanation, Incident
from . import gate
from .guard import Guard
from .loss import Loss
from .optimizers import Optimizers, check_caller_can_step, optimizer_list, scaler_for, steppable
from .options import (
    ASSIGNABLE,
    CommonOptions,
    MaxNorm,
    Options,
    SkipAbove,
    checked_max_norm,
    checked_max_skips,
    checked_skip_above,
    checked_skip_loss_above,
    prepared_log,
)
from .rules import Rule
from .step import ClipResult

_FIXED = {"parameters", *(each.name for each in fields(Options))} - set(ASSIGNABLE)
# The options that a pickle has under their own names. Earlier releases lack some of them.
_PICKLED = {each.name for each in fields(CommonOptions)} - {"track", "clip_by", "skip_above"}


class GradClipper:
    """Clips gradients, skips bad steps on all ranks at once, and says where a spike came from.

    Every rank passes the same options. With `track` or `clip_by`, the constructor communicates.

    Args:
        parameters: As for `clip_grad_norm_`. Modules and optimizers are followed as they change.
        max_norm: A number, a 0-dim tensor, a `Rule`, or a mapping from the labels of `clip_by`
            to numbers or tensors. `None` does not clip.
        norm_type, pp_mesh, process_group: As for `clip_grad_norm_`.
        track: Which norms to report beside the total: "parameters", "layers", a function from a
            parameter's name to a label or None, or a mapping from labels to modules, parameters
            or an optimizer.
        clip_by: Like `track`. Each label is a group that is clipped by its own norm. What is in
            no group is not clipped, but counts in the total norm.
        skip_above: Skip steps whose total norm is above this number, or above the threshold of
            this rule, such as `Sigmas()`. Non-finite ones are always skipped.
        max_consecutive_skips: Raise `Diverged` after more skips in a row than this. `None` never
            does. A step that has no host sync gets one in that many steps.
        on_skip: Called on every rank with the `Incident` of each skipped step.
        incident_log: A file to which one rank appends a line of JSON for each incident.
            This and `on_skip` cost one host sync a step between them.
        blame: Measure each rank's gradient before it is averaged, so that `explain` and
            incidents can name the rank behind a bad step.
        track_weights: Report the norms of the weights too.
        watch_ranks: Report a rank whose own gradient is off step after step, and replicas whose
            weights drift apart. It implies `blame`, and costs one host sync in 20 steps.
        skip_loss_above: Like `skip_above`, for the mean of the ranks' losses. A loss that is not
            finite then skips the step too.
        watch_loss: Report a divergence and its last good step, for one host sync in 10 steps.
        stop_on_divergence: Raise `Diverged` on every rank then. It implies `watch_loss`.
    """

    _closures: Any = None  # a `ClosureRunner`, from the first closure on

    @needed_by("this GradClipper", "call clip_grad_norm_ on the module")
    def __init__(
        self,
        parameters: Parameters,
        max_norm: MaxNorm,
        norm_type: float = 2.0,
        *,
        pp_mesh: Group | None = None,
        process_group: Group | None = None,
        track: Labeling | None = None,
        clip_by: Labeling | None = None,
        skip_above: SkipAbove = None,
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Incident], object] | None = None,
        incident_log: str | os.PathLike[str] | None = None,
        blame: bool = False,
        track_weights: bool = False,
        watch_ranks: bool = False,
        skip_loss_above: SkipAbove = None,
        watch_loss: bool = False,
        stop_on_divergence: bool = False,
    ) -> None:
        checked_max_norm(max_norm, None)
        checked_skip_above(skip_above)
        checked_skip_loss_above(skip_loss_above)
        checked_max_skips(max_consecutive_skips)
        if not (on_skip is None or callable(on_skip)):
            raise TypeError(f"on_skip must be a function of an Incident, not {on_skip!r}.")
        if clip_by is None and isinstance(max_norm, Rule):
            clip_by = max_norm._clip_by  # type: ignore[assignment]
        options = Options(
            max_norm=max_norm,
            norm_type=norm_order(norm_type),
            pp_mesh=pp_mesh,
            process_group=process_group,
            track=track,
            clip_by=clip_by,
            skip_above=skip_above,
            max_consecutive_skips=max_consecutive_skips,
            on_skip=on_skip,
            incident_log=None if incident_log is None else prepared_log(incident_log),
            blame=bool(blame or watch_ranks),
            track_weights=bool(track_weights),
            watch_ranks=bool(watch_ranks),
            skip_loss_above=skip_loss_above,
            watch_loss=bool(watch_loss or stop_on_divergence),
            stop_on_divergence=bool(stop_on_divergence),
        )
        selection, scope = Selection(parameters), options.scope
        labels = Labels(labeler_for(track, "track"), labeler_for(clip_by, "clip_by"))
        if options.blame and not selection.roots and selection.tensors:
            raise ValueError(
                f"{'blame' if blame else 'watch_ranks'} needs the wrappers, which bare tensors "
                "lack. Pass their module."
            )
        if selection.roots and not (selection.tensors or scope.whole):
            require_replicas(Model(selection, checked=False, finds_owners=False))
        self._guard = Guard(selection, options, _agreed(labels, selection, options))
        self._guard.statistics.start(selection)
        if self._guard.blame:
            self._guard.blame.start()

    @property
    def max_norm(self) -> MaxNorm:
        """The threshold. A rule that is assigned over another of its kind inherits its state."""
        return self._guard.options.max_norm

    @max_norm.setter
    def max_norm(self, value: MaxNorm) -> None:
        self._guard.assign("max_norm", value)

    @property
    def skip_above(self) -> SkipAbove:
        """The norm above which a step is skipped. It can be assigned like `max_norm`."""
        return self._guard.options.skip_above

    @skip_above.setter
    def skip_above(self, value: SkipAbove) -> None:
        self._guard.assign("skip_above", value)

    @property
    def skip_loss_above(self) -> SkipAbove:
        """The loss above which a step is skipped. It can be assigned like `max_norm`."""
        return self._guard.options.skip_loss_above

    @skip_loss_above.setter
    def skip_loss_above(self, value: SkipAbove) -> None:
        self._guard.assign("skip_loss_above", value)

    @property
    def max_consecutive_skips(self) -> int | None:
        """More skips in a row than this raise, unless it is None. It can be assigned."""
        return self._guard.options.max_consecutive_skips

    @max_consecutive_skips.setter
    def max_consecutive_skips(self, value: int | None) -> None:
        self._guard.assign("max_consecutive_skips", value)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and type(self) is GradClipper:
            raise AttributeError(
                f"{name} cannot be changed on a GradClipper. Build a new one, and carry the state "
                "over with state_dict() and load_state_dict()."
            )
        super().__setattr__(name, value)

    @never_compiled
    def step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None = None,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        closure: Callable[[], Any] | None = None,
        multiply_by: MultiplyBy = None,
        loss: Loss = None,
        step_number: int | None = None,
    ) -> ClipResult:
        """Clip the gradients, and step every optimizer or, if the step is bad, none.

        Call it in place of `optimizer.step()`. The scheduler stays with the caller, and so does
        `zero_grad` unless there is a closure.

        Args:
            optimizers: One optimizer, several, or none on a frozen pipeline stage.
            scaler: The loss scaler. This call then replaces its `unscale_`, `step` and `update`.
            skip: True on any rank skips the step on all. Every rank passes it, or none does.
            context: This rank's facts about the step, such as its sample ids. They are read only
                if there is an incident, and go into that.
            closure: A function that runs all of this step's forwards and backwards. If the step is
                bad, it is called once more, and must use the same data. This costs one host sync.
            multiply_by: As for `clip_grad_norm_`. The norms and the rules see the product.
            loss: This rank's loss without the loss scale, or None on a stage that has none. It is
                used only if an option needs it. With a closure, its result is the loss.
            step_number: The loop's own number for this step, for incidents and `last_good_step`.

        Returns:
            The step's norms, and whether it was clipped or skipped.
        """
        if closure is None:
            return self._step(optimizers, scaler, skip, context, multiply_by, loss, step_number)
        if loss is not None:
            raise ValueError("With a closure, its result is the loss. Leave out loss=.")
        if self._closures is None:
            from .closure import ClosureRunner

            self._closures = ClosureRunner(self._guard)
        return self._closures.step(
            closure, optimizers, scaler, skip, context, multiply_by, step_number
        )

    @entry_point
    def _step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None,
        skip: bool | Tensor | None,
        context: Context,
        multiply_by: MultiplyBy,
        loss: Loss,
        step_number: int | None,
    ) -> ClipResult:
        optimizers = steppable(optimizers)
        scaler = scaler_for(scaler, optimizers)
        step = self._guard.judge(optimizers, scaler, skip, multiply_by, loss, step_number)
        return self._guard.apply_and_step(step, context)

    @entry_point
    def before_step(
        self,
        optimizers: Optimizers,
        scaler: GradScaler | None = None,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        multiply_by: MultiplyBy = None,
        loss: Loss = None,
        step_number: int | None = None,
    ) -> ClipResult:
        """Unscale and clip, for a loop or framework that steps and updates the scaler itself.

        To skip a step, it sets the gradients to None, and the optimizers' `step` does nothing until
        they have new ones. This costs one host sync.

        Args:
            optimizers, scaler, skip, context, multiply_by, loss, step_number: As for `step`.

        Returns:
            The step's norms, and whether it was clipped or skipped.
        """
        optimizers = optimizer_list(optimizers)
        scaler = scaler_for(scaler, optimizers)
        check_caller_can_step(optimizers)
        step = self._guard.judge(
            optimizers, scaler, skip, multiply_by, loss, step_number, sync=True
        )
        result = self._guard.apply(step, context)
        if step.skipped:
            for param in step.gradients.parameters:
                param.grad = None
        gate.note_decision(optimizers, bool(step.skipped))
        if step.scaling:
            step.scaling.leave_to_caller()
        return result

    @entry_point
    def clip_(
        self,
        *,
        skip: bool | Tensor | None = None,
        context: Context = None,
        multiply_by: MultiplyBy = None,
        loss: Loss = None,
        step_number: int | None = None,
    ) -> ClipResult:
        """Only clip the gradients. A non-finite norm leaves them as they are.

        Args:
            skip, context, multiply_by, loss, step_number: As for `step`.

        Returns:
            The step's norms. If it says `skipped`, skipping the step is up to the caller.
        """
        step = self._guard.judge(None, None, skip, multiply_by, loss, step_number)
        return self._guard.apply(step, context)

    @entry_point
    def explain(self, top: int = 10) -> Explanation:
        """Tell which parameters the norm comes from. Every rank must call this, before `zero_grad`.

        Args:
            top: How many of the largest gradients to list.

        Returns:
            The non-finite gradients and the largest. After a clip, the norms are those from before.
        """
        return self._guard.explain(whole_number(top, "top", 0))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the counts and the rules' states, as CPU tensors that are equal on all ranks."""
        return self._guard.state.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume a run. If the state does not fit, this raises and changes nothing.

        Every rank must call this, as `watch_loss` then forgets the losses so far.

        Args:
            state: What `state_dict` has returned, at any world size.
        """
        self._guard.load(state)

    def __getstate__(self) -> dict[str, Any]:
        """Only plain values and public classes, so that pickles outlast changes to the package."""
        guard = self._guard
        selection, options = guard.selection, guard.options
        return {
            **{name: getattr(options, name) for name in sorted(_PICKLED)},
            "incident_log": options.incident_log and str(options.incident_log),
            "parameters": [*selection.roots, *selection.bare_tensors],
            "optimizers": selection.optimizers,
            "groups": (options.pp_mesh, options.process_group),
            "labels": guard.labels and guard.labels.as_plain(),
            "limits": (options.max_norm, options.skip_above),
            "state": self.state_dict(),
            "statistics": list(guard.statistics.earlier.items()),
            "attributes": {k: v for k, v in vars(self).items() if k not in ("_guard", "_closures")},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This must not look at the model, which may itself be half unpickled."""
        options = Options(**{name: state[name] for name in _PICKLED & state.keys()})
        options.pp_mesh, options.process_group = state["groups"]
        options.incident_log = options.incident_log and Path(options.incident_log).absolute()
        limits = *state["limits"], state["max_consecutive_skips"]
        names = "max_norm", "skip_above", "max_consecutive_skips"
        for name, limit in zip(names, limits, strict=True):
            setattr(options, name, int(limit) if is_flag(limit) else limit)  # once allowed
        selection = Selection(state["parameters"])
        selection.optimizers = state.get("optimizers", [])
        labels = Labels.from_plain(state["labels"]) if state.get("labels") else None

        self._guard = Guard(selection, options, labels)
        if self._guard.blame:
            self._guard.blame.follow_from_next_forward(None)
        self.load_state_dict(state["state"])
        self._guard.statistics.earlier.update(state.get("statistics", ()))
        vars(self).update(state.get("attributes", {}))

    def __deepcopy__(self, copies: dict[int, Any]) -> GradClipper:
        """The copy communicates over the same groups, which cannot be copied."""
        state = self.__getstate__()
        copies.update((id(group), group) for group in state["groups"] if group is not None)
        twin = copies[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(state, copies))
        return twin


def _agreed(labels: Labels, selection: Selection, options: Options) -> Labels | None:
    """`labels`, completed with those of the other ranks. None if there are none to agree on."""
    if not (labels.track or labels.clip_by):
        return None
    for labeler in (labels.track, labels.clip_by):
        if isinstance(labeler, ByName) and selection.tensors:
            raise ValueError(
                f"{labeler.option} needs names, which bare tensors lack. Pass their module."
            )
    named = named_pieces(selection, options.scope)
    route = named.plan.route
    check_order(route, options.norm_type)
    peers = route.peers(named.device, route.everyone)
    labels.agree(named.model, named.plan.pieces, route.scope, peers)
    labels.ranks = peers.union([this_rank()])
    if labels.clip_by and not labels.groups:
        raise ValueError(
            "clip_by puts no parameter in any group, so nothing would be clipped. Check the "
            "names that it expects against model.named_parameters()."
        )
    return labels
