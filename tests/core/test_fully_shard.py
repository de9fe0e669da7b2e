import math
import os

import pytest
import torch
from expecttest import assert_expected_inline
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fsdp_clip
from fsdp_clip import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

from ..support.layouts import build, mesh_of, shard, start, world_size
from ..support.models import Net
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot, true_norm
from ..support.watch import Watch


def _left_unsharded(device, name, how):
    job = build(name, device)
    sharded = list(job.model.parameters())
    clipper = fsdp_clip.GradClipper(job.model, math.inf, track="layers")
    job.model.set_reshard_after_backward(how != "no reshard")
    job.backward()
    if how == "eval forward":
        with torch.no_grad():
            job.loss(1)
    assert job.model.gain is not sharded[0]
    before = snapshot(sharded)
    filtered = [param for param in job.model.parameters() if param.grad is not None]
    assert "a filter by `.grad`" in error_of(RuntimeError, clip_grad_norm_, filtered, 0.1)
    assert clipper.clip_().total_norm.item() == near(job.true_norm())
    assert fsdp_clip.validate(job.model).ok
    assert clip_grad_norm_([job.model, *sharded], 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


@pytest.mark.parametrize("how", ["no reshard", "eval forward"])
@pytest.mark.parametrize("name", ["fsdp2", "fsdp2-tp"])
def test_a_module_that_shows_unsharded_parameters(ranks, name, how):
    ranks(world_size(name), _left_unsharded, name, how)


def _parts_of_a_model(device):
    job, other = build("fsdp2", device), build("fsdp2", device)
    model, twin, shards = job.model, job.twins[0], list(job.model.parameters())
    other.model.set_requires_gradient_sync(False)
    other.backward()
    job.backward().loss(1)
    copies = [model.head.weight, model.layers[0].up.bias]
    expected = true_norm([twin.head.weight.grad, twin.layers[0].up.bias.grad])
    assert clip_grad_norm_(copies, None).item() == near(expected)
    layers = near(true_norm(param.grad for param in twin.layers.parameters()))
    assert clip_grad_norm_(model.layers.parameters(), None).item() == layers
    assert clip_grad_norm_(torch.optim.SGD(model.layers.parameters()), None).item() == layers

    model.reshard()  # the list outlasts the moment at which it was taken
    meant = model.head.weight, model.layers[0].up.bias
    rest = snapshot(param for param in shards if not any(param is each for each in meant))
    before = snapshot(meant)
    assert clip_grad_norm_(copies, 0.01).item() == near(expected)
    assert_clipped(before, expected, 0.01)
    assert_scaled(rest, 1)


def test_a_list_stands_only_for_its_own_parameters(ranks):
    ranks(2, _parts_of_a_model)


def _stale_lists(device):
    job = start(device)
    unsharded = list(job.model.parameters())
    fully_shard(job.model.layers[0], mesh=mesh_of(device, dp=2))
    partly = list(job.model.parameters())
    fully_shard(job.model.layers[1], mesh=mesh_of(device, dp=2))
    fully_shard(job.model, mesh=mesh_of(device, dp=2))
    replaced = list(job.model.parameters())
    job.backward()
    assert clip_grad_norm_(replaced, None).item() == near(job.true_norm())
    job.model.zero_grad()
    job.model.load_state_dict(job.model.state_dict(), assign=True)
    before = snapshot(job.backward().model.parameters())
    for given in (unsharded, partly, replaced, torch.optim.SGD(unsharded)):
        assert "are stale" in error_of(RuntimeError, clip_grad_norm_, given, 0.1)
    assert_scaled(before, 1)
    assert clip_grad_norm_(list(job.model.parameters()), None).item() == near(job.true_norm())


def test_a_list_whose_parameters_were_replaced_is_refused(ranks):
    ranks(2, _stale_lists)


def _half_of_a_unit(device):
    job, mesh = start(device), mesh_of(device, dp=2)
    fully_shard(list(job.model.layers), mesh=mesh)
    fully_shard(job.model, mesh=mesh).set_reshard_after_backward(False)
    job.backward()
    expected = true_norm(param.grad for param in job.twins[0].layers[0].parameters())
    assert clip_grad_norm_(job.model.layers[0], math.inf).item() == near(expected)
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())


def test_one_of_two_modules_that_were_sharded_together(ranks):
    ranks(2, _half_of_a_unit)


def _unsynced(device, how):
    if how == "no all-reduce":
        job = build("hsdp", device)
        switch = job.model.set_requires_all_reduce
    else:
        job = start(device)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float64 if how == "upcast" else None)
        switch = shard(
            job.model, mesh_of(device, dp=4), mp_policy=policy
        ).set_requires_gradient_sync
    switch(False)
    job.loss(0).backward()
    switch(True)
    message = error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    job.loss(1).backward()
    job.twin_backward(0)
    job.twin_backward(1)
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    return message


@pytest.mark.parametrize("how", ["no sync", "upcast", "no all-reduce"])
def test_gradients_that_await_their_sync_are_refused(ranks, how):
    assert_expected_inline(
        ranks(4, _unsynced, how)[0],
        """fully_shard has not reduced these gradients: the last backward ran with gradient sync off. Call set_requires_gradient_sync(True) before the last backward of a step, and clip after it.""",
    )


class TwoTasks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

    def forward(self, x, task):
        return self.heads[task](x).sum()


