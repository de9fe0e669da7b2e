import copy
import gc
import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import (
    clip_grad_norm_,
    clip_grads_with_norm_,
    get_total_norm,
    mark_sharded,
    mark_tied,
    validate,
)

from ..support.harness import restart_group, run_ranks
from ..support.layouts import mesh_of
from ..support.oracle import error_of, near
from ..support.watch import Watch


def _count(parameters, **options):
    """How many elements the unsharded model has, by the 1-norm of gradients of all ones."""
    for param in parameters.parameters() if isinstance(parameters, nn.Module) else parameters:
        param.grad = torch.ones_like(param)
    return clip_grad_norm_(parameters, math.inf, 1, **options).item()


def _reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def _surviving(device):
    with torch.device("meta"):
        model = nn.ModuleDict({"dense": nn.Linear(1, 1), "expert": nn.Linear(4, 2)})
    with Watch() as watch:
        mark_sharded(model.expert, dist.group.WORLD)
        mark_sharded(model.expert, mesh_of(device, ep=2))  # the same ranks again
    assert not watch.collectives
    assert _count(model.to_empty(device=device)) == 2 + 2 * 10
    assert _count(model.to(torch.float64)) == 22
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert _count(model) == _count(copy.deepcopy(model)) == _count(_reloaded(model)) == 22
    model.expert.adapter = nn.Linear(3, 1, bias=False, device=device)
    assert _count(model) == 22 + 2 * 3
    assert _count(list(model.dense.parameters())) == 2
    mark_sharded(model.dense, dist.group.WORLD)
    assert _count(list(model.dense.parameters())) == 4


def test_a_modules_marks_survive_whatever_replaces_its_parameters(ranks):
    ranks(2, _surviving)


def _spellings(model):
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    params = list(model.parameters())
    return model, model.parameters(), params, torch.optim.SGD(params)


def _counts(model):
    return {clip_grad_norm_(given, None, 1).item() for given in _spellings(model)}


def _assign(model):
    state = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model


def _lasting(device, marked, sharding):
    mesh = mesh_of(device, dp=2, ep=2)
    model = nn.ModuleDict({"dense": nn.Linear(1, 1), "expert": nn.Linear(4, 2)}).to(device)

    def shard():
        fully_shard(model.expert, mesh=mesh["dp"])
        fully_shard(model.dense, mesh=mesh["dp"])

    if sharding == "before":
        shard()
    if marked == "before its module":
        weight = nn.Parameter(model.expert.weight.detach())
        mark_sharded(weight, mesh["ep"])
        model.expert.weight = weight
    elif marked == "parameter":
        mark_sharded(model.expert.weight, mesh["ep"])
    else:
        mark_sharded(model.expert, mesh["ep"], exclude=model.expert.bias)
    if sharding == "after":
        shard()
    changes = [
        lambda model: model.cpu().to(device),
        lambda model: model.to(torch.float64),
        lambda model: model.to_empty(device="meta").to_empty(device=device),
        _assign,
    ]
    if not sharding:
        changes = [*changes, copy.deepcopy, _assign, _reloaded, _assign]
    for change in changes:  # no call comes between the mark and the first change
        model.zero_grad()
        model = change(model)
        assert _counts(model) == {2 + 2 * 8 + 2}
        assert _count([model.expert.weight]) == 16 and _count([model.expert.bias]) == 2


@pytest.mark.parametrize(
    ("marked", "sharding"),
    [
        *itertools.product(["parameter", "module"], [None, "before", "after"]),
        ("before its module", "after"),
    ],
)
def test_marks_last_however_the_model_is_then_named(ranks, marked, sharding):
    ranks(4, _lasting, marked, sharding)


def _ids_that_come_back(device):
    """Each copy is likely to get the ids of the parameters that the load has just freed."""
    model = nn.Linear(4, 2, bias=False, device=device)
    mark_sharded(model.weight, dist.group.WORLD)
    for _ in range(5):
        assert _count(list(model.parameters())) == 16
        copies = [_assign(model)] + [copy.deepcopy(model) for _ in range(8)]
        assert {_count(list(each.parameters())) for each in copies[::-1]} == {16}


def test_a_copy_is_not_taken_for_the_model_whose_ids_it_has_got(ranks):
    ranks(2, _ids_that_come_back)


def _only_an_idle_expert(device):
    expert = nn.Linear(4, 2, device=device)
    mark_sharded(expert.weight, dist.group.WORLD)
    if dist.get_rank() == 0:
        expert.weight.grad = torch.ones_like(expert.weight)
    assert clip_grad_norm_((p for p in expert.parameters() if p.grad is not None), None, 1) == 8
    params = [param for param in expert.parameters() if param.grad is not None]
    norm = get_total_norm(param.grad for param in params)
    assert "has not measured" in error_of(ValueError, clip_grads_with_norm_, params, 1.0, norm)


