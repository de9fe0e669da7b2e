import copy
import gc
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

from fsdp_clip import (
    GradClipper,
    clip_grad_norm_,
    clip_grad_value_,
    get_total_norm,
    mark_sharded,
    validate,
)

from ..support.layouts import build, mesh_of, start, world_size, wrap
from ..support.models import Block
from ..support.oracle import (
    assert_clipped,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    with_grad,
)

both_settings = pytest.mark.parametrize("orig", ["", "-orig"])


def _same_as_its_own_method(device, orig):
    for order in (1, 2, math.inf):
        ours, theirs = (build(f"fsdp1-full_shard{orig}", device).backward().model for _ in "ab")
        norm = clip_grad_norm_(ours, 0.05, order)
        assert norm.item() == near(theirs.clip_grad_norm_(0.05, order).item())
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, other.grad)


@both_settings
def test_it_stands_where_the_method_stood(ranks, orig):
    ranks(2, _same_as_its_own_method, orig)


def _dirty_padding(device, orig):
    model = FSDP(nn.Linear(2, 1).to(device), device_id=device, use_orig_params=bool(orig))
    model(torch.tensor([2.0, 2.0], device=device)).backward()  # the gradient is [2, 2, 1]
    flat = model._handle.flat_param
    real = torch.zeros(len(flat.grad), dtype=torch.bool)
    for span in flat._shard_param_infos:
        if span.in_shard:
            real[span.offset_in_shard : span.offset_in_shard + span.numel_in_shard] = True
    flat.grad[~real] = math.nan
    assert clip_grad_norm_(model, math.inf).item() == near(3.0)
    assert validate(model).reference_norm == near(3.0)
    mark_sharded(model.parameters(), model.process_group)
    assert clip_grad_norm_(model.parameters(), math.inf).item() == near(3.0)
    return int((~real).sum())


@both_settings
@pytest.mark.parametrize("world", [2, 4])
def test_padding_never_counts(ranks, world, orig):
    assert sum(ranks(world, _dirty_padding, orig)) > 0


def _without_the_unit(device, orig):
    job = build(f"fsdp1-full_shard{orig}", device).backward()
    model, twin = job.model, job.twins[0]
    paths = ["layers", "layers.1", *(["head", "layers.0.up"] if orig else [])]
    for path in paths:
        part = model.module.get_submodule(path)
        expected = true_norm(param.grad for param in twin.get_submodule(path).parameters())
        with_gradients = [param for param in part.parameters() if param.grad is not None]
        for given in (part, list(part.parameters()), with_gradients):
            assert clip_grad_norm_(given, None).item() == near(expected), path
            assert validate(given).ok, path

    unit = true_norm(param.grad for param in twin.layers[1].parameters())
    subset = list(model.layers[1].parameters())
    inside = snapshot(subset)
    outside = snapshot(p for p in model.parameters() if not any(p is each for each in subset))
    mark_sharded(subset, model.process_group)  # which says nothing new
    assert clip_grad_norm_(model, None).item() == near(job.true_norm())
    assert clip_grad_norm_(subset, 0.01).item() == near(unit)
    assert_clipped(inside, unit, 0.01)
    assert_scaled(outside, 1)
    if not orig:
        return error_of(ValueError, clip_grad_norm_, model.head.parameters(), 0.1)
    orphan = pickle.loads(pickle.dumps(model.head.weight))
    return error_of(ValueError, clip_grad_norm_, orphan, 0.1)


def test_a_part_without_its_unit_gives_its_own_norm(ranks):
    assert_expected_inline(
        "\n".join(ranks(2, _without_the_unit, orig)[0] for orig in ("", "-orig")),
        """\
The weights of this Linear lie in the flat parameter of an FSDP1 unit that was not given. Pass the FullyShardedDataParallel module itself. To clip a subset, wrap it as a unit of its own, or set use_orig_params=True.
These parameters are FSDP1 shards, but no FullyShardedDataParallel module of this process holds them. Pass the module, or its parameters as they are now.""",
    )


def _an_empty_list_for_several_models(device, groups):
    mesh = mesh_of(device, replicate=2, shard=2)
    other = {"process_group": mesh.get_group("shard")} if groups == "different" else {}
    critic = FSDP(nn.Linear(2, 2).to(device), device_id=device, use_orig_params=True, **other)
    actor = FSDP(nn.Linear(1, 1, False, device), device_id=device, use_orig_params=True)
    actor(torch.full((1,), 3.0, device=device)).backward()
    params = [param for param in actor.parameters() if param.grad is not None]
    assert len(params) == (dist.get_rank() == 0) and critic.training
    if groups == "alike":
        assert clip_grad_norm_(params, 1.0).item() == near(3)
    elif not params:
        assert "any of several models" in error_of(ValueError, clip_grad_norm_, params, 1.0)


@pytest.mark.parametrize("groups", ["alike", "different"])
def test_a_rank_with_an_empty_list_joins_or_raises(ranks, groups):
    ranks(4, _an_empty_list_for_several_models, groups)


