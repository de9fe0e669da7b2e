"""Planted faults. test_layouts.py and test_route.py show that correct layouts pass."""

import math
import sys

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn

import fsdp_clip
from fsdp_clip import validate

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, start, wrap
from ..support.models import Net
from ..support.oracle import local, near, with_grad
from ..support.watch import Watch


def _problems(reports):
    assert all(report == reports[0] for report in reports)
    assert not reports[0].ok
    return "\n".join(reports[0].problems)


def _replica_differs(device, name):
    job = build(name, device).backward()
    if dist.get_rank() == dist.get_world_size() - 1:
        local(job.model.get_parameter(PLANTED[name]).grad).neg_()  # leaves the norm as it was
    report = validate(job.model)
    assert report.norm == near(job.true_norm())
    return report


PLANTED = {
    "ddp": "module.layers.1.up.weight",
    "hsdp": "layers.1.up.weight",
    "tp": "layers.1.norm.weight",
    "fsdp1-hybrid_shard-orig": "_fsdp_wrapped_module.head.weight",
}


def test_replicas_that_differ(ranks):
    found = [
        _problems(ranks(4 if "h" in name else 2, _replica_differs, name)).partition(" Sync")[0]
        for name in PLANTED
    ]
    assert_expected_inline(
        "\n".join(found),
        """\
layers.1.up.weight: replicas differ between ranks 0 and 1.
layers.1.up.weight: replicas differ between ranks 0 and 3.
layers.1.norm.weight: replicas differ between ranks 0 and 1.
head.weight: replicas differ between ranks 0 and 3.""",
    )


def _unmarked_experts(device):
    job = start(device, Net(experts=1))
    job.model = wrap(job.model, device, ignored_modules=[job.model.experts])
    job.experts = 1
    job.loss().backward()
    report = validate(job.model)
    fsdp_clip.mark_sharded(job.model.experts, dist.group.WORLD)
    assert validate(job.model).ok
    return report


def test_experts_that_nobody_marked(ranks):
    assert_expected_inline(
        _problems(ranks(2, _unmarked_experts)),
        """experts.weight: replicas differ between ranks 0 and 1. Sync its gradient before clipping or, if they are meant to differ, call mark_sharded.""",
    )


def _tied_but_not_summed(device):
    job = build("pipeline-fsdp2-tied", device)
    job.after_backward.clear()
    return validate(job.backward().model, **job.options)


def test_tied_weights_whose_gradients_were_not_summed(ranks):
    assert_expected_inline(
        _problems(ranks(4, _tied_but_not_summed)),
        """\
embed.weight: tied, but its gradient differs between ranks [0, 2]. All-reduce it over those stages before clipping, and call mark_tied on each of them.
embed.weight: tied, but its gradient differs between ranks [1, 3]. All-reduce it over those stages before clipping, and call mark_tied on each of them.""",
    )


def _wrong_weights(device):
    job = build("fsdp2", device).backward()
    choose = fsdp_clip._core.plan.route_for

    def halved(*args):
        route = choose(*args)
        return route._replace(shares=dict.fromkeys(route.shares, (0, 0.25)))

    fsdp_clip._core.plan.route_for = halved
    report = validate(job.model)
    assert (report.norm, report.reference_norm) == near((job.true_norm() / 2, job.true_norm()))
    return report


def test_the_reference_does_not_trust_the_core(ranks):
    assert _problems(ranks(2, _wrong_weights)).startswith("The norm is")


def _other_orders(device):
    job = build("fsdp2", device).backward()
    for order in (1, 3, math.inf):
        report = validate(job.model, order)
        assert report.ok and report.reference_norm == near(job.true_norm(order))


def test_the_reference_adds_up_shards_in_other_orders(ranks):
    ranks(2, _other_orders)


def _plain_replicas(device):
    mesh = mesh_of(device, job=2, dp=2)
    param = with_grad(torch.full((2,), 1.0 + mesh["job"].get_local_rank(), device=device))
    assert validate(param, process_group=mesh["dp"]).ok
    return validate(param)


def test_plain_tensors_are_compared_across_the_group_or_else_the_world(ranks):
    assert _problems(ranks(4, _plain_replicas)).startswith("parameters[0]: replicas differ")


def _different_numbers_of_experts(device):
    shared = nn.Linear(1, 1, device=device)  # first, so that the ranks draw the same weights
    torch.manual_seed(dist.get_rank())
    experts = nn.ModuleList(nn.Linear(1, 1, device=device) for _ in range(1 + dist.get_rank()))
    fsdp_clip.mark_sharded(experts, dist.group.WORLD)
    model = nn.Sequential(experts, shared)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with Watch() as watch:
        report = validate(model, 1)
    assert report.ok and report.reference_norm == 8
    assert {name for name, _ in watch.collectives} == {"allreduce", "allgather_base"}


def test_ranks_may_hold_different_numbers_of_experts(ranks):
    ranks(2, _different_numbers_of_experts)


