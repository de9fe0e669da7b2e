"""TRL's SFTTrainer with LoRA on two sharded ranks, beside one process with torch's own clip."""

import pytest
import torch
import torch.distributed as dist

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")

import datasets
import transformers
from trl import SFTConfig, SFTTrainer

from fsdp_clip.integrations.transformers import attach

from ..support.harness import run_ranks
from ..support.oracle import local, near, whole_weights
from .training import act_like_torchrun, logged, save_a_tiny_model, shard_under_accelerate


def _finetune(device, folder):
    world = dist.get_world_size() if dist.is_initialized() else 1
    if world > 1:
        act_like_torchrun(device)
    args = SFTConfig(
        str(folder / "out"),
        per_device_train_batch_size=2 // world,
        max_steps=4,
        max_grad_norm=0.01,
        optim="sgd",
        learning_rate=5.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    rows = torch.randint(5, (8, 6), generator=torch.Generator().manual_seed(0)).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    trainer = SFTTrainer(
        peft.get_peft_model(model, lora),
        args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder, pad_token="?"),
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    if world > 1:
        shard_under_accelerate(trainer.accelerator, 2, device, layer="GPT2Block")
        trainer.is_fsdp_enabled = True
        attach(trainer, track="layers")
    trainer.train()
    if world > 1:
        adapters = [param for param in trainer.model.parameters() if param.requires_grad]
        assert adapters and all(2 * local(param).numel() == param.numel() for param in adapters)
        assert logged(trainer, "clip/rate") == [1] * 4
    return logged(trainer, "grad_norm"), whole_weights(trainer.model)


def test_sft_with_lora_matches_an_unsharded_run(tmp_path):
    save_a_tiny_model(tmp_path)
    ((expected_norms, expected_weights),) = run_ranks(1, _finetune, tmp_path, backend=None)
    for norms, weights in run_ranks(2, _finetune, tmp_path):
        assert norms == near(expected_norms, 1e-4)
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)
