"""`patch`, called from Python."""

import contextlib
import io
import math
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fsdp_clip

from ..integrations.training import Regression, act_like_torchrun, samples, shard_under_accelerate
from ..support.harness import run_command, run_ranks, start_group
from ..support.layouts import build, mesh_of, start, world_size, wrap
from ..support.models import Net
from ..support.oracle import (
    assert_clipped,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    with_grad,
)
from ..support.watch import Watch
from .auditing import be_impatient


def clippers():
    return (
        torch.nn.utils.clip_grad_norm_,
        torch.nn.utils.clip_grad.clip_grad_norm_,
        FSDP.clip_grad_norm_,
        torch.nn.utils.get_total_norm,
        torch.nn.utils.clip_grads_with_norm_,
        torch.amp.GradScaler.scale,
        dist.init_process_group,
    )


def is_ours(clip):
    return clip(with_grad(torch.ones(1, dtype=torch.bfloat16)), 1.0).dtype == torch.float32


def test_undo_and_nesting():
    originals, finders = clippers(), list(sys.meta_path)
    with fsdp_clip.patch() as outer:
        kept = torch.nn.utils.clip_grad_norm_
        assert is_ours(kept) and not set(clippers()) & set(originals)
        inner = fsdp_clip.patch()
        outer.undo()
        outer.undo()
        assert is_ours(kept)
        inner.undo()
    assert clippers() == originals and sys.meta_path == finders and not is_ours(kept)


def _same_type(device, name):
    job = build(name, device)
    with fsdp_clip.patch():
        before = snapshot(job.backward().model.parameters())
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), max_norm=0.1, norm_type=3)
    first = next((p for p in job.model.parameters() if isinstance(p, DTensor)), None)
    if first is not None:
        assert norm.device_mesh == first.device_mesh
        assert all(placement.is_replicate() for placement in norm.placements)
        norm = norm.full_tensor()
    assert type(norm) is torch.Tensor and norm.item() == near(job.true_norm(3))
    assert_clipped(before, job.true_norm(3), 0.1)


@pytest.mark.parametrize(
    "name", ["ddp", "hsdp", "fsdp2-tp-some-layers", "fsdp1-full_shard-orig", "fsdp1-hybrid_shard"]
)
def test_the_result_has_the_type_that_torchs_had(ranks, name):
    ranks(world_size(name), _same_type, name)


def _as_released(device):
    job = build("fsdp2", device).backward()
    with fsdp_clip.patch():
        norm = torch.nn.utils.clip_grad_norm_(job.model, 1e9)
    assert type(norm) is torch.Tensor and norm.item() == near(job.true_norm())

    first, second = (build("fsdp1-full_shard-orig", device).backward() for _ in range(2))
    given = [*first.model.parameters(), *second.model.layers[0].up.parameters()]
    twins = [*first.twin.parameters(), *second.twins[0].layers[0].up.parameters()]
    expected = true_norm([param.grad for param in twins])
    assert fsdp_clip.clip_grad_norm_(given, 1e9).item() == near(expected)
    with fsdp_clip.patch():
        assert torch.nn.utils.clip_grad_norm_(given, 1e9).item() == near(expected)


def test_a_module_gives_a_plain_norm_and_a_list_may_span_two_models(ranks):
    ranks(2, _as_released)


