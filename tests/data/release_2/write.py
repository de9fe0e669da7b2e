"""How the files in this folder were made. It needs fsdp_clip as of commit 0f65433.

python write.py
"""

import math
import pickle
from pathlib import Path

import torch
from torch import nn

from fsdp_clip import AdaGC, AutoClip, GradClipper, Sigmas, ZClip
from fsdp_clip.integrations.lightning import GradClipCallback

HERE = Path(__file__).parent


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))


def fed(clipper, net, norms):
    for norm in norms:
        for param in net.parameters():
            param.grad = torch.full_like(param, norm / 2)
        result = clipper.clip_()
    return result


def clippers():
    """Each has had the norms 1, 2, 4 and NaN. Its next step, with a norm of 9, is stored too."""
    nets = [model() for _ in range(4)]
    members = {"first": nets[1][0], "second": list(nets[1][1].parameters())}
    made = {
        "adagc": GradClipper(nets[0], AdaGC(warmup_steps=2), skip_above=Sigmas(), blame=True),
        "members": GradClipper(nets[1], {"first": 1.0, "second": 20.0}, clip_by=members),
        "autoclip": GradClipper(nets[2], AutoClip(50.0), track="layers", track_weights=True),
        "list": GradClipper(nets[3].parameters(), ZClip(warmup_steps=2, restart_after=3), 1.0),
    }
    made["autoclip"].note = "a user's own attribute"
    for (name, clipper), net in zip(made.items(), nets, strict=True):
        fed(clipper, net, [1, 2, 4, math.nan])
        before = pickle.dumps((net, clipper))
        state = clipper.state_dict()
        yield name, (before, state, fed(clipper, net, [9]).metrics())


def reports():
    net, incidents = model(), []
    clipper = GradClipper(
        net, 1.0, clip_by="layers", track="layers", skip_above=5.0, on_skip=incidents.append
    )
    result = fed(clipper, net, [8])
    return {"result": result, "incident": incidents[0]}


if __name__ == "__main__":
    callback = GradClipCallback(AutoClip(50.0), track="layers", skip_above=Sigmas())
    objects = {**dict(clippers()), **reports(), "callback": callback}
    (HERE / "objects.pkl").write_bytes(
        pickle.dumps({name: pickle.dumps(value) for name, value in objects.items()})
    )
