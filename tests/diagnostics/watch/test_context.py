"""`context` and `recent_norms`, in the incident and in its line of the log."""

import json
import math
import random
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper

from ...support.harness import run_ranks
from ...support.layouts import mesh_of
from ..test_incidents import read, small_model

MOST = 8192


@pytest.fixture
def kept(tmp_path):
    """What an incident keeps of a context, which must also be what the log keeps."""

    def keep(context):
        log = tmp_path / "log"
        log.unlink(missing_ok=True)
        clipper = GradClipper(small_model(w=[math.nan]), 1.0, incident_log=log)
        (incident,) = clipper.clip_(context=context).incidents
        (line,) = read(log)
        assert line["context"] == incident.context and len(json.dumps(line["context"])) <= MOST
        assert (line["step"], line["reason"]) == (1, "nonfinite")
        return incident.context

    return keep


class Touchy:
    def __getattribute__(self, name):
        raise AssertionError(f"{name} was read")

    def __repr__(self):
        raise AssertionError("it was printed")


class Broken(Mapping):
    __getitem__ = __iter__ = __len__ = None


def test_values_become_plain(kept, device):
    context = {
        "loss": torch.tensor(0.5, device=device, dtype=torch.bfloat16, requires_grad=True) * 1,
        "ids": torch.tensor([[1, 2], [3, 2**60]], device=device),
        "numpy": [np.float32(2), np.arange(2), np.bool_(True)],
        "others": (None, True, range(2), {7}, {"a": {1: 2}}, 2**127),
        "text": [math.nan, torch.tensor(-math.inf), Path("a/b"), b"x", 1j, 10**50],
        ("a", 1): "step",
    }
    assert kept(context) == {
        "loss": 0.5,
        "ids": [[1, 2], [3, 2**60]],
        "numpy": [2.0, [0, 1], True],
        "others": [None, True, [0, 1], [7], {"a": {"1": 2}}, 2**127],
        "text": ["nan", "-inf", "a/b", "b'x'", "1j", str(10**50)],
        "('a', 1)": "step",
    }
    assert kept(None) == kept({}) == {} and kept([1, 2]) == {"value": [1, 2]}


def test_odd_values_stop_nothing(kept):
    circle, freed, unread = {}, torch.ones(4), iter([1])
    circle.update(dict.fromkeys(range(100), circle))
    freed.untyped_storage().resize_(0)
    odd = [Touchy(), Broken(), circle, freed, unread, 10**5000, np.longdouble(1), nn.Linear(1, 1)]
    odd += [torch.ones(2, device="meta"), torch.eye(2).to_sparse(), np.array([id])]
    for value in odd:
        assert kept({"odd": value, "loss": 1.5})["loss"] == 1.5
        assert kept(value)
    assert kept({Touchy(): 1, "a": Touchy()}) == {
        "<unreadable Touchy>": 1,
        "a": "<unreadable Touchy>",
    }
    assert next(unread) == 1


def test_the_longest_values_are_cut(kept):
    ids = list(range(10**6, 10**6 + 500))
    huge = torch.zeros(1).expand(2**20, 2**20), "é" * 10**7, range(10**15), [[0] * 10**4] * 10**4
    for value in huge:
        found = kept({"huge": value, "ids": ids, "loss": 1.5})
        assert list(found) == ["huge", "ids", "loss"] and (found["ids"], found["loss"]) == (
            ids,
            1.5,
        )
        assert '..."' in json.dumps(found["huge"]) and len(json.dumps(found)) > MOST - 300
    assert kept({"text": "x" * 8000}) == {"text": "x" * 8000}
    assert list(kept(dict.fromkeys(range(10**6), 1)))[-1] == "..."