def _beside_frozen_dtensors(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).to(device)
    fully_shard(model[0].requires_grad_(False), mesh=mesh_of(device, dp=2))
    for has_gradients in (False, True):
        if has_gradients:
            model(torch.ones(2, device=device)).sum().backward()
        for parameters in (model.parameters, lambda: list(model.parameters())):
            expected = torch.nn.utils.clip_grad_norm_(parameters(), 1e9)
            with fsdp_clip.patch(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No gradient to clip")
                norm = torch.nn.utils.clip_grad_norm_(parameters(), 1e9)
            assert type(norm) is type(expected) and norm.item() == near(expected.item())


def test_the_type_follows_the_gradients_and_not_the_parameters(ranks):
    ranks(2, _beside_frozen_dtensors)


def _an_unpatched_peer(device, name):
    be_impatient()
    job = build(name, device).backward()
    before = snapshot(job.model.parameters())
    if dist.get_rank() == 0:
        with fsdp_clip.patch(), Watch() as watch:
            message = error_of(
                RuntimeError, torch.nn.utils.clip_grad_norm_, job.model.parameters(), 0.1
            )
            assert torch.nn.utils.clip_grad_norm_(with_grad(torch.ones(4)), 1.0) == 2  # needs none
        assert "but not on ranks [1]" in message and "python -m fsdp_clip" in message
        assert not watch.collectives
    assert_scaled(before, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1-full_shard", "fsdp2"])
def test_an_unpatched_peer_is_refused_before_anything_is_sent(ranks, name):
    ranks(2, _an_unpatched_peer, name)


def _a_slow_peer(device):
    be_impatient()
    with fsdp_clip.patch():
        start_group("gloo", "first")
        job = build("fsdp1-full_shard", device).backward()
        time.sleep(3 * dist.get_rank())
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
    assert norm.item() == near(job.true_norm())


@pytest.mark.slow
def test_a_patched_peer_may_be_as_slow_as_it_likes():
    run_ranks(2, _a_slow_peer, backend=None)


def _a_part(device):
    job = build("fsdp1-full_shard-orig", device).backward()
    part, twin = list(job.model.layers[0].up.parameters()), job.twins[0].layers[0].up
    before, expected = snapshot(part), true_norm(param.grad for param in twin.parameters())
    with fsdp_clip.patch():
        assert torch.nn.utils.clip_grad_norm_(part, 0.01).item() == near(expected)
    assert_clipped(before, expected, 0.01)


def test_a_part_of_fsdp1s_parameters_gives_its_own_norm(ranks):
    ranks(2, _a_part)


def _only_the_last_bias_trains(device, by, all_call):
    be_impatient()
    net = Net().requires_grad_(False)
    net.head.bias.requires_grad_(True)  # rank 1 holds all of it
    job = start(device, net)
    job.model = wrap(job.model, device, use_orig_params=True)
    params = [param for param in job.backward().model.parameters() if by(param)]
    before, clip = snapshot(params), lambda: torch.nn.utils.clip_grad_norm_(params, 0.01)
    assert len(params) == (1 if by is is_trainable else dist.get_rank())
    with fsdp_clip.patch():
        if all_call:
            assert clip().item() == near(job.true_norm())
        elif params:
            assert "also with an empty list" in error_of(ValueError, clip)
    assert_clipped(before, job.true_norm(), 0.01 if all_call else math.inf)


def is_trainable(param):
    return param.requires_grad


def has_a_gradient(param):
    return param.grad is not None


@pytest.mark.parametrize(
    ("by", "all_call"), [(is_trainable, True), (has_a_gradient, True), (has_a_gradient, False)]
)
def test_filtered_lists_of_fsdp1_work_and_a_rank_that_stays_away_is_no_hang(ranks, by, all_call):
    ranks(2, _only_the_last_bias_trains, by, all_call)


def _part_through_accelerate(device):
    from accelerate import Accelerator

    act_like_torchrun(device)
    accelerator, twin = Accelerator(cpu=True), Regression().double()
    shard_under_accelerate(accelerator, 1, device)
    model, rows = accelerator.prepare(Regression()), samples(2)[:2]
    model(**rows[dist.get_rank()])["loss"].backward()
    for row in rows:
        (twin(**{key: value.double() for key, value in row.items()})["loss"] / 2).backward()
    bias = model.head.bias  # only rank 1 holds any of it
    part = [bias] if bias.grad is not None and bias.numel() else []
    assert len(part) == dist.get_rank()
    rest = snapshot(param for param in model.parameters() if param is not bias)
    before, expected = snapshot(part), true_norm([twin.head.bias.grad])
    with fsdp_clip.patch():
        assert accelerator.clip_grad_norm_(part, 0.01).item() == near(expected)
    assert_clipped(before, expected, 0.01)
    assert_scaled(rest, 1)


@pytest.mark.slow
def test_any_part_of_fsdp1s_parameters_through_accelerate():
    pytest.importorskip("accelerate")
    run_ranks(2, _part_through_accelerate)


@pytest.mark.slow
def test_accelerate_is_patched_once_something_else_imports_it():
    pytest.importorskip("accelerate")
    script = """
import sys, torch, fsdp_clip
patch = fsdp_clip.patch()
assert "accelerate" not in sys.modules
from accelerate import Accelerator
original = Accelerator.clip_grad_norm_.__wrapped__
patch.undo()
print(Accelerator.clip_grad_norm_ is original)
"""
    assert run_command(sys.executable, "-c", script).splitlines()[-1] == "True"


def _audit_of(values):
    with contextlib.redirect_stderr(io.StringIO()) as output, fsdp_clip.patch(audit=True):
        for value in values:
            torch.nn.utils.clip_grad_norm_(with_grad(value), 1.0)
    return [line for line in output.getvalue().splitlines() if not line.startswith(" ")]


def test_the_audit_spends_its_three_verdicts_on_finite_norms_above_zero():
    values = [0.0, math.nan, 1.0, math.inf, 2.0, 3.0, 4.0]
    verdicts = _audit_of(torch.tensor([value]) for value in values)
    assert [line.rpartition(" ")[2] for line in verdicts] == ["1.", "2.", "3."]


def test_the_audit_finds_an_overflow_in_16_bits():
    (verdict,) = _audit_of([torch.full((4,), 6e4, dtype=torch.float16)])
    assert "wrong" in verdict and "gave inf" in verdict and "true norm is 120000" in verdict


def _compiled(device):
    job = build("fsdp2", device).backward()
    with fsdp_clip.patch():
        clip = torch.compile(
            lambda: torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1),
            fullgraph=True,
            backend="aot_eager",
        )
        before = snapshot(job.model.parameters())
        assert clip().full_tensor().item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch keeps the graph break")
@pytest.mark.slow
def test_a_patched_clip_still_compiles(ranks):
    ranks(2, _compiled)
