"""A step with a closure on Hugging Face's models with a padded batch, and on wrapped optimizers."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fsdp_clip import GradClipper

from ..replay.jobs import Fault, Switch, place_of
from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.training import bits
from . import training

transformers = pytest.importorskip("transformers")

_SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SMALL, "intermediate_size": 24, "attention_dropout": 0.1}
MODELS = {
    "llama": (lambda: transformers.LlamaConfig(**_LLAMA), "model.layers", "1.mlp.up_proj"),
    "gpt2": (lambda: transformers.GPT2Config(**_SMALL), "transformer.h", "1.attn.c_attn"),
}


def _padded(device, side):
    tokens = torch.randint(3, 32, (3, 7), generator=torch.Generator().manual_seed(dist.get_rank()))
    mask = torch.arange(7) < torch.tensor([[7], [4], [2]])
    mask = mask.flip(1) if side == "left" else mask
    inputs = {"input_ids": tokens * mask, "labels": tokens.where(mask, -100)}
    if side == "additive":  # the library's own masks hold the least finite number instead
        visible = (mask[:, None] & torch.ones(7, 7, dtype=torch.bool).tril())[:, None]
        mask = torch.zeros(visible.shape).masked_fill(~visible, -math.inf)
    return {key: value.to(device) for key, value in (inputs | {"attention_mask": mask}).items()}


def _real_model(device, kind, attention, side, checkpointing):
    config, layers, name = MODELS[kind]
    model = transformers.AutoModelForCausalLM.from_config(config(), attn_implementation=attention)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model, mesh = model.to(device).train(), mesh_of(device, dp=2)
    twin, switch = copy.deepcopy(model), Switch(model.get_submodule(f"{layers}.{name}"), device)
    for each in (model, twin):
        for unit in (*each.get_submodule(layers), each):
            fully_shard(unit, mesh=mesh)
    ours, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, twin))
    clipper, inputs = GradClipper(model, math.inf), _padded(device, side)

    def step(*faults):
        waiting = list(faults)

        def closure():
            fault = waiting.pop(0)
            switch.set(fault if dist.get_rank() == 1 else None)
            model(**inputs, use_cache=False).loss.backward()

        (incident,) = clipper.step(ours, closure=closure).incidents
        return incident

    for phase in ("forward", "backward"):
        fault = Fault(phase, True)
        assert place_of(step(fault, fault)) == (f"{layers}.{name}", phase, 0, [1])
        torch.manual_seed(0)
        assert step(fault, None).replay == "vanished"
        torch.manual_seed(0)
        theirs.zero_grad()
        twin(**inputs, use_cache=False).loss.backward()
        theirs.step()
        assert bits(model, ours) == bits(twin, theirs)


@pytest.mark.parametrize(
    "setting",
    [
        ("llama", "sdpa", "left", True),
        ("llama", "eager", "additive", False),
        ("gpt2", "eager", "left", False),
        ("gpt2", "sdpa", "right", True),
    ],
    ids=lambda setting: "-".join(map(str, setting)),
)
def test_masks_are_no_fault_and_a_planted_nan_is_found(ranks, setting):
    ranks(2, _real_model, *setting)


def _under_accelerate(device):
    from accelerate import Accelerator

    training.act_like_torchrun(device)
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
    twin = copy.deepcopy(model)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
    factors = [math.nan if dist.get_rank() else 1, 1]
    result = GradClipper(model, 9.0).step(
        optimizer, closure=lambda: accelerator.backward(model(torch.ones(2)) * factors.pop(0))
    )
    twin(torch.ones(2)).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    assert result.incidents[0].replay == "vanished" and not optimizer.step_was_skipped
    assert bits(model) == bits(twin)


def test_accelerates_model_and_optimizer():
    run_ranks(2, _under_accelerate)
