"""What a rank sends and receives grows with its parameters plus the ranks, not their product."""

import math
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_clip import GradClipper, mark_sharded, validate

from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.training import poison

BYTES_A_RANK, BYTES_A_PARAMETER = 400, 400
needs_fake_ranks = pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot fake them")


class Traffic(TorchDispatchMode):
    """Adds up the tensors of all collectives, inputs and outputs alike."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            leaves = tree_leaves((args, kwargs))
            self.total += sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        return func(*args, **(kwargs or {}))


class Wide(nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 8) for _ in range(parameters // 2))

    def forward(self, x):
        return sum(layer(x).sum() for layer in self.layers)


def _wrapped(device, layout, parameters):
    """The model, and the options that it needs."""
    model, world = Wide(parameters), dist.get_world_size()
    if layout == "ddp":
        return DDP(model), {}
    if layout == "fsdp1":
        return FSDP(model, device_id=device), {}
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh_of(device, replicate=world // 2, shard=2)), {}
    if layout == "pipeline":  # the stages' names differ
        mesh = mesh_of(device, pp=2, dp=world // 2)
        stage = nn.Sequential(OrderedDict({f"stage{mesh['pp'].get_local_rank()}": model}))
        return fully_shard(stage, mesh=mesh["dp"]), {"pp_mesh": mesh["pp"]}
    ignored = {}
    if layout == "experts":  # each rank has a name of its own
        model.experts = nn.ModuleDict({str(dist.get_rank()): nn.Linear(1, 1, bias=False)})
        mark_sharded(model.experts, dist.group.WORLD)
        ignored = {"ignored_params": set(model.experts.parameters())}
    return fully_shard(model, mesh=mesh_of(device, dp=world), **ignored), {}


def _traffic(device, layout, parameters, log):
    """The bytes of each kind of call."""
    (model, options), found, incidents = _wrapped(device, layout, parameters), {}, []

    def count(name, call):
        with Traffic() as traffic:
            result = call()
        found[name] = traffic.total
        return result

    def backward():
        model.zero_grad()
        model(torch.ones(1)).backward()
        with torch.no_grad():  # the fake backend leaves any values there
            torch._foreach_zero_([p.grad for p in model.parameters() if p.grad is not None])

    reporting = {"on_skip": incidents.append, "incident_log": log, "blame": True, **options}
    clipper = count("building", lambda: GradClipper(model, 1.0, track="parameters", **reporting))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    backward()
    assert not count("a normal step", lambda: clipper.step(optimizer)).skipped
    count("explain", clipper.explain)
    count("validate", lambda: validate(model, **options))
    backward()
    if dist.get_rank() == 0:
        poison(model, math.nan)
    assert count("a reported skip", lambda: clipper.step(optimizer)).skipped
    assert len(incidents[0].explanation.nonfinite) == 1 and len(str(incidents[0])) < 1200
    return found


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "hsdp", "pipeline", "experts"])
def test_on_real_ranks(layout, tmp_path):
    if layout == "experts" and torch.__version__ < "2.7":
        pytest.skip("this torch's fully_shard has no ignored_params")
    few, many = (run_ranks(world, _traffic, layout, 200, tmp_path / "log") for world in (4, 8))
    for call in few[0]:
        growth = max(each[call] for each in many) - min(each[call] for each in few)
        # An added rank's expert is an added parameter, of which `validate` compares more.
        a_rank = BYTES_A_RANK * (4 if (layout, call) == ("experts", "validate") else 1)
        assert few[0][call] > 0 and growth <= 4 * a_rank, (call, growth)


def _one_of_many(_, world, *args):
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    return _traffic(torch.device("cpu"), *args)


@needs_fake_ranks
@pytest.mark.slow
@pytest.mark.parametrize(("layout", "parameters"), [("fsdp2", 60), ("hsdp", 720), ("pipeline", 60)])
def test_on_one_rank_of_4096(layout, parameters, tmp_path):
    """Nothing of ours is replaced. The other ranks seem to have what this one has."""
    (few,), (many,) = (
        run_ranks(1, _one_of_many, world, layout, parameters, tmp_path / "log", backend=None)
        for world in (8, 4096)
    )
    assert many["a normal step"] == few["a normal step"]
    for call in few:
        assert many[call] - few[call] <= BYTES_A_RANK * (4096 - 8), call
        assert call == "validate" or few[call] <= BYTES_A_PARAMETER * parameters, call


def _half_of_4096_are_bad(_):
    """Simulated: in the table of all ranks' norms, every other rank answers with a NaN."""
    dist.init_process_group("fake", rank=0, world_size=4096, store=FakeStore())

    class Peers(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.c10d.allreduce_.default and len(args[0][0]) % 4096 == 0:
                norms, *corners, is_nan, _, _ = args[0][0].view(-1, 4096)
                torch._foreach_zero_([norms, *corners])
                is_nan[1::2] = 1
            return func(*args, **(kwargs or {}))

    (model, _), incidents = _wrapped(torch.device("cpu"), "fsdp2", 40), []
    clipper = GradClipper(model, 1.0, on_skip=incidents.append, blame=True)
    model(torch.ones(1)).backward()
    for param in model.parameters():
        param.grad.to_local().fill_(math.nan)
    with Peers():
        clipper.clip_()
    return incidents[0]


@needs_fake_ranks
def test_an_incident_on_a_rank_of_4096_is_short():
    (incident,) = run_ranks(1, _half_of_4096_are_bad, backend=None)
    assert incident.explanation.suspect_ranks == list(range(1, 4096, 2))
    assert len(str(incident).splitlines()) <= 20 and len(str(incident)) < 1400
