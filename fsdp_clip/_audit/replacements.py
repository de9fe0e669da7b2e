"""What the patch puts in the place of each clip, and its checks that all ranks take part.

A patched call communicates where the original may not have. So it is refused if a peer is not
patched, or does not call.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._clip import clip_grad_norm_
from .._core import search
from .._core.arguments import Selection, norm_limit, norm_order, selection_of
from .._core.gradients import Gradients, gradients_of
from .._core.internals import FLATTENED, DTensor, Replicate, run_when_traced
from .._core.layout import UNSCOPED, Axis, ranks_text, this_rank, world_axis, world_size
from .._core.model import Model
from . import via_store
from .call import prepared_models, returns_plain_norm


def torch_clip(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given: Any
    params: Iterable[Tensor]
    if torch.compiler.is_dynamo_compiling():
        given = params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(isinstance(param, DTensor) for param in params):
            _require_a_patched_world()
    else:
        given = Selection(parameters)
        # torch takes no module, so nobody counts on the type of its norm.
        roots = [] if isinstance(parameters, nn.Module) else given.roots
        params = chain(given.tensors, *(root.parameters() for root in roots))
        _require_patched_peers(given)
        _check_filtered_once(given)
    norm = clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    # Torch's norm is a DTensor if a gradient is, and the caller may count on `.full_tensor()`.
    for param in params:
        if param.is_leaf and isinstance(param.grad, DTensor):
            mesh = param.grad.device_mesh
            return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim)
    return norm


def fsdp1_clip(model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
    _require_patched_peers(model)
    return clip_grad_norm_(model, max_norm, norm_type)


def accelerate_clip(accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Tensor:
    limit, order = norm_limit(max_norm), norm_order(norm_type)
    accelerator.unscale_gradients()
    search.remember(prepared_models(accelerator))
    norm = torch_clip(parameters, limit, order)
    plain = isinstance(norm, DTensor) and returns_plain_norm(accelerator)
    return norm.to_local() if isinstance(norm, DTensor) and plain else norm


def _require_patched_peers(given: Any) -> None:
    if not (torch.compiler.is_dynamo_compiling() or _are_all_patched()):
        _require_peers_of(gradients_of(Model(selection_of(given)), UNSCOPED))


def _require_peers_of(gradients: Gradients) -> None:
    plan = gradients.plan
    summed = [axis for layout in plan.layouts for axis, _ in layout.partial]
    _require_patched([*plan.route.common, *plan.route.by_row, *summed])


@run_when_traced
def _require_a_patched_world() -> None:
    """Require all ranks to be patched, as a trace cannot tell which groups the call will use."""
    if not _are_all_patched():
        _require_patched(filter(None, [world_axis()]))


_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _check_filtered_once(selection: Selection) -> None:
    """Raise unless all ranks call with their filtered list of FSDP1's parameters. Once a model.

    torch's clip does not communicate, so a script may leave it out on a rank whose list is empty.
    """
    params = selection.tensors
    if not (selection.may_be_filtered and via_store.has_peers()):
        return
    if params and not any(FLATTENED in vars(param) for param in params):
        return
    model = Model(selection)
    if all(owner in _checked for owner in model.owners.flattened):
        return
    held = {id(param) for owner in model.owners.flattened for param in owner.parameters()}
    looks_filtered = held > set(map(id, params)) and all(p.grad is not None for p in params)
    for axis in gradients_of(model, UNSCOPED).plan.route.common:
        if axis.foreign:
            continue
        topic = f"filtered/{min(axis.ranks)}/{axis.size}"
        if via_store.StoreGather(topic, _count_absent, axis.size).gather(None) and looks_filtered:
            raise ValueError(
                "These parameters are FSDP1 shards, and not all ranks have passed theirs. Call the "
                "clip on every rank, also with an empty list."
            )
    _checked.update(model.owners.flattened)


def _count_absent(records: list[None], absent: int) -> int:
    return absent


@dataclass
class _PatchedRanks:
    patched: set[int]
    spare_looks: int = 8  # in calls that need no more peers, to learn that all are patched


_by_world: weakref.WeakKeyDictionary[Any, _PatchedRanks] = weakref.WeakKeyDictionary()


def announce() -> None:
    """Tell the store that this rank is patched, so early that a slow rank is never refused."""
    if via_store.has_peers() and dist.group.WORLD not in _by_world:
        store = via_store.job_store("patched")
        _by_world[dist.group.WORLD] = _PatchedRanks({this_rank()})
        if store.add(str(this_rank()), 1) == 1:
            store.add("count", 1)


def _are_all_patched() -> bool:
    """Whether all ranks are known to be patched, so that a call need not find out its peers."""
    if not via_store.has_peers():
        return True
    announce()
    return len(_by_world[dist.group.WORLD].patched) == world_size()


def _require_patched(axes: Iterable[Axis]) -> None:
    """Raise unless the ranks along `axes` are patched. Call it only if not `_are_all_patched`."""
    known, store = _by_world[dist.group.WORLD], via_store.job_store("patched")
    wanted = {rank for axis in axes if not axis.foreign for rank in axis.ranks}

    def are_patched() -> bool:
        unknown = wanted - known.patched
        if store.add("count", 0) == world_size():
            known.patched.update(range(world_size()))
        elif unknown and store.check(list(map(str, unknown))):
            known.patched.update(unknown)
        return wanted <= known.patched

    known.spare_looks -= 1
    if wanted <= known.patched and known.spare_looks < 0:
        return
    if not via_store.wait_until(are_patched, via_store.PATIENCE):
        missing = [rank for rank in wanted if not store.check([str(rank)])]
        raise RuntimeError(
            f"The clip is patched on this rank, but not on {ranks_text(missing)}, so their "
            "collectives would not match. Start every rank with `python -m fsdp_clip`, or call "
            "fsdp_clip.patch() on each of them."
        )
