"""How the files in this folder were made. It needs fsdp_clip as of commit 8e50023.

torchrun --standalone --nproc-per-node 2 write.py
"""

import math
import pickle
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fsdp_clip
from fsdp_clip import GradClipper, ZClip
from fsdp_clip.integrations.lightning import GradClipCallback

HERE = Path()  # relative, as a checkpoint stores its own path


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))


def fed(clipper, net, norms):
    for norm in norms:
        for param in net.parameters():
            param.grad = torch.full_like(param, norm / 2)
        result = clipper.clip_()
    return result


def pickles():
    net, used_net = model(), model()
    used = GradClipper(used_net, ZClip(None, warmup_steps=3), track="layers")
    fed(used, used_net, [1, 2, 4, 30, math.nan])
    resumed = GradClipper(net, ZClip(None, warmup_steps=3), track="layers", skip_above=50.0)
    resumed.load_state_dict(used.state_dict())
    callback = GradClipCallback(ZClip(None, warmup_steps=3), track="layers", skip_above=50.0)
    callback.load_state_dict(used.state_dict())
    reporting_net = model()
    reporting = GradClipper(reporting_net, 1.0, track="layers")
    params = list(model().parameters())
    return {
        "zclip": ZClip(2.0, 0.9, 3.0, 7),
        "result": fed(reporting, reporting_net, [4]),
        "explanation": reporting.explain(2),
        "report": fsdp_clip.validate(reporting_net),
        "clipper": (net, resumed),
        "used clipper": (used_net, used),
        "list clipper": (params, GradClipper(params, 3.0, 1.0, max_consecutive_skips=1)),
        "callback": callback,
    }


if __name__ == "__main__":
    objects = {name: pickle.dumps(value) for name, value in pickles().items()}
    dist.init_process_group("gloo")
    marked, net = model(), model()
    fsdp_clip.mark_sharded(marked[0], dist.group.WORLD)
    fsdp_clip.mark_tied(marked[1].weight, dist.group.WORLD)
    clippers = {
        "fixed": GradClipper(net, 3.0),
        "zclip": GradClipper(net, ZClip(None, 0.97, 2.5, 3)),
    }
    for each in clippers.values():
        fed(each, net, [1, 2, 4, 30, math.nan])
    dcp.save(clippers, checkpoint_id=HERE / "checkpoint")
    if dist.get_rank() == 0:
        (HERE / "objects.pkl").write_bytes(pickle.dumps(objects))
        torch.save(marked, HERE / "marked_model.pt")
    dist.destroy_process_group()
