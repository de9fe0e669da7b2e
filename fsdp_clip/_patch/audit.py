"""Let somebody else's clipper do its work, and say whether its norm was the true one."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.arguments import norm_order
from .._base.entry import entry_point
from .._diagnose.validate import examine
from .._engine.gradients import Gradients, named_gradients
from .._engine.measure import measure
from .._model.hidden import check_hidden_weights
from .._ranks import collectives, exchange
from .._ranks.axis import named, this_rank, world_size
from .._ranks.layout import UNSCOPED
from .._torch.classes import DTensor
from . import roll_call
from .calls import Call

CALLS, TOLERANCE = 3, 0.02
_CURE = "Run the same command without --audit, or call fsdp_clip.clip_grad_norm_(model, max_norm)."
_serials = itertools.count()


class _Truth(NamedTuple):
    norm: float
    problems: list[str]  # what `validate` found
    hops: list[collectives.Hop]
    # The likeliest causes, should the other clipper turn out wrong.
    layout_cause: str | None
    arithmetic_cause: str


class _Unknown(Exception):
    """The true norm cannot be learnt safely."""


class Audit:
    def __init__(self) -> None:
        self._serial, self._verdicts, self._busy = next(_serials), 0, False

    @property
    def is_due(self) -> bool:
        return self._verdicts < CALLS and not self._busy

    def run(self, call: Call, original: Callable[[], Tensor]) -> Tensor:
        self._busy = True  # one clipper may call another
        try:
            return self._run(call, original)
        finally:
            self._busy = False

    def _run(self, call: Call, original: Callable[[], Tensor]) -> Tensor:
        try:
            truth = _find_truth(call)
        except _Unknown as reason:
            self._say("unsure", f"{call.name} cannot be checked here.", [f"Cause: {reason}"])
            self._verdicts = CALLS  # the ranks no longer count their calls alike
            return original()
        if truth is None:
            return original()
        try:
            result = original()
        except Exception as error:
            # No collective here: the error may be this rank's alone.
            first_line = str(error).strip().partition("\n")[0][:200]
            cause = truth.layout_cause or "not the model's layout. The error above tells more."
            self._say(
                "wrong",
                f"{call.name} is about to raise, though the true norm is {truth.norm:.6g}.",
                [f"Error: {first_line}", f"Likely cause: {cause}", f"Cure: {_CURE}"],
            )
            raise
        self._judge(call, truth, _norms_by_rank(result, truth.hops))
        return result

    def _judge(self, call: Call, truth: _Truth, norms: dict[int, float]) -> None:
        def error(rank: int) -> float:
            return abs(norms[rank] / truth.norm - 1) if math.isfinite(norms[rank]) else math.inf

        worst, size = max(sorted(norms), key=error), world_size()
        theirs = f"{call.name} gave {norms[worst]:.6g} on rank {worst}."
        head = f"{theirs} The true norm is {truth.norm:.6g}."
        covered = f"Covered: {named(norms)} of {size}."
        if error(worst) > TOLERANCE:
            cause = truth.layout_cause or truth.arithmetic_cause
            self._say("wrong", head, [f"Likely cause: {cause}", f"Cure: {_CURE}", covered])
        elif truth.problems:
            cure = "Cure: see fsdp_clip.validate(model), which gives all that it found."
            self._say("unsure", head, [f"Cause: {truth.problems[0]}", cure, covered])
        elif len(norms) < size:
            cause = (
                "Cause: the parameters name no group with the other ranks. If those hold replicas, "
                "as under DDP, this norm is right. If they hold other pipeline stages, or other "
                "experts, it leaves them out."
            )
            cure = "Cure: there, call fsdp_clip.clip_grad_norm_ with pp_mesh, or mark_sharded."
            head = f"{theirs} Within the ranks covered, the true norm is {truth.norm:.6g}."
            self._say("unsure", head, [cause, cure, covered])
        else:
            self._say("ok", head, [covered])

    def _say(self, verdict: str, head: str, details: list[str]) -> None:
        self._verdicts += 1
        if roll_call.is_first(f"{self._serial}/{self._verdicts}/{verdict}"):
            lines = [f"fsdp_clip audit: {verdict}. {head}", *details]
            print("\n  ".join(lines), file=sys.stderr, flush=True)


@entry_point
def _find_truth(call: Call) -> _Truth | None:
    """None if this call is not worth a verdict. All ranks that it covers agree on that."""
    try:
        order = norm_order(call.norm_type)
        model, grads = call.read()
        check_hidden_weights(model)
        gradients = named_gradients(model, UNSCOPED, any_subset=True, grads=grads)
        gradients.plan.check_absent_units()
    except (TypeError, ValueError, RuntimeError) as error:
        raise _Unknown(str(error)) from None
    route = gradients.plan.route
    if order <= 0 and route.sharded:
        raise _Unknown(f"shards cannot add up a norm of order {order}.")
    if not roll_call.all_present(route.everyone):
        raise _Unknown(
            "not all ranks that hold these parameters made this call. If the script filters them "
            "by `.grad`, some ranks may be left with none. Pass them all, on every rank."
        )
    hops = route.hops(gradients.device, route.everyone)
    norm = measure(gradients, order, replicas=route.replicas).total.item()
    if not 0 < norm < math.inf:
        return None
    problems = examine(gradients, order, hops).problems
    causes = _layout_cause(gradients), _arithmetic_cause(gradients)
    return _Truth(norm / call.loss_scale, problems, hops, *causes)


@entry_point
def _norms_by_rank(result: Tensor, hops: list[collectives.Hop]) -> dict[int, float]:
    whole = result.detach().clone().full_tensor() if isinstance(result, DTensor) else result  # type: ignore[attr-defined]
    return dict(exchange.union([(this_rank(), float(whole))], hops))


def _layout_cause(gradients: Gradients) -> str | None:
    plan = gradients.plan
    layouts = [section.layout for section in plan.sections]
    meshes = {spec and id(spec.mesh) for spec in gradients.model.specs}
    if any(piece.fsdp1_unit for piece in plan.pieces):
        if gradients.idle or any(piece.came_without_unit for piece in plan.pieces):
            return "FSDP1's parameters are plain shards, so each rank measured only its own."
        return "FSDP1's method reduces over one group, but this model is split over others too."
    if gradients.model.replaced:
        return "after a forward, fully_shard shows copies of its parameters that have no gradient."
    if len(meshes) > 1:
        return "the gradients lie on different meshes, or only some are DTensors."
    if any(layout.marked or layout.partial for layout in layouts):
        return "some gradients are split or summed over ranks in a way that it does not follow."
    return None


def _arithmetic_cause(gradients: Gradients) -> str:
    if gradients.batches.dtypes & {torch.float16, torch.bfloat16}:
        return "it adds up in 16 bits, where the sum overflows or loses its precision."
    return "it adds up in float32, which loses precision or overflows on large tensors."
