"""Like unaware.py, through Accelerate or Trainer:  unaware_frameworks.py FRAMEWORK LAYOUT

The layout is the version of FSDP, "ddp" or "mixed".
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from unaware import MAX_NORM, RATE, STEPS, batch, loss_of, network, report, whole


class Task(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x):
        return {"loss": loss_of(self.network, x)}


def shard(accelerator, version):
    """Accelerate runs DDP when asked for FSDP on the CPU, unless its state is set by hand."""
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.device = PartialState().device = torch.device("cpu")
    options = {"sync_module_states": False, "use_orig_params": True} if version == 1 else {}
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, cpu_ram_efficient_loading=False, **options
    )


def keep_a_layer_whole(trainer):
    layer = trainer.model.network[0]
    trainer.accelerator.state.fsdp_plugin.ignored_modules = [layer]
    for param in layer.parameters():
        param.register_hook(averaged)


def averaged(grad):
    grad = grad / dist.get_world_size()
    dist.all_reduce(grad)
    return grad


def with_accelerate(version):
    accelerator, model, norms = Accelerator(cpu=True), Task(), []
    shard(accelerator, version)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
    unused = torch.nn.Parameter(torch.ones(1))
    for step in range(STEPS):
        accelerator.backward(model(batch(step, dist.get_rank()))["loss"])
        # Under FSDP1, Accelerate sends any list but the whole model's to torch's function.
        parameters = [*model.parameters(), unused]
        norms.append(whole(accelerator.clip_grad_norm_(parameters, MAX_NORM)).item())
        optimizer.step()
        optimizer.zero_grad()
    return model, norms


def like_a_lora_example():
    accelerator, model = Accelerator(cpu=True), Task()
    trained = filter(lambda param: param.requires_grad, model.parameters())
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(trained, RATE))
    for step in range(STEPS):
        accelerator.backward(model(batch(step, dist.get_rank()))["loss"])
        accelerator.clip_grad_norm_(trained, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return model, [0.0] * STEPS


def with_trainer(version, folder):
    from transformers import Trainer, TrainingArguments

    rows = [{"x": x} for step in range(STEPS) for rank in (0, 1) for x in batch(step, rank)]
    settings = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 3, "max_steps": STEPS, "max_grad_norm": MAX_NORM}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = Trainer(Task(), TrainingArguments(folder, use_cpu=True, **settings), None, rows)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    if version != "ddp":
        shard(trainer.accelerator, 2 if version == "mixed" else version)
        trainer.is_fsdp_enabled = True
    if version == "mixed":
        keep_a_layer_whole(trainer)
    trainer.train()
    logs = trainer.state.log_history
    return trainer.model_wrapped, [entry["grad_norm"] for entry in logs if "grad_norm" in entry]


if __name__ == "__main__":
    framework, layout = sys.argv[1:]
    version = int(layout) if layout.isdigit() else layout
    with tempfile.TemporaryDirectory() as folder:
        if framework == "trainer":
            run = with_trainer(version, folder)
        else:
            run = like_a_lora_example() if framework == "lora" else with_accelerate(version)
    report(*run, replicas=2)