def test_a_rank_whose_filter_leaves_no_expert_still_joins(ranks):
    ranks(2, _only_an_idle_expert)


def _among_odd_modules(device):
    """The search for a list's model meets all modules of the process."""

    class Touchy(nn.Module):
        def __eq__(self, other):
            pytest.fail("it was compared")

        def named_modules(self):
            pytest.fail("its code has run")

    others = [Touchy(), nn.LazyLinear(3), *(kind.__new__(kind) for kind in (nn.Module, FSDP, DDP))]
    layer = nn.Linear(2, 2, device=device)
    layer.parent = nn.Sequential(layer)
    mark_sharded(layer.weight, dist.group.WORLD)
    assert _count([layer.weight, layer.bias]) == 10 and others
    with pytest.warns(UserWarning, match="No gradient to clip"):
        clip_grad_norm_(list(nn.Linear(3, 3).parameters()), 1.0)


def test_modules_that_are_odd_or_half_built_do_not_stop_a_search(ranks):
    ranks(2, _among_odd_modules)


def _frozen(device):
    first = nn.Linear(4, 2, device=device)
    mark_sharded(first.weight, dist.group.WORLD)
    second = nn.Linear(4, 2, device=device)
    gc.freeze()
    assert _counts(_assign(first)) == {2 * 8 + 2}
    assert "before gc.freeze()" in error_of(
        ValueError, mark_sharded, second.weight, dist.group.WORLD
    )
    mark_sharded(second, dist.group.WORLD, exclude=second.bias)
    assert _counts(_assign(second)) == {2 * 8 + 2} and gc.get_freeze_count() > 1000


def test_marks_last_in_a_frozen_heap(ranks):
    ranks(2, _frozen)


class _Expert(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lora = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Linear(1, 3, bias=False))
        self.scale = nn.Parameter(torch.ones(1))
        torch.manual_seed(1 + dist.get_rank())
        self.own = nn.Linear(3, 3)


def _excluding(device):
    expert, world = _Expert().to(device), dist.group.WORLD
    mark_sharded(expert, world)
    assert _counts(expert) == {2 * 19}
    for given in _spellings(expert):
        problems = validate(given).problems
        assert len(problems) == 3 and all("`exclude`" in problem for problem in problems)

    mark_sharded(expert, world, exclude=[expert.lora, expert.scale])
    mark_sharded(expert, world)  # a repeated mark does nothing
    assert _counts(expert) == {2 * 12 + 7} and validate(expert).ok
    expert.lora.append(nn.Linear(1, 1, bias=False, device=device))
    expert.added = nn.Linear(1, 2, bias=False, device=device)
    assert _counts(expert) == {2 * 14 + 8} and _count(expert.added) == 4
    mark_sharded(expert.lora, world)
    mark_sharded(expert.scale, world)
    assert _counts(expert) == {2 * 22}

    fresh = _Expert().to(device)
    message = error_of(ValueError, mark_sharded, fresh.own, world, exclude=fresh.lora)
    assert "not among those to be marked" in message and _counts(fresh) == {19}
    mark_sharded(fresh.parameters(), world, exclude=fresh.lora.parameters())
    assert _counts(fresh) == {2 * 13 + 6}


def test_replicas_inside_a_marked_module_are_reported_and_can_be_excluded(ranks):
    ranks(2, _excluding)


def _excluding_inside_a_unit(device, orig):
    mesh, expert = mesh_of(device, dp=2, ep=2), _Expert().to(device)
    expert.forward = lambda _: sum(
        each.sum()
        for each in (expert.scale, expert.own.weight, expert.own.bias, expert.lora[0].weight)
    )
    mark_sharded(expert, mesh["ep"], exclude=[expert.lora, expert.scale])
    unit = FSDP(expert, mesh.get_group("dp"), device_id=device, use_orig_params=orig)
    unit(torch.ones(1)).backward()
    for given in (unit, list(unit.parameters())):
        assert clip_grad_norm_(given, None, 1) == 2 * 12 + 4


@pytest.mark.parametrize("orig", [False, True])
def test_exclusions_reach_into_flat_parameters(ranks, orig):
    ranks(4, _excluding_inside_a_unit, orig)


def _alike_but_no_replicas(device):
    experts = nn.ParameterList(torch.ones(3) for _ in range(3)).to(device)
    mark_sharded(experts, dist.group.WORLD)
    idle, copied, alike = experts  # as experts that start from one dense layer
    idle.grad, copied.grad = torch.zeros_like(idle), copied.detach() * dist.get_rank()
    alike.grad = torch.ones_like(alike)
    alike.data[0] += dist.get_rank() == 2
    assert validate(experts).ok


def test_experts_that_are_alike_only_in_weights_or_in_gradients_are_not_reported(ranks):
    ranks(3, _alike_but_no_replicas)


