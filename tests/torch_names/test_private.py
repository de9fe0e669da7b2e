"""The private torch names that we use. A failure here means: update fsdp_clip/_torch."""

import ast
import math
import operator
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fsdp_clip
from fsdp_clip._torch import (
    absent,
    autograd,
    clip_grad,
    compiler,
    ddp,
    dtensor,
    fsdp1,
    fully_shard,
    groups,
    modes,
    modules,
)
from fsdp_clip._torch import scaler as scaling
from fsdp_clip._torch import tensors as operators

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of
from ..support.oracle import with_grad
from .hiding import optional_names


def test_no_other_module_uses_a_private_name_of_torch():
    package = Path(fsdp_clip.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    ours = {"_replace", "_rule", "_ranks"}  # of NamedTuple, and of our old pickles
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            ours.add(node.attr)
    found = []
    for path, tree in trees.items():
        # An adapter is the one home of its framework's private names.
        for node in ast.walk(tree) if path.parent.name not in ("_torch", "integrations") else ():
            names = []
            if isinstance(node, ast.Attribute) and node.attr not in ours:
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            found += [f"{path.name}: {n}" for n in names if n[0] == "_" and n[:2] != "__"]
    assert found == []


def test_this_torch_has_every_name_that_we_could_do_without():
    """A default stands in for these in silence, which costs speed or a feature."""
    paths = optional_names()
    assert len(paths) > 8
    assert [path for path in paths if absent.name_or(None, path) is None] == []
    assert (torch.__version__ >= "2.13") == compiler.CAN_TRACE


def test_the_two_halves_of_torchs_clip():
    for public, private in (clip_grad.MEASURE, clip_grad.SCALE):
        assert getattr(*public) is getattr(*private)


def _terms_of_a_norm(device):
    grad = build("fsdp2", device).backward().model.head.weight.grad
    for order in (1.0, 3.0, math.inf):
        (placement,) = torch.linalg.vector_norm(grad, order).placements
        assert dtensor.order_of_terms(placement) == order


def test_the_terms_of_a_dtensors_norm():
    run_ranks(2, _terms_of_a_norm)


def test_tensor_operators():
    tensors = [torch.tensor([3.0, -4.0])]
    assert operators.foreach_norm(tensors, ord=2, dtype=torch.float64)[0].dtype == torch.float64
    operators.foreach_mul_(tensors, torch.tensor(2.0))
    operators.foreach_clamp_(tensors, 7.0)
    operators.foreach_unscale_(tensors, torch.tensor(0.5))
    assert tensors[0].tolist() == [3.0, -3.5] and operators.version_of(tensors[0]) > 0
    assert operators.stored_values(tensors[0].to_sparse()).tolist() == [3.0, -3.5]
    assert operators.flattened([tensors[0], torch.ones(1, 1)]).tolist() == [3.0, -3.5, 1.0]
    moments = operators.row_moments(torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16))
    assert [moment.item() for moment in moments] == [128.5, 127.5**2]
    leaf = torch.ones(1, requires_grad=True)
    assert operators.is_hooked_by(leaf, leaf.register_hook(print))
    assert operators.supports_foreach(torch.device("cpu"))
    assert not operators.supports_foreach(torch.device("meta"))
    assert tensors[0].untyped_storage() is tensors[0][1:].untyped_storage()
    operators.foreach_copy_(tensors, [torch.ones(2)])
    assert tensors[0].tolist() == [1, 1]
    operators.foreach_zero_(tensors)
    assert tensors[0].tolist() == [0, 0]


def test_modes():
    assert modes.fake_mode() is None and not modes.profiler_is_on()
    with FakeTensorMode() as mode:
        assert modes.fake_mode() is mode and type(torch.ones(1)) in operators.PLAIN_TYPES
        with modes.real_tensors():
            assert torch.ones(1).item() == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert modes.profiler_is_on()
    compiling = modes.never_compiled(torch.compiler.is_dynamo_compiling)
    assert torch.compile(lambda: compiling(), backend="eager")() is False


def test_modules_and_wrappers():
    layer = torch.nn.Linear(1, 1)
    children, parameters = modules.tables_of([layer])
    layer.child, layer.bias = torch.nn.Tanh(), None
    assert list(children) == ["child"] and parameters == {"weight": layer.weight, "bias": None}
    assert modules.scripted_tables_of([layer]) == [children, parameters]
    for wrapper in (torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)):
        assert set(modules.children_of(wrapper)) < modules.WRAPPER_ATTRIBUTES


