"""Two pipeline stages with tied embeddings, each sharded with fully_shard, on a GPipe schedule.

torchrun --standalone --nproc-per-node 4 examples/pipeline.py
"""

import argparse

import torch
import torch.distributed as dist
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import fsdp_clip

MICROBATCHES = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    device = start()
    mesh = init_device_mesh(
        device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp")
    )
    stages, index = mesh["pp"], mesh["pp"].get_local_rank()

    model = Transformer().to(device)
    model.head.load_state_dict(model.embed.state_dict())
    del model.layers[str(1 - index)]
    if index == 0:
        tied, model.norm, model.head = model.embed, None, None
    else:
        tied, model.embed, model.position = model.head, None, None
    fsdp_clip.mark_tied(tied, stages)
    fully_shard(model, mesh=mesh["dp"])

    stage = PipelineStage(model, index, 2, device, group=stages.get_group())
    schedule = ScheduleGPipe(
        stage,
        MICROBATCHES,
        loss_fn=lambda logits, targets: loss_of(logits, targets) / MICROBATCHES,
        # Releases that have this option divide by the number of microbatches too.
        **({"scale_grads": False} if hasattr(stage, "scale_grads") else {}),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # process_group is optional. It turns two all-reduces, within and across stages, into one.
    groups = {"pp_mesh": stages, "process_group": dist.group.WORLD}

    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        tokens = batch(step, mesh["dp"].get_local_rank()).to(device)
        if index == 0:
            schedule.step(tokens[:, :-1].contiguous())
        else:
            schedule.step(target=tokens[:, 1:])
        dist.all_reduce(tied.weight.grad.to_local(), group=stages.get_group())
        norm = fsdp_clip.clip_grad_norm_(model, 1.0, **groups)
        optimizer.step()
        say(f"step {step:4}  norm {norm.item():.6f}")

    report = fsdp_clip.validate(model, **groups)
    say(f"validate {report}")
    finish()
    raise SystemExit(not report.ok)


if __name__ == "__main__":
    main()