def _unsynced_in_part_of_a_unit(device):
    model = TwoTasks().to(device)
    fully_shard(model, mesh=mesh_of(device, dp=2))
    x = torch.ones(2, device=device)
    model(x, 0).backward()
    model.set_requires_gradient_sync(False)
    model(x, 1).backward()
    model.set_requires_gradient_sync(True)
    return error_of(RuntimeError, clip_grad_norm_, model, 0.1)


def test_synced_gradients_do_not_vouch_for_the_rest_of_their_unit(ranks):
    assert "has not reduced these gradients" in ranks(2, _unsynced_in_part_of_a_unit)[0]


def _in_two_halves(device):
    job = build("fsdp2-tp-some-layers", device).backward()
    params = list(job.model.parameters())
    before = snapshot(params)
    norm = get_total_norm(param.grad for param in params)
    assert norm.item() == near(job.true_norm())
    assert get_total_norm(params, 3).item() == near(true_norm(job.twin.parameters(), 3))
    with Watch() as watch:
        clip_grads_with_norm_(params, 0.1, norm)
    assert_clipped(before, job.true_norm(), 0.1)
    assert not watch.collectives

    head = list(job.model.head.parameters())
    sharded_norm = torch.nn.utils.get_total_norm([param.grad for param in head])
    before, expected = snapshot(head), sharded_norm.full_tensor().item()
    clip_grads_with_norm_(head, 0.001, sharded_norm)
    assert_clipped(before, expected, 0.001)
    fsdp_clip.clip_grad_value_(job.model, 1e-4)
    assert clip_grad_norm_(params, math.inf, math.inf).item() == near(1e-4)


def test_measuring_and_scaling_apart(ranks):
    ranks(4, _in_two_halves)


def _tensors_per_unit(device):
    os.environ["FSDP_CLIP_KERNELS"] = "foreach"  # whose calls are operators, and can be watched
    job = start(device, Net(depth=5))
    shard(job.model, mesh_of(device, dp=2))
    job.backward()
    with Watch(keep=True) as watch:
        clip_grad_norm_(job.model.layers, 0.01)
    return [len(args[0]) for name, args, _ in watch.calls if name == "_foreach_mul_"]


def test_a_unit_goes_to_the_kernels_as_one_tensor(ranks):
    assert ranks(2, _tensors_per_unit)[0] == [5]


def _bad_orders_and_groups(device):
    job = build("fsdp2-tp", device).backward()
    mesh = job.model.layers[0].up.weight.device_mesh
    first_rank = torch.distributed.new_group([0])
    with Watch() as watch:
        messages = [
            error_of(ValueError, clip_grad_norm_, job.model, 1, **arguments)
            for arguments in (
                {"norm_type": 0},
                {"norm_type": -math.inf},
                {"pp_mesh": mesh},
                {"pp_mesh": mesh.get_group(1)},
                {"process_group": mesh.get_group(0)},
                {"process_group": first_rank},
            )
        ]
    assert not watch.collectives
    return "\n".join(messages)


def test_bad_orders_and_groups_raise_before_communicating(ranks):
    assert_expected_inline(
        ranks(4, _bad_orders_and_groups)[1],
        """\
norm_type=0.0 is not a norm that shards can add up. Use an order above 0.
norm_type=-inf is not a norm that shards can add up. Use an order above 0.
pp_mesh must be a 1-D DeviceMesh or a ProcessGroup, but this mesh has 2 axes. Select one, as in mesh["name"].
A parameter is sharded over ranks [0, 1], which overlap pp_mesh (ranks [0, 1]). pp_mesh must hold one rank of each pipeline stage.
process_group (ranks [1, 3]) does not hold whole copies of the model, which is split over ranks [1, 3] and ranks [0, 1]. Pass the group of all ranks that hold it.
This rank is not a member of process_group. Pass the group that includes it.""",
    )


def _finalized_by_hand(device, layout, async_op):
    job = build(layout, device)
    job.model.set_manual_backward_finalization(True)
    job.model.set_requires_gradient_sync(False)
    for step in range(2):
        job.loss(step).backward()
        job.twin_backward(step)
    job.model.set_requires_gradient_sync(True)
    assert "finalize_backward()" in error_of(RuntimeError, clip_grad_norm_, job.model, 0.1)
    job.model.finalize_backward(async_op=async_op)  # the clip waits, if the caller has not
    before = snapshot(job.model.parameters())
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="finalize_backward came with torch 2.15")
@pytest.mark.parametrize(("layout", "world"), [("fsdp2", 2), ("hsdp", 4)])
@pytest.mark.parametrize("async_op", [False, True])
def test_gradients_that_await_a_manual_finalization_are_refused(ranks, layout, world, async_op):
    ranks(world, _finalized_by_hand, layout, async_op)


def _with_a_dtype_of_their_own(device):
    job = start(device)
    job.model.bfloat16()
    for param in job.model.parameters():
        param.grad_dtype = torch.float32
    shard(job.model, mesh_of(device, dp=2))
    job.loss().backward()
    grads = [param.grad.full_tensor() for param in job.model.parameters()]
    assert {grad.dtype for grad in grads} == {torch.float32}
    before, expected = snapshot(job.model.parameters()), true_norm(grads)
    assert clip_grad_norm_(job.model, 0.1).item() == near(expected)
    assert_clipped(before, expected, 0.1)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="fully_shard ignores grad_dtype before 2.15")
def test_gradients_that_are_wider_than_their_parameters(ranks):
    ranks(2, _with_a_dtype_of_their_own)
