"""The functions inside torch.compile: one graph over many steps, and the eager result."""

import math
import os

import pytest
import torch
import torch._inductor.compile_fx  # once, and not on every rank
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

import fsdp_clip
from fsdp_clip import clip_grad_norm_

from ..support.harness import GPUS, restart_group, run_ranks
from ..support.layouts import build, mesh_of, with_experts, world_size
from ..support.models import Net, batch
from ..support.oracle import (
    assert_clipped,
    assert_same_weights,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    with_grad,
)

traces = pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch keeps the graph break")


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture(scope="module", autouse=True)
def _warm_compiler():
    """Its first use takes seconds, which forked ranks are then spared."""
    if not GPUS:
        torch.compile(lambda x: x + 1)(torch.ones(1))
        torch.compiler.reset()


def _one_graph(device, name, form, backend):
    job = build(name, device)
    params = list(job.model.parameters())

    @torch.compile(fullgraph=True, backend=backend)
    def clip(limit):
        given = {"module": job.model, "list": params}.get(form, job.model.parameters())
        return clip_grad_norm_(given, limit, **job.options)

    counters.clear()
    for step, limit in enumerate([0.1, 100.0, 0.2, 0.3, 0.4]):
        before = snapshot(job.backward(step).model.parameters())
        eager = clip_grad_norm_(job.model, math.inf, **job.options)
        norm = clip(torch.tensor(limit))
        assert (type(norm), norm.dtype) == (torch.Tensor, torch.float32) and norm == eager
        assert norm.item() == near(job.true_norm())
        assert_clipped(before, job.true_norm(), limit)
    assert graphs() == 1


@traces
@pytest.mark.parametrize(
    ("name", "form", "backend"),
    [
        ("ddp", "module", "inductor"),
        ("fsdp2", "module", "inductor"),
        ("fsdp2-3-ranks", "generator", "aot_eager"),
        ("tp", "list", "inductor"),
        ("fsdp2-tp-some-layers", "module", "aot_eager"),
        ("experts-by-hand-fsdp2", "module", "aot_eager"),
        ("pipeline-empty-stage", "module", "aot_eager"),
    ],
)
def test_one_graph_gives_the_eager_result(ranks, name, form, backend):
    ranks(world_size(name), _one_graph, name, form, backend)


def _multiplied(device, backend):
    job = build("fsdp2", device)
    optimizer, twin = torch.optim.SGD(job.model.parameters()), job.twins[0]

    @torch.compile(fullgraph=True, backend=backend)
    def clip(tokens):
        first = clip_grad_norm_(optimizer, None, multiply_by=2 / tokens)
        factors = {job.model: 3.0, job.model.head: 1 / tokens}
        return first, clip_grad_norm_(job.model, 0.01, multiply_by=factors)

    counters.clear()
    for step in range(3):
        job.backward(step)
        first, second = clip(torch.tensor(step + 4.0, device=device))
        assert first.item() == near(job.true_norm() * 2 / (step + 4))
        for name, param in twin.named_parameters():
            param.grad *= 6 / (step + 4) ** (1 + name.startswith("head"))
        assert second.item() == near(job.true_norm())
        assert true_norm(p.grad.full_tensor() for p in job.model.parameters()) == near(0.01, 1e-4)
    assert graphs() == 1

    of_a_list = torch.compile(
        lambda: clip_grad_norm_(optimizer, 1.0), fullgraph=True, backend=backend
    )
    of_a_list()
    job.model.set_requires_gradient_sync(False)
    job.loss().backward()
    assert "has not reduced" in error_of(RuntimeError, of_a_list)


@traces
def test_multiply_by_and_an_optimizer_break_no_graph(ranks):
    ranks(2, _multiplied, "aot_eager")


def _two_calls_on_marked_experts(device, backend):
    job = with_experts(device, mesh_of(device, ep=2), by_hand=True)
    ignored = {job.model.experts.weight}
    fully_shard(job.model, mesh=mesh_of(device, dp=2), ignored_params=ignored)
    job.backward()
    params = list(job.model.parameters())

    @torch.compile(fullgraph=True, backend=backend)
    def clip(correct):
        norm = fsdp_clip.get_total_norm([param.grad for param in params])
        fsdp_clip.clip_grads_with_norm_(params, 0.01, correct(norm))

    before, true = snapshot(params), job.true_norm()
    assert "has not measured" in error_of(ValueError, clip, lambda norm: norm)
    assert_scaled(before, 1)
    clip(lambda norm: norm * 0 + true)
    assert_clipped(before, true, 0.01)