def test_a_modules_call_and_its_buffers():
    layer, seen = torch.nn.BatchNorm1d(1), []
    layer.register_forward_hook(lambda *_: seen.append("hook"))
    assert modules.buffers_of(layer)["running_mean"] is layer.running_mean
    for is_compiled in (False, True):
        assert compiler.is_compiled_module(layer) == is_compiled
        with modules.calling_through(layer, lambda call, x: seen.append(call(x).shape)):
            layer(torch.ones(2, 1))
        layer(torch.ones(2, 1))
        layer.compile(backend="eager")
    assert seen == ["hook", (2, 1), "hook"] * 2


def test_what_is_compiled():
    assert compiler.is_compiled(torch.compile(lambda: None, backend="eager"))
    assert not compiler.is_compiled(torch.compiler.disable(lambda: None))
    runs = []
    function = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: lambda x: runs.append(x) or graph(x)
    )
    function(torch.ones(1))
    with compiler.nothing_anew():
        function(torch.ones(1)), function(torch.ones(2, 2))
    with torch.compiler.set_stance("force_eager"), compiler.nothing_anew():
        function(torch.ones(1))
    assert len(runs) == 2


def test_autograd():
    leaf, seen = torch.ones(1, requires_grad=True), []
    assert autograd.leaf_behind(leaf.double().grad_fn).variable is leaf
    double = leaf * 2
    assert autograd.leaf_behind(double.grad_fn) is None
    double.register_hook(lambda _: seen.append("old"))
    autograd.hook_first(double, lambda _: seen.append(autograd.is_in_backward()))
    double.backward()
    torch.vmap(lambda x: seen.append(autograd.is_transformed()) or x)(torch.ones(1))
    assert seen == [True, "old", True]
    assert not autograd.is_in_backward() and not autograd.is_transformed()


def test_grad_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD([with_grad(torch.ones(1))])
    assert not scaling.has_scaled(scaler) and scaling.scale_of(scaler, torch.device("cpu")) == 4
    assert not scaling.unscaled_optimizers(scaler)
    scaler.unscale_(optimizer)
    assert scaling.unscaled_optimizers(scaler) == {id(optimizer)}
    assert scaling.verdicts_on(scaler, optimizer) == [0]
    scaling.record(scaler, optimizer, torch.tensor(1.0), stepped=True)
    before = scaling.snapshot(scaler)
    assert scaling.stepped_optimizers(before) == {id(optimizer)}
    with scaling.switched_off(scaler):
        scaler.update()
    assert scaler.get_scale() == 4
    scaler.update()
    assert scaler.get_scale() == 2
    scaling.restore(scaler, before)
    assert scaler.get_scale() == 4 and scaling.verdicts_on(scaler, optimizer) == [1]


def _groups_and_meshes(device):
    epoch = groups.epoch()
    mesh = mesh_of(device, a=2, b=2, c=1)
    assert groups.epoch() != epoch
    live = list(groups.registered_groups())
    assert all(map(groups.was_registered, live)) and groups.store().add("key", 0) == 0
    assert live.index(mesh.get_group("a")) < live.index(mesh.get_group("b"))
    flat = mesh["a", "b"]._flatten("ab")
    assert groups.related_meshes(mesh["a"]) == [mesh, flat]
    assert all(map(groups.is_registered, live))
    extra = dist.new_group()
    epoch = groups.epoch()
    dist.barrier()
    dist.destroy_process_group(extra)
    assert groups.epoch() != epoch and not groups.is_registered(extra)


