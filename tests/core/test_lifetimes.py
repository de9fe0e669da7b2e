"""What a call leaves alive, with the collector switched off, and what it does to the process."""

import ast
import copy
import gc
import io
import math
import pickle
import re
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import fsdp_clip
from fsdp_clip import GradClipper, clip_grad_norm_

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, shard
from ..support.models import Net, batch
from ..support.old_torch import HAS_TORCHSCRIPT
from ..support.oracle import near, true_norm, with_grad


@pytest.fixture
def collector_off():
    clip_grad_norm_(with_grad(torch.ones(1)), 1.0)  # this imports torch's compiler, with its cycles
    gc.disable()
    yield
    gc.enable()


def trained(net):
    net(batch(0, 0)).backward()
    return net


def memory_of(module):
    return [weakref.ref(param.untyped_storage()) for param in module.parameters()]


def alive(refs):
    return sum(ref() is not None for ref in refs)


def test_a_plain_model_is_freed_at_once(collector_off):
    net, other = trained(Net()), trained(Net())
    for given in (net, net.parameters(), net.layers, [other, net], [net, other]):
        clip_grad_norm_(given, 1.0)
    GradClipper(net, 1.0, track="layers").clip_()
    fsdp_clip.validate(net)
    parts = [*map(weakref.ref, net.modules()), *memory_of(net)]
    del net, given
    assert alive(parts) == 0  # though `other` keeps a plan that was made for both


@pytest.mark.parametrize(
    "replace",
    [
        lambda net: net.to_empty(device="meta"),
        lambda net: net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True),
        lambda net: [setattr(module, "_parameters", {}) for module in net.modules()],
    ],
)
def test_replaced_parameters_are_freed_without_another_call(collector_off, replace):
    net = trained(Net())
    clipper = GradClipper(net, 1.0, track="layers")
    clipper.clip_()
    clip_grad_norm_(net, 1.0)
    clip_grad_norm_(list(net.parameters()), 1.0)
    memory = memory_of(net)
    replace(net)
    assert alive(memory) == 0


def test_a_layer_that_was_taken_out_goes_with_the_next_call(collector_off):
    net = trained(Net())
    clipper = GradClipper(net, 1.0, track="layers")
    clipper.clip_()
    memory = memory_of(net.layers[1])
    del net.layers[1]
    clip_grad_norm_(net, 1.0)
    assert alive(memory) == 0


def _unsharded_weights_left(device, before_sharding):
    gc.disable()
    net, mesh = Net(depth=3, experts=2), mesh_of(device, dp=2, ep=2)
    if before_sharding == "mark":
        fsdp_clip.mark_sharded(net.experts, mesh["ep"])
        fsdp_clip.mark_sharded(net.layers, mesh["ep"])
    elif before_sharding == "clipper":
        net.clipper = GradClipper(net, 1.0, track="layers")
    else:
        clip_grad_norm_(trained(net), 1.0)
    memory = memory_of(net)
    if before_sharding != "clip":  # as a pipeline's stage does
        del net.layers[2]
    shard(net, mesh["dp"])
    return alive(memory)


@pytest.mark.parametrize("before_sharding", ["mark", "clipper", "clip"])
def test_sharding_frees_the_whole_weights(before_sharding):
    assert run_ranks(4, _unsharded_weights_left, before_sharding) == [0] * 4


def _modules_left(device, name, clipped):
    """Trainers that switch the collector off collect only the young generations."""
    gc.disable()
    job = build(name, device).backward()
    if clipped:
        clip_grad_norm_(job.model, 1.0)
        clip_grad_norm_(list(job.model.parameters()), 1.0)
        GradClipper(job.model, 1.0, track="layers", blame=True).clip_()
    modules = [weakref.ref(module) for module in job.model.modules()]
    del job
    at_once = alive(modules)
    gc.collect(1)
    return at_once, alive(modules)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard-orig", "fsdp1-full_shard", "ddp"])
def test_a_wrapped_model_goes_as_soon_as_it_would_without_us(name):
    assert run_ranks(2, _modules_left, name, True) == run_ranks(2, _modules_left, name, False)


def _mesh_and_group_left(device):
    gc.disable()
    group = dist.new_group([0, 1])
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    param = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    param.grad = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    holders = len(gc.get_referrers(mesh)), len(gc.get_referrers(group, param._spec))
    assert clip_grad_norm_([param], math.inf, process_group=group) == 2
    assert holders == (len(gc.get_referrers(mesh)), len(gc.get_referrers(group, param._spec)))


def test_the_plan_of_a_list_holds_no_mesh_and_no_group():
    run_ranks(2, _mesh_and_group_left)


def test_copies_and_pickles_carry_no_plan():
    net = trained(Net())
    size = len(pickle.dumps(net))
    expected = clip_grad_norm_(net, math.inf)
    data, file = pickle.dumps(net), io.BytesIO()
    assert b"fsdp_clip." not in data and len(data) < size + 64  # an empty attribute
    torch.save(net, file)
    with torch.serialization.safe_globals(list(set(map(type, net.modules())))):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin in (copy.deepcopy(net), pickle.loads(data), loaded):
        assert not twin._fsdp_clip_tree
        assert clip_grad_norm_(trained(twin), math.inf) == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_clipped_model_can_still_be_scripted_and_exported():
    layer, x = Net().layers[0], torch.ones(6)
    layer(x).sum().backward()
    clip_grad_norm_(layer, 1.0)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    if HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.script(layer)(x), layer(x))