@traces
def test_a_norm_that_is_not_whole_is_refused_in_a_graph_too(ranks):
    ranks(2, _two_calls_on_marked_experts, "inductor")


def _a_rank_with_nothing(device, two_calls):
    expert = nn.Linear(4, 2, bias=False, device=device)
    fsdp_clip.mark_sharded(expert, dist.group.WORLD)
    if dist.get_rank() == 0:
        expert.weight.grad = torch.ones_like(expert.weight)
    params = [param for param in expert.parameters() if param.grad is not None]
    if two_calls:
        norm = fsdp_clip.get_total_norm([param.grad for param in params])
        clip = torch.compile(fsdp_clip.clip_grads_with_norm_, backend="aot_eager")
        assert "has not measured" in error_of(ValueError, clip, expert, 1.0, norm)
    else:
        clip = torch.compile(lambda: clip_grad_norm_(params, None, 1), backend="aot_eager")
        assert clip() == 8


@traces
@pytest.mark.parametrize("two_calls", [False, True])
def test_a_rank_without_gradients_joins_the_others_in_a_graph_too(ranks, two_calls):
    ranks(2, _a_rank_with_nothing, two_calls, deadline=60)


@traces
def test_a_second_run_on_uneven_shards_does_not_get_another_ranks_cached_graph(tmp_path):
    for _ in range(2):
        run_ranks(2, _cached, tmp_path)


