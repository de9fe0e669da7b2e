"""torchtitan's pins break transformers, so this runs from scripts/test-torchtitan."""

import inspect
import math

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("torchtitan")

from torchtitan.components.optim import optimizer as titan_optimizers
from torchtitan.components.optim.optim import Optim
from torchtitan.distributed import ParallelismContext

from fsdp_clip.integrations.torchtitan import GradientClipper

from ...support.harness import run_ranks
from ...support.layouts import shard, split_layers
from ...support.models import Job, Net, twin_of
from ...support.oracle import local, near
from ...support.training import bits, poison
from ...support.watch import Watch


def _train(device, pp, dp, tp):
    for home in (ParallelismContext, Optim):  # without an accelerator, torchtitan assumes CUDA
        vars(inspect.getmodule(home)).update(device_type="cpu", device_module=torch.cpu)
    torch.cpu.empty_cache = lambda: None
    context = ParallelismContext(1, dp, 1, tp, pp, 1, pp * dp * tp, enable_sequence_parallel=False)
    nets = [Net(depth=1 + stage, seed=stage) for stage in range(pp)]
    twins, stage = [twin_of(net) for net in nets], dist.get_rank() // (dp * tp)
    net, mesh = (
        nets[stage],
        context.get_optional_mesh(["dp_shard", "tp"], include_singleton_axes=True),
    )
    job = Job(net, twins, device, mesh["dp_shard"].get_local_rank(), dp)
    if tp > 1:
        split_layers(net.layers, mesh["tp"])
    shard(net, mesh["dp_shard"])
    assert local(net.head.weight).numel() < net.head.weight.numel()

    settings = {"lr": 0.01, "eps": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
    adamw = titan_optimizers.AdamW.Config(pattern=".*", fused=False, foreach=False, **settings)
    optim = Optim.Config(
        optimizer=titan_optimizers.OptimizersContainer.Config(optimizers=[adamw]),
        max_norm=0.3,
        gradient_clipper=GradientClipper.Config(),
    ).build(
        model_parts=[net],
        parallelism_context=context,
        training_steps=4,
        pp_has_last_stage=stage == pp - 1,
    )
    twin_optimizer = torch.optim.AdamW(job.twin.parameters(), **settings)
    for step in range(3):
        job.backward(step)
        twin_optimizer.param_groups[0]["lr"] = float(
            next(iter(optim.optimizers)).param_groups[0]["lr"]
        )
        norm = optim.step(torch.zeros(()), current_step=step)
        assert norm.item() == near(
            torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3).item(), 1e-4
        )
        twin_optimizer.step()
    for param, twin in zip(net.parameters(), twins[stage].parameters(), strict=True):
        torch.testing.assert_close(param.full_tensor().double(), twin, rtol=0, atol=1e-5)

    job.backward(3)
    with Watch() as watch:
        optim.gradient_clipper.clip_grad_norm_(optim.parameters, 1.0, parallelism_context=context)
    assert len(watch.collectives) == 1
    if dist.get_rank() == 0:
        poison(net, math.nan)
    before = bits(net)
    with pytest.raises(RuntimeError, match="not finite"):
        optim.step(torch.zeros(()), current_step=3)
    assert bits(net) == before


@pytest.mark.parametrize(("pp", "dp", "tp"), [(1, 2, 1), (1, 2, 2), (2, 2, 1), (2, 2, 2)])
def test_optim_matches_an_unsharded_run(pp, dp, tp):
    run_ranks(pp * dp * tp, _train, pp, dp, tp)