def _empty_and_frozen(device):
    model = FSDP(nn.Linear(1, 1, False, device), device_id=device, use_orig_params=True)
    model(torch.full((1,), 3.0, device=device)).backward()
    gc.freeze()
    with pytest.warns(UserWarning, match="undo gc.freeze"):
        assert clip_grad_norm_([p for p in model.parameters() if p.grad is not None], 1.0) == 3


def test_an_empty_list_joins_though_its_model_is_frozen(ranks):
    ranks(2, _empty_and_frozen)


def _expert_marks_say_nothing_of_fsdp1(device):
    job = build("experts-by-hand-fsdp1", device).backward()
    expected = true_norm([job.twins[0].experts.weight.grad])
    assert clip_grad_norm_(job.model.experts.parameters(), math.inf).item() == near(expected)
    layer = nn.Linear(2, 2).to(device)
    mark_sharded(layer, dist.new_subgroups(2)[0])
    unit = FSDP(layer, job.model.experts.process_group, device_id=device, use_orig_params=True)
    unit(torch.ones(2, device=device)).sum().backward()  # every element of the gradient is 1
    assert clip_grad_norm_([unit.weight], None, 1) == 2 * 4


def test_a_mark_made_before_wrapping_adds_to_the_unit(ranks):
    ranks(4, _expert_marks_say_nothing_of_fsdp1)


def _whole_list(device, name, frozen_collector):
    job = build(name, device).backward()
    if frozen_collector:
        gc.freeze()
    params = list(job.model.parameters())
    assert clip_grad_norm_(job.model.parameters(), math.inf).item() == near(job.true_norm())
    assert validate(params).ok
    before = snapshot(params)
    assert GradClipper(params[::-1], 0.1).clip_().total_norm.item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)
    with job.model.no_sync():
        job.loss().backward()
    assert "has not reduced" in error_of(RuntimeError, clip_grad_norm_, params, 1.0)


@pytest.mark.parametrize(
    ("name", "frozen_collector"),
    [
        *(
            (name, False)
            for name in ("full_shard", "hybrid_shard-orig", "no_shard", "ignored", "tp")
        ),
        ("full_shard-orig", True),
    ],
)
def test_the_whole_list_of_a_root_finds_its_units(ranks, name, frozen_collector):
    ranks(world_size(f"fsdp1-{name}"), _whole_list, f"fsdp1-{name}", frozen_collector)


def _root_without_weights(device):
    model = wrap(nn.Sequential(Block(), Block()).to(device), device)
    model(torch.ones(6, device=device)).sum().backward()
    parts = [clip_grad_norm_(list(unit.parameters()), None).item() for unit in model.module]
    norm = clip_grad_norm_(list(model.parameters()), math.inf)
    assert norm.item() == near(model.clip_grad_norm_(math.inf).item()) == math.hypot(*parts)


def test_knowing_the_inner_units_does_not_end_the_search_for_their_root(ranks):
    ranks(2, _root_without_weights)


def _subset_over_tensor_parallelism(device):
    job = build("fsdp1-tp", device).backward()
    up, twin = job.model.layers[0].up, job.twins[0].layers[0].up
    mark_sharded(up, job.model.process_group)
    expected = true_norm(param.grad for param in twin.parameters())
    for given in (up, list(up.parameters())):
        assert clip_grad_norm_(given, math.inf).item() == near(expected)
        assert validate(given).ok
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())


def test_a_mark_for_the_units_own_group_keeps_the_axis_of_tensor_parallelism(ranks):
    ranks(4, _subset_over_tensor_parallelism)


def _marked_for_experts_alone(device):
    mesh = mesh_of(device, dp=2, ep=2)
    unit = FSDP(
        nn.Linear(4, 2, device=device), mesh.get_group("dp"), device_id=device, use_orig_params=True
    )
    unit(torch.ones(4, device=device)).sum().backward()  # every element of the gradient is 1
    mark_sharded(unit.weight, mesh["ep"])
    assert clip_grad_norm_(unit.weight, math.inf, 1) == 2 * 8

    copies = build("fsdp1-no_shard-orig", device).backward().model
    mark_sharded(copies.head.weight, copies.process_group)
    assert "FSDP1 keeps copies" in error_of(ValueError, clip_grad_norm_, copies.head.weight, 1.0)


def test_a_mark_adds_to_what_the_unit_knows_and_never_replaces_it(ranks):
    ranks(4, _marked_for_experts_alone)


def _norm_of_the_shards(device):
    params = list(build("fsdp1-full_shard", device).model.parameters())
    assert "detach()" in error_of(ValueError, get_total_norm, params)
    assert get_total_norm(param.detach() for param in params).item() == near(true_norm(params))


def test_get_total_norm_refuses_weights_of_which_it_sees_only_shards(ranks):
    ranks(2, _norm_of_the_shards)