def _cached(device, folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    model = fully_shard(nn.Linear(2, 3, bias=False), mesh=mesh_of(device, dp=2))
    model(torch.ones(2)).sum().backward()
    norm = torch.compile(lambda: clip_grad_norm_(model, 1.0), fullgraph=True)()
    assert norm.item() == near(6**0.5) and true_norm([model.weight.grad.full_tensor()]) == near(1)


def _whole_step(device, backend):
    """Gradients are changed before the clip and used after it, all in one graph."""
    job = build("fsdp2", device)

    def step(model, clip):
        for param in model.parameters():
            param.grad.mul_(3)
        norm = clip(model.parameters(), 0.5)
        for param in model.parameters():
            param.sub_(param.grad)
        return norm

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for index in range(3):
        job.backward(index)
        with torch.no_grad():
            expected = step(job.twin, torch.nn.utils.clip_grad_norm_)
            assert compiled(job.model, clip_grad_norm_).item() == near(expected.item())
    assert_same_weights(job.model, job.twin)


@traces
def test_with_the_update_in_the_same_graph(ranks):
    ranks(2, _whole_step, "inductor")


@traces
def test_the_dtype_of_a_total_norm():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def measure(values):
        return fsdp_clip.get_total_norm(values, dtype=torch.float64)

    values = torch.full((3,), 0.1)
    norm = measure([values])
    assert norm.dtype == torch.float64 and norm.item() == near(values.double().norm().item())


def _the_other_functions(device):
    job = build("fsdp2-tp-some-layers", device)
    params = list(job.model.parameters())

    @torch.compile(fullgraph=True, backend="aot_eager")
    def in_halves():
        norm = fsdp_clip.get_total_norm([param.grad for param in params], 3)
        fsdp_clip.clip_grads_with_norm_(params, 0.1, norm)
        return norm

    @torch.compile(fullgraph=True, backend="aot_eager")
    def by_value():
        fsdp_clip.clip_grad_value_(job.model, 1e-4)
        return clip_grad_norm_(job.model, math.inf, "inf")

    counters.clear()
    for step in range(2):
        before = snapshot(job.backward(step).model.parameters())
        assert in_halves().item() == near(job.true_norm(3))
        assert_clipped(before, job.true_norm(3), 0.1)
        assert by_value().item() == near(1e-4)
    assert graphs() == 2


@traces
def test_the_other_three_functions(ranks):
    ranks(4, _the_other_functions)


def _plain(_):
    net = Net()
    clip = torch.compile(lambda limit: clip_grad_norm_(net, limit, 2, True), fullgraph=True)
    counters.clear()
    for step in range(5):
        net.zero_grad()
        net(batch(step, 0)).backward()
        expected, before = true_norm(p.grad for p in net.parameters()), snapshot(net.parameters())
        assert clip(0.1 * (1 + step)).item() == near(expected)
        assert_clipped(before, expected, 0.1 * (1 + step))
    assert graphs() <= 2  # the compiler first takes a number for a constant
    net.gain.grad.fill_(math.nan)
    before = snapshot(net.parameters())
    assert "non-finite" in error_of(RuntimeError, clip, 1.0)
    assert "0 or more" in error_of(ValueError, clip, -1.0)
    assert_scaled(before, 1)

    shared = torch.tensor([3.0, 4.0])
    pair = [with_grad(shared), with_grad(shared.view(2))]
    torch.compile(lambda: clip_grad_norm_(pair, 1.0), fullgraph=True)()
    assert true_norm(param.grad for param in pair) == near(1.0)


@traces
def test_a_plain_model_a_changing_limit_errors_and_shared_memory():
    run_ranks(1, _plain, backend=None)


def _changes(device):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    measure = torch.compile(
        lambda: clip_grad_norm_(model, math.inf, 1), fullgraph=True, backend="aot_eager"
    )

    def count():
        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        return measure().item()

    assert count() == 4
    fsdp_clip.mark_sharded(model[0], dist.group.WORLD)
    assert count() == 6
    model[1].bias.requires_grad_(False)
    model.append(nn.Linear(2, 1))
    assert count() == 8
    restart_group("second")
    assert count() == 8

    mesh = mesh_of(device, tp=2)
    model[1].weight = nn.Parameter(DTensor.from_local(torch.ones(1, 1), mesh, [Replicate()]))
    assert count() == 8
    model[1].weight.grad = DTensor.from_local(torch.ones(1, 1), mesh, [Partial()])
    assert measure() == 9


@traces
def test_a_changed_model_is_traced_again():
    run_ranks(2, _changes)


def _unused_result(device):
    """A stage without gradients ignores the norm, and must still join the all-reduce."""
    params = [with_grad(torch.tensor([3.0, 4.0]))] * dist.get_rank()

    @torch.compile(fullgraph=True)
    def clip(x):
        clip_grad_norm_(params, 2.5, pp_mesh=dist.group.WORLD)
        return x + 1

    clip(torch.ones(1))
    dist.barrier()
    assert [param.grad.tolist() for param in params] == [near([1.5, 2.0])] * dist.get_rank()


@traces
def test_the_all_reduce_stays_when_its_result_is_unused():
    run_ranks(2, _unused_result)


def _unreduced(device):
    job = build("fsdp2", device).backward()
    clip = torch.compile(
        lambda: clip_grad_norm_(job.model, 0.1), fullgraph=True, backend="aot_eager"
    )
    clip()
    job.model.set_requires_gradient_sync(False)
    job.loss().backward()
    assert "has not reduced" in error_of(RuntimeError, clip)


@traces
def test_a_compiled_call_still_refuses_gradients_that_await_their_sync(ranks):
    ranks(2, _unreduced)


def _with_a_break(device, name):
    job = build(name, device)
    clipper = fsdp_clip.GradClipper(job.model, 100.0)

    @torch.compile(backend="aot_eager")
    def step():
        norms = clipper.clip_().total_norm + clip_grad_norm_(job.model, 100.0)
        given = job.model if name == "fsdp2" else job.model.parameters()
        return norms + clip_grad_norm_(given, 0.1)

    for index in range(3):
        before = snapshot(job.backward(index).model.parameters())
        if index == 2 and name == "fsdp2":
            with torch.no_grad():
                job.loss()  # the module now shows copies, and the call has to be an eager one
        assert step().item() == near(3 * job.true_norm())
        assert_clipped(before, job.true_norm(), 0.1)
    params = list(job.model.parameters())
    bad = torch.compile(lambda: clip_grad_norm_(params, 1.0, pp_mesh="pp"), backend="aot_eager")
    assert "must be a 1-D DeviceMesh" in error_of(TypeError, bad)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "fsdp1-full_shard-orig"])
def test_what_cannot_be_traced_is_a_graph_break_and_stays_right(ranks, name):
    ranks(2, _with_a_break, name)


def _another_group(device, as_mesh):
    mesh = mesh_of(device, rows=2, columns=2)
    param = with_grad(torch.full((1,), 2.0 ** dist.get_rank()))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def clip(stages):
        return clip_grad_norm_([param], math.inf, 1.0, pp_mesh=stages)

    for name in ("rows", "columns", "rows", "columns"):
        group = mesh.get_group(name)
        expected = sum(2**rank for rank in dist.get_process_group_ranks(group))
        assert clip(mesh[name] if as_mesh else group) == expected


@traces
@pytest.mark.parametrize("as_mesh", [False, True])
def test_another_group_is_traced_again(as_mesh):
    run_ranks(4, _another_group, as_mesh)
