"""OLMo-core's whole Trainer on a tiny model:  unaware_olmo_core.py LAYOUT FOLDER"""

import hashlib
import json
import sys
import time

import torch
import torch.distributed as dist
from olmo_core.config import DType
from olmo_core.data import TextDataLoaderBase
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig, prepare_training_environment
from olmo_core.train.callbacks import Callback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerTensorParallelConfig,
    TransformerTrainModuleConfig,
)

STEPS, LENGTH, VOCABULARY = 4, 16, 128


class Tokens(TextDataLoaderBase):
    total_batches = STEPS

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def reshuffle(self, epoch=None, **_):
        self._epoch = epoch

    def _iter_batches(self):
        return map(self._batch, range(STEPS))

    def get_mock_batch(self):
        return self._batch(STEPS)

    def _batch(self, step):
        generator = torch.Generator().manual_seed(100 * step + self.dp_rank)
        return {"input_ids": torch.randint(VOCABULARY, (2, LENGTH), generator=generator)}


class Norms(Callback):
    def log_metrics(self, step, metrics):
        if "optim/total grad norm" in metrics:
            NORMS.append(metrics["optim/total grad norm"])


NORMS = []


def main(layout, folder):
    prepare_training_environment(seed=0, backend="gloo", shared_filesystem=True)
    kind = DataParallelType("fsdp" if layout == "tp" else layout)
    shards = {"shard_degree": 2, "num_replicas": 2} if layout == "hsdp" else {}
    model = TransformerConfig.llama_like(
        d_model=32, vocab_size=VOCABULARY, n_layers=2, n_heads=2, hidden_size_multiple_of=16
    )
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=LENGTH,
        max_sequence_length=LENGTH,
        optim=AdamWConfig(lr=0.01),
        max_grad_norm=0.1,
        dp_config=TransformerDataParallelConfig(name=kind, reduce_dtype=DType.float32, **shards),
        tp_config=TransformerTensorParallelConfig(degree=2) if layout == "tp" else None,
    ).build(model.build(init_device="meta"), device=torch.device("cpu"))
    group = module.dp_process_group
    loader = Tokens(
        collator=None,
        work_dir=folder,
        global_batch_size=2 * LENGTH * dist.get_world_size(group),
        dp_world_size=dist.get_world_size(group),
        dp_rank=dist.get_rank(group),
    )
    config = TrainerConfig(
        folder, device="cpu", max_duration=Duration.steps(STEPS), no_checkpoints=True
    )
    config.with_callback("norms", Norms()).build(module, loader).fit()

    weights = [get_full_tensor(param).tolist() for param in module.model.parameters()]
    digest = hashlib.sha256(json.dumps(weights).encode()).hexdigest()
    result = {"rank": dist.get_rank(), "weights": digest, "norms": NORMS}
    sys.__stdout__.write(f"\nresult {json.dumps(result)}\n")
    sys.__stdout__.flush()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.1)  # or gloo may abort the exit: see docs/errors.md


if __name__ == "__main__":
    main(*sys.argv[1:])
