"""torchtitan's container of optimizers, and the hooks that its models put on it."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

pytest.importorskip("torchtitan")
pytest.importorskip("torch", minversion="2.14", reason="torchtitan's models need torch 2.14")

from . import on_cpu  # noqa: F401

# isort: split
from torchtitan.components.optim import Adam, AdamW, OptimizersContainer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.models.kimi_k2_7 import build_model_config
from torchtitan.models.kimi_k2_7.qk_clip import register_qk_clip_hook

from fsdp_clip import GradClipper
from fsdp_clip.integrations.torchtitan import GuardedOptim

from ...support.accelerator import expect_syncs
from ...support.harness import run_ranks
from ...support.layouts import build
from ...support.simulation import pose_as_accelerator
from ...support.training import bits, poison


class OwnStep(OptimizersContainer):
    def step(self):
        super().step()


def _steps(device, kind, fused, syncs):
    pose_as_accelerator()
    job, hooked = build("fsdp2", device), []
    members = [Adam.Config(pattern="head"), AdamW.Config(pattern=".*", fused=fused)]
    container = kind(OptimizersContainer.Config(optimizers=members), model_parts=[job.model])
    container.register_step_post_hook(lambda *_: hooked.append(step))
    clipper = GradClipper(job.model, 1.0)
    for step in range(3):
        job.backward(step)
        if step == 1 and dist.get_rank() == 1:
            poison(job.model, math.nan)
        before = bits(job.model, *container)
        with expect_syncs(device, syncs):
            clipper.step(container)
        assert (bits(job.model, *container) == before) == (step == 1)
    assert len(container) == 2 and not any(hasattr(each, "found_inf") for each in container)
    return sorted(set(hooked))


@pytest.mark.parametrize(("fused", "syncs"), [(True, 0), (False, 1)])
def test_a_skip_moves_no_member_and_still_runs_the_hooks(fused, syncs):
    assert run_ranks(2, _steps, OptimizersContainer, fused, syncs) == [[0, 1, 2]] * 2


def test_a_container_with_a_step_of_its_own_is_not_called_on_a_skip():
    assert run_ranks(2, _steps, OwnStep, True, 1) == [[0, 2]] * 2


def _beside_another_flag(device):
    """torchtitan's paged stash skips steps of its own in this way."""
    pose_as_accelerator()
    job, members = build("fsdp2", device), [AdamW.Config(pattern=".*")]
    container = OptimizersContainer.Config(optimizers=members).build(model_parts=[job.model])
    (member,), theirs = container, torch.zeros(())
    container.register_step_pre_hook(lambda *_: setattr(member, "found_inf", theirs))
    container.register_step_post_hook(lambda *_: delattr(member, "found_inf"))
    clipper = GradClipper(job.model, 1.0)
    for they_skip, we_skip in itertools.product((False, True), repeat=2):
        theirs.fill_(they_skip)
        before = bits(job.backward().model)
        clipper.step(container, skip=we_skip)
        assert (bits(job.model) == before) == (they_skip or we_skip)


def test_a_hook_that_sets_found_inf_undoes_no_skip():
    run_ranks(2, _beside_another_flag)


def _qk_clipped(_):
    """Its attention needs a GPU, so the logits that it would record are filled in."""
    context = ParallelismContext(1, 2, 1, 1, 1, 1, 2, enable_sequence_parallel=False)
    model = build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=16)
    attention = model.layers[0].attention.build()
    for param in attention.parameters():
        torch.nn.init.ones_(param)
    fully_shard(attention, mesh=context.get_mesh("dp_shard"))
    optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.0)])
    optim = GuardedOptim.Config(optimizer=optimizer).build(
        model_parts=[attention],
        parallelism_context=context,
        training_steps=2,
        pp_has_last_stage=True,
    )
    register_qk_clip_hook(optim.optimizers, [attention], context)
    recorded = attention.inner_attention.inner_attention.max_attention_logits_H
    for step, logit in enumerate([math.nan, math.inf, 400.0], 1):
        recorded.append(torch.full((attention.n_heads,), logit))
        for param in attention.parameters():
            param.grad = torch.full_like(param, logit)
        before = bits(attention)
        optim.step(torch.ones(()), current_step=step)
        assert (bits(attention) == before) == (step < 3) and not recorded


def test_qk_clipping_brings_no_nan_into_the_weights():
    run_ranks(2, _qk_clipped)