def _only_frozen_shards(device):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 1, bias=False)).to(device)
    model[0].requires_grad_(False)
    twin = copy.deepcopy(model)
    model = FSDP(model, device_id=device, use_orig_params=True)
    for each in (model, twin):
        each(torch.ones(8, device=device)).backward()
    assert (model[1].weight.grad is None) == (dist.get_rank() == 0)
    assert clip_grad_norm_(model, math.inf).item() == near(true_norm([twin[1].weight.grad]))


def test_a_rank_with_only_frozen_shards_does_not_warn(ranks):
    ranks(2, _only_frozen_shards)  # the harness turns a warning into an error


def _marked_though_replicated(device):
    model = build("fsdp1-no_shard-orig", device).backward().model
    mark_sharded(model.head, model.process_group)
    return error_of(ValueError, clip_grad_norm_, model, 1.0)


def test_a_mark_that_contradicts_the_unit_is_refused(ranks):
    assert "FSDP1 keeps copies" in ranks(2, _marked_though_replicated)[0]


def _falling_maxima(device):
    model = FSDP(nn.Linear(1, 1, bias=False).to(device), device_id=device, use_orig_params=True)
    norms = []
    for size in (64, 1, 1 / 64):
        model.zero_grad()
        model(torch.full((1,), float(size), device=device)).backward()
        assert (model.weight.grad is None) == (dist.get_rank() == 1)
        norms.append(clip_grad_norm_(model, 1.0, math.inf))
    return [norm.item() for norm in norms]


def test_a_rank_without_gradients_remembers_no_maximum(ranks):
    assert ranks(2, _falling_maxima) == [[64, 1, 1 / 64]] * 2


def _unsynced(device, name):
    job = build(name, device)
    with job.model.no_sync():
        job.loss(0).backward()
    message = error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    error_of(RuntimeError, clip_grad_value_, job.model, 0.1)
    job.loss(1).backward()
    job.twin_backward(0)
    job.twin_backward(1)
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
    with torch.no_grad():
        job.loss(2)
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
    return message


@pytest.mark.parametrize("name", ["full_shard", "shard_grad_op-orig", "no_shard", "no_shard-orig"])
def test_gradients_under_no_sync_are_refused(ranks, name):
    assert_expected_inline(
        ranks(2, _unsynced, f"fsdp1-{name}")[0],
        """FSDP has not reduced these gradients: the last backward ran under no_sync(). Clip after the backward that runs outside it.""",
    )


def _unsharded_for_a_while(device):
    job = build("fsdp1-shard_grad_op-orig", device).backward()
    with FSDP.summon_full_params(job.model, with_grads=True):
        message = error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    job.loss(1)  # leaves unsharded views in the modules
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
    return message


def test_while_the_modules_show_unsharded_parameters(ranks):
    assert_expected_inline(
        ranks(2, _unsharded_for_a_while)[0],
        """FSDP is in the state SUMMON_FULL_PARAMS, where its gradients are not the reduced shards. Clip after backward has returned, outside summon_full_params.""",
    )


def _built_while_summoned(device):
    job = build("fsdp1-full_shard", device)
    clip_grad_norm_(job.backward().model, math.inf)
    with FSDP.summon_full_params(job.model):  # the flat parameters have left their tables
        clipper = GradClipper(job.model, math.inf, track=lambda name: name.partition(".")[0])
        assert "SUMMON_FULL_PARAMS" in error_of(RuntimeError, clipper.clip_)
    job.backward(1)
    result = clipper.clip_()
    assert result.total_norm.item() == near(job.true_norm())
    assert result.norms["head"].item() == near(
        true_norm([p.grad for p in job.twins[0].head.parameters()])
    )


def test_a_clipper_that_was_built_inside_summon_full_params(ranks):
    ranks(2, _built_while_summoned)


def _low_precision(device, orig):
    job = start(device)
    policy = MixedPrecision(torch.bfloat16, torch.bfloat16, keep_low_precision_grads=True)
    job.model = wrap(job.model, device, mixed_precision=policy, use_orig_params=bool(orig))
    job.backward()
    grads = [param.grad for param in job.model.parameters() if param.grad is not None]
    assert {grad.dtype for grad in grads} == {torch.bfloat16}
    everyone = [None, None]
    dist.all_gather_object(everyone, [grad.cpu().clone() for grad in grads])
    expected, before = true_norm(everyone[0] + everyone[1]), snapshot(job.model.parameters())
    assert clip_grad_norm_(job.model, 0.1).item() == near(expected)
    assert_clipped(before, expected, 0.1)


@both_settings
def test_bf16_gradients_on_float32_parameters(ranks, orig):
    ranks(2, _low_precision, orig)


def _clamped(device):
    model = build("fsdp1-full_shard", device).backward().model
    twins = [with_grad(param.grad.clone()) for param in model.parameters()]
    torch.nn.utils.clip_grad_value_(twins, 0.01)
    clip_grad_value_(model.parameters(), 0.01)  # needs no layout, and so no unit
    assert all(torch.equal(p.grad, t.grad) for p, t in zip(model.parameters(), twins, strict=True))


def test_value_clipping(ranks):
    ranks(2, _clamped)
