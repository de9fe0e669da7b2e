"""How objects.pkl, incidents.jsonl and count.pt were made. It needs fsdp_clip as of commit dd0145b.

python write_guard.py
"""

import io
import math
import os
import pickle
import socket
from pathlib import Path

import torch
from torch import nn

from fsdp_clip import AdaGC, GradClipper, Sigmas
from fsdp_clip.integrations._pretraining import UnsyncedClipper
from fsdp_clip.integrations._stored_count import StoredCount
from fsdp_clip.integrations.lightning import GradClipCallback


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))


def fed(clipper, nets, norms):
    for norm in norms:
        for param in nn.ModuleList(nets).parameters():
            param.grad = torch.full_like(param, norm / 2)
        result = clipper.clip_()
    return result


def clippers():
    """Each has had 20 small norms and a NaN. Its next step, with a norm of 0.5, is stored too."""
    for name, count, max_norm, options in [
        ("sigmas", 1, 1.0, {"skip_above": Sigmas(), "watch_ranks": True}),
        ("two models", 2, AdaGC(warmup_steps=2), {"track": "layers"}),
        ("flags", 1, True, {"skip_above": True, "max_consecutive_skips": True}),
        ("log", 1, 1.0, {"incident_log": "no such folder/log"}),
    ]:
        nets = [model() for _ in range(count)]
        clipper = GradClipper(nets, max_norm, **options)
        fed(clipper, nets, [0.01] * 20 + [math.nan])
        before, state = pickle.dumps((nets, clipper)), clipper.state_dict()
        yield name, (before, state, fed(clipper, nets, [0.5]).metrics())


def incident():
    net, factors = model(), [math.nan] * 3 + [1.0]
    clipper = GradClipper(net, 1.0, incident_log="incidents.jsonl", blame=True)

    def closure():
        net(torch.ones(1) * factors.pop(0)).backward()

    results = [clipper.step([], closure=closure, context={"sample": 7}) for _ in range(2)]
    return results[0].incidents[0]


def torchtitans_count():
    """As GuardedOptim puts it into a checkpoint."""
    options = {"norm_type": 2.0, "blame": False, "track_weights": False, "watch_ranks": False}
    net, host = model(), UnsyncedClipper(1.0, {**options, "skip_above": Sigmas()})
    host.bind_to_world([net], None)
    for step, norm in enumerate([1, math.nan, 2], 1):
        host.begin(step)
        host.end(fed(host.clipper, [net], [norm]))
    count, stored = StoredCount(3), io.BytesIO()
    torch.save(host.whole_state(), stored)
    count.clipper = stored.getvalue()
    return count


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    socket.gethostname = lambda: "node0"
    callback = GradClipCallback(1.0, skip_above=Sigmas())
    objects = {**dict(clippers()), "incident": incident(), "callback": callback}
    pickled = {name: pickle.dumps(value) for name, value in objects.items()}
    Path("objects.pkl").write_bytes(pickle.dumps(pickled))
    torch.save(torchtitans_count(), "count.pt")
