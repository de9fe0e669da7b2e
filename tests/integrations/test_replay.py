"""A step with a closure on Hugging Face's models with a padded batch, and on wrapped optimizers."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fsdp_clip import GradClipper

from ..diagnostics.replay.jobs import Fault, Switch, place_of
from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.oracle import assert_same_weights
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


def _through_wrappers(model, optimizer, backward, scaler):
    """A spike that vanishes, an overflow, a spike that repeats and a normal step, on one rank."""
    twin = copy.deepcopy(model.module).cpu()
    theirs = torch.optim.AdamW(twin.parameters(), 0.1)
    clipper, faults = GradClipper(model, 0.5, skip_above=20.0), [1e3, 1, math.inf, 1e3, 1e3, 1]
    if scaler is None:  # then that is no overflow, and runs again
        faults.insert(2, math.inf)

    def closure():
        factor = faults.pop(0)
        backward(model(torch.ones(2)).float().square().sum() * (factor if dist.get_rank() else 1))

    results = [clipper.step(optimizer, closure=closure) for _ in range(4)]
    replays = [incident.replay for result in results for incident in result.incidents]
    assert replays == ["vanished", None if scaler else "repeated", "repeated"] and not faults
    for _ in range(2):
        theirs.zero_grad()
        twin(torch.ones(2)).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        theirs.step()
    assert_same_weights(model.module, twin)
    assert scaler is None or scaler.get_scale() == 32


def _under_accelerate(device, scaled):
    from accelerate import Accelerator

    training.act_like_torchrun(device)
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
    if scaled:  # it makes one only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    _through_wrappers(model, optimizer, accelerator.backward, accelerator.scaler)
    assert not optimizer.step_was_skipped


def _under_fabric(device, scaled):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    training.act_like_torchrun(device)
    plugins, scaler = [], None
    if scaled:  # in float32, so that the weights compare
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        plugins[0].forward_context, plugins[0]._desired_input_dtype = nullcontext, torch.float32
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=plugins)
    fabric.launch()
    model = torch.nn.Linear(2, 1)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.1))
    _through_wrappers(model, optimizer, fabric.backward, scaler)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_frameworks_model_optimizer_and_scaler(framework, scaled):
    pytest.importorskip(framework)
    run_ranks(2, _under_accelerate if framework == "accelerate" else _under_fabric, scaled)


def _first_step_under_accelerate(device):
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
    run_ranks(2, _first_step_under_accelerate)