def test_without_a_process_group(device):
    param = with_grad(torch.tensor([3.0, 4.0], device=device))
    random_state = torch.get_rng_state()
    assert_expected_inline(str(validate(param)), """ok: norm 5, unsharded float64 norm 5""")
    assert torch.equal(random_state, torch.get_rng_state())
    param.grad[0] = math.nan
    assert_expected_inline(
        str(validate(param)),
        """\
FAILED: norm nan, unsharded float64 norm nan
  parameters[0]: its gradient is not finite, seen from rank 0.""",
    )


def _after_the_step(device, name):
    job = build(name, device).backward()
    torch.optim.SGD(job.model.parameters(), lr=0.1).step()
    report = fsdp_clip.validate(job.model)
    assert report.ok and report.norm == near(job.true_norm())


@pytest.mark.parametrize("name", ["fsdp1-full_shard", "fsdp1-no_shard", "fsdp1-shard_grad_op-orig"])
def test_after_the_optimizers_step(ranks, name):
    ranks(2, _after_the_step, name)


def _peak_memory(_, dtype, shape):
    import resource

    param = nn.Parameter(torch.empty(shape, dtype=dtype))  # untouched pages cost nothing
    param.grad = torch.ones(shape, dtype=dtype)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Watch() as watch:
        report = validate(param)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert report.ok and report.reference_norm == near(math.sqrt(param.numel()))
    assert watch.computing.count("randn") == 2
    return grown / 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak in Linux's unit")
@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (2**26,)), (torch.bfloat16, (2, 2**26))]
)
def test_a_gradient_of_256_mib_is_read_in_blocks_with_two_random_draws(dtype, shape):
    (mebibytes,) = run_ranks(1, _peak_memory, dtype, shape, backend=None)
    assert mebibytes < 128


def _differs_in_one_block(device):
    grad = torch.ones(3, 2**20 + 5, device=device)
    # Equal gradients may lie differently in memory.
    param = with_grad(grad.T.contiguous().T if dist.get_rank() else grad)
    assert validate(param).ok
    param.grad[2, -1 - dist.get_rank()] = -1
    return validate(param)


def test_two_elements_that_are_swapped_in_the_last_block_show(ranks):
    assert "replicas differ between ranks 0 and 1" in _problems(ranks(2, _differs_in_one_block))


def _odd_attributes(_):
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(f"validate has read {name}")

    class Lazy(dict):
        items = values = __iter__ = None

    model, freed = nn.Linear(1, 1), nn.Parameter(torch.ones(2**20))
    model(torch.ones(1)).backward()
    freed.untyped_storage().resize_(0)
    stray = with_grad(torch.ones(1))
    vars(model).update(by_parameter={freed: stray}, proxy=Touchy(), lazy=Lazy(a=1), many=[Touchy()])
    return [validate(model)]


def test_a_modules_odd_attributes_are_not_run_or_printed():
    (reports,) = run_ranks(1, _odd_attributes, backend=None)
    assert _problems(reports).startswith("by_parameter[...]: it has a gradient, but is not among")


def _no_gradients(device, name):
    job = build(name, device)
    return validate(job.model, **job.options)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "ddp", "pipeline"])
def test_it_is_not_ok_without_any_gradient(ranks, name):
    assert _problems(ranks(2, _no_gradients, name)).startswith("No gradient to clip")


def _list_of_copies(device):
    job = build("fsdp2", device)
    loss = job.loss()
    params = [param for param in job.model.parameters() if param.requires_grad]
    loss.backward()
    job.twin_backward()
    report = validate(params)
    assert report.ok and report.reference_norm == near(job.true_norm())


def test_a_list_that_was_taken_during_a_forward_leads_to_the_shards(ranks):
    ranks(2, _list_of_copies)


def _unused_beside_shards(device):
    params = list(build("fsdp2", device).backward().model.parameters())
    assert validate([*params, nn.Parameter(torch.ones(1, device=device))]).ok


def test_a_plain_parameter_that_is_merely_unused_is_no_problem(ranks):
    ranks(2, _unused_beside_shards)


def _one_stage_without_a_group(device):
    mesh = mesh_of(device, pp=2, dp=2)
    param = with_grad(torch.ones(2, device=device))
    if mesh["pp"].get_local_rank():
        param.grad[0] = dist.get_rank()
    else:
        fsdp_clip.mark_sharded(param, mesh["dp"])
    return validate(param, pp_mesh=mesh["pp"])


def test_a_stage_without_a_group_is_compared_through_the_others(ranks):
    reports = ranks(4, _one_stage_without_a_group)
    assert reports[0].ranks == [0, 1, 2, 3] and "between ranks 2 and 3" in _problems(reports)


def _different_lists(device):
    params = list(build("fsdp2", device).backward().model.parameters())
    return validate(params[dist.get_rank() :])


def test_lists_of_different_lengths_are_reported_and_hang_nobody(ranks):
    assert "different lists" in _problems(ranks(2, _different_lists))