def _fully_shard(device):
    job = build("hsdp", device)
    gain = job.model.gain
    assert dtensor.local_of(gain).shape == gain.to_local().shape
    assert dtensor.spec_of(gain).placements == gain.placements
    assert dtensor.spec_of(gain).mesh is gain.device_mesh
    (group,) = fully_shard.param_groups(job.model)
    assert group.is_sharded and None in fully_shard.unsharded_parameters([group])
    record = fully_shard.records_in(group)[0]
    assert fully_shard.data_mesh_of(record) == gain.device_mesh
    assert fully_shard.module_of(record) is job.model.embed
    assert not fully_shard.has_gradient(group, record)
    assert fully_shard.all_units() == [*job.model.layers, job.model]
    assert fully_shard.newest_unit()[0]() is job.model
    assert {id(gain), id(job.model.head)} < set(map(id, fully_shard.managed_by(job.model)))
    loss = job.loss()
    pairs = fully_shard.hidden_shards([group])
    assert any(shown is job.model.gain and sharded is gain for shown, sharded in pairs)
    unsharded = fully_shard.unsharded_parameters([group])
    assert not fully_shard.await_reduction([group], unsharded, group.fsdp_params)
    job.model.set_requires_gradient_sync(False)
    loss.backward()
    assert fully_shard.await_reduction([group], unsharded, group.fsdp_params)
    assert not fully_shard.accumulating_parameters([group])
    job.model.set_requires_gradient_sync(True)
    job.loss().backward()
    fully_shard.wait_for_reductions([group])
    job.model.load_state_dict(job.model.to(device).state_dict())
    job.loss().backward()
    # We keep these from one call to the next.
    assert all(map(operator.is_, unsharded, fully_shard.unsharded_parameters([group])))


def _fsdp1(device):
    job = build("fsdp1-hybrid_shard", device)
    (flat,) = fsdp1.flats_of([job.model])
    assert fsdp1.is_flat(flat) and hasattr(flat, fsdp1.FLATTENED)
    assert fsdp1.is_view_of_flat(job.model.head.weight)
    assert fsdp1.originals_of(flat) is None and fsdp1.stand_ins(flat) == [flat]
    assert fsdp1.sharding_group(job.model).size() == fsdp1.replicating_group(job.model).size() == 2
    assert fsdp1.device_of(job.model) == device
    *_, last = members = list(fsdp1.members_of(flat))
    assert (last.module, last.name) == (job.model.head, "bias") and last.parameter is flat
    start, length = [member.span for member in members if member.span[1]][-1]
    assert start + length + flat._shard_numel_padded == len(flat)
    assert set(modules.children_of(job.model)) < modules.WRAPPER_ATTRIBUTES
    with job.model.no_sync():
        job.loss().backward()
    assert fsdp1.any_unreduced([flat])
    job.loss().backward()
    assert not (fsdp1.any_unreduced([flat]) or fsdp1.busy_states([job.model]))
    assert fsdp1.is_built(job.model)
    assert fsdp1.shard_of(flat).data_ptr() == flat.data_ptr() and fsdp1.shard_of(flat) is not flat

    job = build("fsdp1-shard_grad_op-orig", device)
    flats, original = fsdp1.flats_of([job.model]), job.model.gain
    assert not list(fsdp1.hidden_originals(flats))
    job.loss()
    view, hidden = next(fsdp1.hidden_originals(flats))
    assert view is job.model.gain and hidden is original and fsdp1.flat_behind(view) is flats[0]

    unit = build("fsdp1-tp", device).model.layers[0]
    (flat,) = fsdp1.flats_of([unit])
    assert fsdp1.originals_of(flat)[2] is unit.up.weight
    assert list(fsdp1.members_of(flat))[2].spec.placements[0].is_shard()
    dist.barrier()


def _ddp(device):
    job = build("ddp", device)
    model = job.model
    assert ddp.ddp_of(model) is model and not ddp.is_under_join(model)
    with model.join():
        assert ddp.is_under_join(model) and not ddp.has_left_a_join(model)
    assert ddp.has_left_a_join(model) and not ddp.has_ever_reduced(model)
    assert list(map(id, ddp.averaged_by(model))) == list(map(id, model.parameters()))
    around = []
    model.module.register_forward_pre_hook(lambda *_: around.append(ddp.around_this_forward()))
    job.backward()
    assert around == [model] and ddp.has_ever_reduced(model)
    layer = replicate(torch.nn.Linear(1, 1))
    assert ddp.ddp_of(layer) is None and ddp.group_of(layer) is dist.group.WORLD
    layer(torch.ones(1)).backward()
    assert ddp.ddp_of(layer).process_group is dist.group.WORLD


@pytest.mark.parametrize("check", [_groups_and_meshes, _fully_shard, _fsdp1, _ddp])
def test_distributed_internals(check):
    run_ranks(4, check)
