"""Steps whose skip stays on the device: fused optimizers, and CUDA graphs around them."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.optim import SGD, Adagrad, Adam, AdamW

from fsdp_clip import GradClipper, Sigmas

from ..support import graphs
from ..support.accelerator import expect_syncs
from ..support.layouts import build, start
from ..support.models import average_gradients, batch
from ..support.oracle import assert_same_weights, error_of, near, true_norm, with_grad
from ..support.simulation import pose_as_accelerator
from ..support.training import bits, poison


class Configured(AdamW):
    """As in torchtitan, it only changes how it is built."""

    def __init__(self, params, fused):
        super().__init__(params, 0.01, eps=1e-3, fused=fused)


class Counting(Configured):
    calls = 0

    @functools.wraps(AdamW.step)
    def step(self):
        self.calls += 1
        super().step()


# With the host syncs of each step. Until SGD has its momentum, a skip cannot be left to it.
OPTIMIZERS = {
    "adam": (functools.partial(Adam, eps=1e-3), [0] * 5),
    "subclass": (Configured, [0] * 5),
    "own step": (Counting, [1] * 5),
    "sgd": (functools.partial(SGD, lr=0.1, weight_decay=0.1), [0] * 5),
    "momentum": (functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.5), [1, 1, 0, 0, 0]),
    "adagrad": (functools.partial(Adagrad, lr_decay=0.5, eps=1e-3), [0] * 5),
}


def _on_an_accelerator(device):
    if device.type == "cpu":
        pose_as_accelerator()


def _steps(device, kind):
    _on_an_accelerator(device)
    make, syncs = OPTIMIZERS[kind]
    job = build("fsdp1-full_shard", device)
    ours, theirs = make(job.model.parameters(), fused=True), make(job.twin.parameters(), fused=None)
    clipper = GradClipper(job.model, 0.3, skip_above=50.0)
    for step, fault in enumerate([math.nan, None, 1e3, math.inf, None]):
        job.backward(step)
        if fault and dist.get_rank() == 1:
            poison(job.model, fault)
        owners = [job.model, ours] if step else [job.model]  # a first step creates its state
        before = bits(*owners)
        with expect_syncs(device, syncs[step]):
            result = clipper.step(ours)
        assert result.skipped == bool(fault) == (bits(*owners) == before)
        if not fault:
            torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
            theirs.step()
    assert_same_weights(job.model, job.twins[0])
    assert getattr(ours, "calls", 2) == 2 and not hasattr(ours, "found_inf")


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fused_optimizers_skip_without_a_sync(ranks, kind, request):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adagrad_", "CUDA")
    if kind == "adagrad" and "nccl" in request.node.name and not has_kernel:
        pytest.skip("this torch has a fused Adagrad only for the CPU")
    ranks(2, _steps, kind)


def _captured_step(device):
    _on_an_accelerator(device)
    job = build("fsdp2", device)
    ours = AdamW(job.model.parameters(), 0.01, eps=1e-3, fused=True, capturable=True)
    theirs = AdamW(job.twin.parameters(), 0.01, eps=1e-3)
    clipper = GradClipper(job.model, 0.3, skip_above=Sigmas(), track="layers")
    skip = torch.zeros((), dtype=torch.bool, device=device)

    def step():
        return clipper.step(ours, skip=skip)

    def twin_step():
        torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
        theirs.step()

    job.backward()
    graphs.warm_up(device, step)
    twin_step()
    replay = graphs.record(device, step)
    for index, fault in enumerate([None, "nan", None, "asked", None], 1):
        job.model.zero_grad(set_to_none=False)
        job.twin.zero_grad()
        job.loss(index).backward()
        job.twin_backward(index)
        if fault == "nan" and dist.get_rank() == 1:
            poison(job.model, math.nan)
        skip.fill_(fault == "asked" and dist.get_rank() == 0)
        before = bits(job.model, ours)
        result = replay()
        assert result.skipped == bool(fault) == (bits(job.model, ours) == before)
        if not fault:
            assert result.total_norm.item() == near(job.true_norm(), 1e-4)
            twin_step()
    assert_same_weights(job.model, job.twins[0])
    assert result.metrics()["clip/skips"] == 2


def test_a_whole_guarded_step_in_a_cuda_graph(ranks):
    ranks(2, _captured_step)


def _capturing_a_sync(device):
    _on_an_accelerator(device)
    param = with_grad(torch.full((4,), 9.0, device=device))
    fused, plain = AdamW([param], fused=True, capturable=True), SGD([param])
    for optimizer, options in ((plain, {}), (fused, {"on_skip": print})):
        step = functools.partial(GradClipper(param, 1.0, **options).step, optimizer)

        def refused(step=step):
            param.grad.add_(0)  # torch warns of an empty graph
            assert "a CUDA graph cannot capture" in error_of(RuntimeError, step)

        graphs.record(device, refused)()
    assert param.grad.tolist() == [9] * 4


def test_a_step_that_syncs_cannot_be_captured(ranks):
    ranks(1, _capturing_a_sync)


def _captured_backward(device):
    job, incidents = start(device), []
    model, rank = job.model, dist.get_rank()
    options = {"blame": True, "on_skip": incidents.append, "process_group": dist.group.WORLD}
    clipper = GradClipper(model, 1.0, skip_above=20.0, **options)
    tokens, factor = batch(0, rank).to(device), torch.ones((), device=device)

    def backward():
        (model(tokens) * factor).backward()

    def clip():
        average_gradients(model.parameters())
        clipper.clip_()

    graphs.warm_up(device, backward)
    clip()
    replay = graphs.record(device, backward)
    job.twins[0](tokens.cpu()).backward()
    own = true_norm(param.grad for param in job.twin.parameters())
    for culprit, size, micro_batches in ((1, 1e3, 1), (0, math.nan, 1), (None, 1, 1), (0, 1e3, 2)):
        model.zero_grad(set_to_none=False)
        factor.fill_(size if rank == culprit else 1)
        for _ in range(micro_batches):
            replay()
        clip()
        if not math.isnan(size):
            expected = own * factor.item() * math.sqrt(micro_batches)
            assert clipper.explain().rank_norms[rank] == near(expected, 1e-4)
    assert [each.explanation.suspect_ranks for each in incidents] == [[1], [0], [0]]


def test_blame_follows_a_backward_that_a_cuda_graph_replays(ranks):
    ranks(2, _captured_backward)