@pytest.mark.parametrize("form", ["lists", "one module", "modules that die"])
def test_the_kept_plans_are_bounded(form):
    def churn(count):
        for _ in range(count):
            params = [with_grad(torch.ones(1)) for _ in range(8)]
            old.append((params, list(map(vars, params))))  # so that their ids do not come back
            if form == "lists":  # each of another module
                clip_grad_norm_(nn.ParameterList(params).parameters(), 1.0)
            else:
                module = kept if form == "one module" else nn.ParameterDict()
                module.update({str(index): param for index, param in enumerate(params)})
                clip_grad_norm_(module, 1.0)

    def held_by_us():
        """Not the names that torch's operators leave in the interpreter's attribute cache."""
        gc.collect()  # which empties the interpreter's lists of free objects
        traces = tracemalloc.take_snapshot().statistics("filename")
        sizes = {each.traceback[0].filename: each.size for each in traces}
        return sum(n for name, n in sizes.items() if "fsdp_clip" in name and "kernels" not in name)

    kept, old = nn.ParameterDict(), []
    tracemalloc.start()
    try:
        churn(100)
        settled = held_by_us()
        churn(300)
        assert held_by_us() < 1.2 * settled + 20_000
    finally:
        tracemalloc.stop()


def _frozen_heap(device, given):
    """The harness has frozen all that came before this rank's work."""
    job = build("fsdp1-full_shard-orig", device).backward()
    if given != "the list of a later model":
        gc.freeze()
    frozen, later = gc.get_freeze_count(), [[]]
    if given == "a bare list":
        with pytest.warns(UserWarning, match="undo gc.freeze"):
            norm = clip_grad_norm_(list(job.model.parameters()), math.inf)
    else:
        params = job.model.parameters()
        norm = clip_grad_norm_(params if given == "the generator" else list(params), math.inf)
        assert 0.99 * frozen < gc.get_freeze_count() <= frozen
    assert norm.item() == near(job.true_norm())
    assert any(each is later for each in gc.get_objects())  # we have frozen nothing


@pytest.mark.parametrize("given", ["the generator", "the list of a later model", "a bare list"])
def test_only_a_bare_list_of_a_frozen_fsdp1_model_unfreezes_the_heap(given):
    run_ranks(2, _frozen_heap, given)


def _searches(device, name):
    job, searches, get_objects = build(name, device), [], gc.get_objects
    gc.get_objects = lambda *args: searches.append(None) or get_objects(*args)
    clip_grad_norm_(job.backward().model, 1.0)
    clip_grad_norm_(job.model.parameters(), 1.0)
    assert not searches
    for step in range(3):
        job.backward(step).loss()
        params = list(job.model.parameters())
        perturbation = torch.ones(1, requires_grad=True)
        perturbation.sum().backward()
        for given in (params, params[step:], perturbation):
            clip_grad_norm_(given, 1.0)
    return len(searches)


@pytest.mark.parametrize(
    ("name", "count"), [("fsdp2", 0), ("fsdp1-shard_grad_op-orig", 1), ("ddp", 1)]
)
def test_lists_search_the_heap_once_and_never_under_fully_shard(name, count):
    assert run_ranks(2, _searches, name) == [count] * 2


def _collections_in_a_call(device):
    mesh, params = mesh_of(device, dp=2), []
    for buffer in torch.ones(40, 100, 2).unbind():
        for part in buffer.clone():
            params.append(nn.Parameter(DTensor.from_local(part.clone(), mesh, [Shard(0)])))
            params[-1].grad = DTensor.from_local(part, mesh, [Shard(0)])
    model, collections = nn.ModuleList(nn.ParameterList([param]) for param in params), []
    callbacks, threshold = gc.callbacks.copy(), gc.get_threshold()
    for given in (params, model):
        assert clip_grad_norm_(given, math.inf).item() == near(true_norm([torch.ones(16_000)]))
    assert (gc.callbacks, gc.get_threshold(), gc.isenabled()) == (callbacks, threshold, True)
    gc.collect()
    gc.callbacks.append(lambda phase, info: collections.append(phase))
    for given in (params, model):
        clip_grad_norm_(given, 1.0)
    return collections


def test_thousands_of_tensors_set_off_no_collection():
    assert run_ranks(2, _collections_in_a_call) == [[], []]


def test_only_the_documented_searches_touch_the_collector_and_nothing_reads_raw_memory():
    package = Path(fsdp_clip.__file__).parent
    uses = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "gc":
                uses.add((path.name, f"gc.{node.attr}"))
        assert not re.search(r"\bctypes\b|from gc import", path.read_text())
    assert uses == {
        ("search.py", "gc.get_objects"),  # for the modules of a list, and for the audit
        ("search.py", "gc.get_freeze_count"),
        ("search.py", "gc.unfreeze"),
    }
