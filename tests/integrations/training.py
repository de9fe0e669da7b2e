"""One small regression task, and its unsharded float64 run with torch's own clip."""

import contextlib
import logging
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ..support.oracle import local, near, true_norm, whole_weights

STEPS, ACCUMULATION, BAD_STEP, MAX_NORM = 6, 2, 2, 0.5
GROUP_LIMITS = {"layers": 0.05, "head": 0.8}
ADAMW = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.0}


class Stage(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(4, width)

    def forward(self, x):
        return self.linear(x.tanh())


class Regression(nn.Module):
    _no_split_modules = ("Stage",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(Stage(4), Stage(4))
        self.head = nn.Linear(4, 2)

    def forward(self, x, labels):
        return {"loss": (self.head(self.layers(x)) - labels).square().mean()}


def samples(world):
    """Each rank takes every `world`-th. One of them, on the last rank, is NaN."""
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(STEPS * ACCUMULATION * world, 6, generator=generator)
    rows[BAD_STEP * ACCUMULATION * world + world - 1, -1] = math.nan
    return [{"x": row[:4], "labels": row[4:]} for row in rows]


def unsharded_run(world, max_norm=MAX_NORM):
    """The norms and final weights of a run that leaves out the NaN step."""
    model, data, norms = Regression().double(), samples(world), []
    optimizer, size = torch.optim.AdamW(model.parameters(), **ADAMW), ACCUMULATION * world
    for step in range(STEPS):
        rows = data[step * size : (step + 1) * size]
        model(**{key: torch.stack([r[key] for r in rows]).double() for key in rows[0]})[
            "loss"
        ].backward()
        norms.append(true_norm(param.grad for param in model.parameters()))
        for name, limit in (max_norm if isinstance(max_norm, dict) else {"": max_norm}).items():
            torch.nn.utils.clip_grad_norm_(model.get_submodule(name).parameters(), limit)
        if step != BAD_STEP:
            optimizer.step()
        optimizer.zero_grad()
    assert math.isnan(norms[BAD_STEP]) and max(norms) > MAX_NORM
    return norms, [param.detach() for param in model.parameters()]


def assert_matches(model, norms, max_norm=MAX_NORM, tolerance=1e-4):
    world = dist.get_world_size() if dist.is_initialized() else 1
    expected_norms, expected_weights = unsharded_run(world, max_norm)
    assert norms == near(expected_norms[-len(norms) :], tolerance)
    actual, expected = whole_weights(model), torch.cat([w.flatten() for w in expected_weights])
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_sharded(model):
    held = sum(local(param).numel() for param in model.parameters())
    assert 0 < held <= 0.7 * sum(param.numel() for param in Regression().parameters())


def act_like_torchrun(device):
    world, index = os.environ["WORLD_SIZE"], os.environ["RANK"]
    os.environ.update(LOCAL_WORLD_SIZE=world, LOCAL_RANK=index, MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT="0", TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    if device.type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"


def shard_under_accelerate(accelerator, version, device, layer="Stage"):
    """accelerate runs DDP when asked for FSDP on the CPU, unless its state is set by hand."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.device = PartialState().device = device
    options = {"sync_module_states": False, "use_orig_params": True} if version == 1 else {}
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=[layer],
        state_dict_type="SHARDED_STATE_DICT",
        cpu_ram_efficient_loading=False,
        **options,
    )


def skip_unless_it_can_resume(version):
    release = pytest.importorskip("accelerate").__version__
    if version == 2 and tuple(map(int, release.split(".")[:2])) < (1, 13):
        pytest.skip("before 1.13, Accelerate loads no optimizer state under fully_shard")


@contextlib.contextmanager
def warnings_logged():
    reports, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: reports.append(record.getMessage())
    logging.getLogger("fsdp_clip").addHandler(handler)
    yield reports
    logging.getLogger("fsdp_clip").removeHandler(handler)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["one", "two", "three", "four", "?"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=2, n_head=2, n_positions=16)
    config.update(dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0))
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