def test_random_contexts_fit(kept):
    def anything(depth):
        size = rng.choice([0, 1, 3, 30 if depth < 2 else 2])
        if depth > 3 or rng.random() < 0.3:
            text = rng.choice('a"\n😀') * rng.choice([1, 50, 3000])
            return rng.choice([text, rng.random() * 1e-300, -(2**128) + 1, torch.ones(size, 99)])
        if rng.random() < 0.5:
            return [anything(depth + 1) for _ in range(size)]
        return {rng.choice("k😀") * rng.randrange(200): anything(depth + 1) for _ in range(size)}

    for seed in range(40):
        rng = random.Random(seed)
        assert kept({"any": anything(0), "loss": 2})["loss"] == 2


def test_what_on_skip_adds_to_it_is_logged_safely(tmp_path):
    def on_skip(incident):
        incident.context.update({(1, 2): torch.arange(2), "itself": incident.context})

    model, log = small_model(w=[math.nan]), tmp_path / "log"
    GradClipper(model, 1.0, on_skip=on_skip, incident_log=log).clip_()
    assert read(log)[0]["context"]["(1, 2)"] == [0, 1]


def test_it_is_not_touched_without_an_incident():
    model = small_model(w=[1.0])
    clipper, optimizer = GradClipper(model, 9.0, on_skip=id), torch.optim.SGD(model.parameters())
    reads = []

    class Counting(dict):
        def items(self):
            reads.append(1)
            return super().items()

    for call in (clipper.step, clipper.before_step):
        assert call(optimizer, context=Counting(a=1)).incidents == [] and not reads
        assert call(optimizer, skip=True, context=Counting(a=1)).incidents[0].context == {"a": 1}
        reads.clear()
    model.w.grad = torch.tensor([math.nan])
    assert GradClipper(model, 1.0).clip_(context=Counting()).incidents == [] and not reads


def test_recent_norms_are_those_of_up_to_32_steps_before(device):
    model, norms = small_model(w=[0.0]).to(device), []
    clipper = GradClipper(model, 1.0, skip_above=90.0, on_skip=id)
    for step in range(1, 51):
        value = {1: 100.0, 4: 100.0, 48: math.inf, 50: 100.0}.get(step, step / 7)
        model.w.grad = torch.full((1,), value, device=device)
        result = clipper.clip_()
        assert [each.recent_norms for each in result.incidents] == [norms[-32:]] * (value > 90)
        norms.append(result.total_norm.item())
        result.total_norm.zero_()  # as a caller may


TEXT = 'a"\\\n{"step": 9}\r\x1b[2J\u2028\udc80%s{0}é'


def _suspects(device, log):
    rank, model = dist.get_rank(), DDP(nn.Linear(1, 1).to(device))
    clipper = GradClipper(model, 1.0, blame=True, incident_log=log)
    context = {"rank": rank, TEXT: TEXT, "huge": "x" * 10**6}
    mesh = mesh_of(device, dp=8)
    if rank == 2:  # no other rank would join a gather of it
        context["shard"] = DTensor.from_local(torch.ones(2, device=device), mesh, [Shard(0)])
    (model(torch.ones(1, device=device)) * (math.nan if rank else 1)).backward()
    (incident,) = clipper.clip_(context=None if rank == 3 else context).incidents
    assert incident.context.get("rank") == (None if rank == 3 else rank)
    assert all(line.isprintable() and len(line) < 200 for line in str(incident).split("\n"))
    assert str(incident).count("\nContext of rank") == 4
    return incident.suspect_contexts


@pytest.mark.slow
def test_every_rank_gets_the_contexts_of_five_suspects_and_text_stays_text(tmp_path):
    first, *others = run_ranks(8, _suspects, tmp_path / "log")
    assert all(each == first for each in others) and list(first) == [1, 2, 4, 5]
    assert (first[2]["shard"], first[5]["rank"], first[5][TEXT]) == ([1, 1], 5, TEXT)
    (line,) = read(tmp_path / "log")
    assert line["suspect_contexts"] == {str(rank): each for rank, each in first.items()}
    assert line["context"]["rank"] == 0