def _composing(device):
    mesh = mesh_of(device, a=2, b=2)
    expert = nn.Linear(4, 2, device=device)
    mark_sharded(expert, mesh["a"])
    assert _count(expert) == 20
    mark_sharded(expert.parameters(), mesh["b"])
    assert _count(expert) == 40

    sharded = fully_shard(nn.Linear(4, 2, device=device), mesh=mesh["a"])
    unit = FSDP(nn.Linear(4, 2, device=device), mesh["a"].get_group(), device_id=device)
    fresh = nn.Linear(4, 2, device=device)
    messages = [
        error_of(ValueError, mark_sharded, expert, dist.group.WORLD),
        error_of(ValueError, mark_sharded, [fresh, sharded], mesh["a"]),
        error_of(ValueError, mark_sharded, unit, mesh["a"]),
        error_of(ValueError, mark_sharded, nn.Linear(1, 1, device="meta").weight, mesh["a"]),
        error_of(ValueError, mark_sharded, fresh, mesh),
        error_of(TypeError, mark_tied, fresh, None),
    ]
    assert (_count(expert), _count(sharded), _count(fresh)) == (40, 10, 10)  # nothing was marked
    mark_sharded(sharded, mesh["b"])
    assert _count(sharded.to(torch.float64)) == 20
    mark_sharded(unit, mesh["b"])
    assert _count(unit) == _count(list(unit.parameters())) == 20

    mark_sharded(fresh, mesh["a"])
    messages.append(error_of(ValueError, _count, fully_shard(fresh, mesh=mesh["a"])))
    tied = nn.Linear(4, 2, device=device)
    mark_tied(tied, mesh["a"])
    assert _count(tied) == _count(tied, pp_mesh=mesh["a"]) == 10
    messages.append(error_of(ValueError, _count, tied, pp_mesh=mesh["b"]))
    return "\n".join(messages)


def test_marks_compose_and_overlaps_raise(ranks):
    assert_expected_inline(
        ranks(4, _composing)[0],
        """\
The marked group (ranks [0, 1, 2, 3]) overlaps ranks [0, 2], over which the parameter is already sharded or tied. Mark only what DTensor and FSDP do not know of.
The marked group (ranks [0, 2]) overlaps ranks [0, 2], over which the parameter is already sharded or tied. Mark only what DTensor and FSDP do not know of.
The marked group (ranks [0, 2]) overlaps ranks [0, 2], over which the parameter is already sharded or tied. Mark only what DTensor and FSDP do not know of.
A mark on a meta parameter would be lost when it is materialised. Mark its module, or mark the parameter after to_empty.
group must be a 1-D DeviceMesh or a ProcessGroup, but this mesh has 2 axes. Select one, as in mesh["name"].
group must be a 1-D DeviceMesh or a ProcessGroup, not NoneType.
The marked group (ranks [0, 2]) overlaps ranks [0, 2], over which the parameter is already sharded or tied. Mark only what DTensor and FSDP do not know of.
A parameter is tied across ranks [0, 2], which are not all in pp_mesh (ranks [0, 1]). Give mark_tied a group with one rank of each stage that holds the parameter.""",
    )


def _a_rank_without_experts(device):
    shared = nn.Linear(1, 1, device=device)  # first, so that the ranks draw the same weights
    experts = nn.ModuleList(nn.Linear(4, 2, device=device) for _ in range(2 * dist.get_rank()))
    mark_sharded(experts, dist.group.WORLD)
    model = nn.Sequential(shared, experts)
    assert _counts(model) == {2 + 2 * 10}
    assert _count(list(experts.parameters())) == 2 * 10
    assert validate(model).ok


def test_a_rank_whose_marked_module_is_empty_still_joins(ranks):
    ranks(2, _a_rank_without_experts)


def _outliving_their_group(device):
    expert, everywhere = nn.Linear(4, 2), nn.Linear(4, 2)
    mark_sharded(expert, dist.new_subgroups(2)[0])
    mark_sharded(everywhere, dist.group.WORLD)
    models = [None] * 4
    dist.all_gather_object(models, expert)
    restart_group("second")
    assert _count(everywhere) == 40
    assert _count(expert, process_group=dist.group.WORLD) == near(20)
    foreign = models[(dist.get_rank() + 2) % 4]
    messages = [error_of(ValueError, _count, model) for model in (expert, foreign)]
    mark_sharded(expert, dist.group.WORLD)
    mark_sharded(foreign, dist.new_subgroups(2)[0])
    assert (_count(foreign), _count(expert)) == (20, 40)
    return "\n".join(messages)


def test_marks_whose_group_is_gone_can_be_repeated():
    assert_expected_inline(
        run_ranks(4, _outliving_their_group)[0],
        """\
Parameters are marked for ranks [0, 1], but that group no longer exists: the model was unpickled, or the process group was made again. Repeat the mark_sharded or mark_tied call, or pass process_group.
Parameters are marked for ranks [2, 3], which is not a group of this rank: the model comes from another rank or job. Repeat the mark_sharded or mark_tied call.""",
    )
