"""transformers' own tensor parallelism is right or refused, in whichever release is installed."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
pytest.importorskip("torch", minversion="2.7", reason="transformers cannot split a model on it")

import fsdp_clip
from fsdp_clip.integrations.transformers import attach

from ..support.harness import run_ranks
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot, true_norm
from .training import act_like_torchrun, logged

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
HAS_PLAIN_SHARDS = (5, 1) <= RELEASE < (5, 16)
TOKENS = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    path = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def _load(device, folder):
    """The split model, and the norm of its whole float64 twin."""
    act_like_torchrun(device)
    twin = transformers.LlamaForCausalLM.from_pretrained(folder).double()
    twin(**BATCH).loss.backward()
    options = {"tp_plan": "auto"}
    if RELEASE >= (5, 15):
        options = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)}
    torch._C._get_accelerator = lambda *_: device  # a CUDA build says "cuda" without a GPU too
    model = transformers.LlamaForCausalLM.from_pretrained(folder, **options)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, DTensor) != HAS_PLAIN_SHARDS
    assert len(weight if HAS_PLAIN_SHARDS else weight.to_local()) == 16
    return model.train(), twin, true_norm(param.grad for param in twin.parameters())


def _by_hand(device, folder):
    model, twin, expected = _load(device, folder)
    model(**BATCH).loss.backward()
    before = snapshot(model.parameters())
    if HAS_PLAIN_SHARDS:
        for given in (model, model.parameters(), model.model.layers[0]):
            assert "5.16 or later" in error_of(ValueError, fsdp_clip.clip_grad_norm_, given, 0.1)
        assert_scaled(before, 1)
        pairs = zip(model.parameters(), twin.parameters(), strict=True)
        fsdp_clip.mark_sharded(
            [own for own, whole in pairs if own.shape != whole.shape], dist.group.WORLD
        )
    assert fsdp_clip.clip_grad_norm_(model.parameters(), math.inf).item() == near(expected)
    assert fsdp_clip.clip_grad_norm_(model, 0.1).item() == near(expected)
    assert_clipped(before, expected, 0.1)


def test_the_function_on_a_model_that_transformers_has_split(folder):
    run_ranks(2, _by_hand, folder)


def _in_the_trainer(device, folder):
    model, _, expected = _load(device, folder)
    options = {"logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), max_steps=1, use_cpu=True, **options)
    if hasattr(accelerate, "ParallelismConfig"):  # it takes any device but the CPU
        accelerate.ParallelismConfig._validate_accelerator = lambda *_: None
    model._tp_size = 2  # 5.16 forgets this, and its Trainer then fails without us
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    trainer = transformers.Trainer(
        model, args, lambda _: BATCH, train_dataset=range(64), optimizers=(optimizer, None)
    )
    trainer.model_accepts_loss_kwargs = False  # so that its loss is the model's own
    attach(trainer)
    if HAS_PLAIN_SHARDS:
        assert "5.16 or later" in error_of(ValueError, trainer.train)
    else:
        trainer.train()
        assert logged(trainer, "grad_norm") == near([expected])


def test_transformers_trainer_on_a_model_that_it_has_split(folder):
    run_ranks(2, _in_the_trainer, folder)
