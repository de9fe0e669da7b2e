"""The private torch names that we use. A failure here means: update fsdp_clip/_private.py."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_clip import _private

from .support.harness import run_ranks
from .support.layouts import build, mesh_of
from .support.oracle import with_grad


def test_no_other_module_uses_a_private_name_of_torch():
    package = Path(_private.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    ours = {"_replace"}  # of NamedTuple
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            ours.add(node.attr)
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree) if path.name != "_private.py" else ():
            names = []
            if isinstance(node, ast.Attribute) and node.attr not in ours:
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            found += [f"{path.name}: {n}" for n in names if n[0] == "_" and n[:2] != "__"]
    assert found == []


def test_tensor_operators():
    tensors = [torch.tensor([3.0, -4.0])]
    assert _private.foreach_norm(tensors, 2, torch.float64)[0].dtype == torch.float64
    _private.foreach_mul_(tensors, torch.tensor(2.0))
    _private.foreach_clamp_(tensors, 7.0)
    _private.foreach_unscale_(tensors, torch.tensor(0.5))
    assert tensors[0].tolist() == [3.0, -3.5] and _private.version_of(tensors[0]) > 0
    assert _private.stored_values(tensors[0].to_sparse()).tolist() == [3.0, -3.5]
    assert _private.flattened([tensors[0], torch.ones(1, 1)]).tolist() == [3.0, -3.5, 1.0]
    moments = _private.row_moments(torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16))
    assert [moment.item() for moment in moments] == [128.5, 127.5**2]
    assert _private.base_of(tensors[0][1:]) is tensors[0]
    assert _private.supports_foreach(torch.device("cpu"))
    assert not _private.supports_foreach(torch.device("meta"))
    assert tensors[0].untyped_storage() is tensors[0][1:].untyped_storage()


def test_modes():
    assert _private.fake_mode() is None and not _private.profiler_is_on()
    with FakeTensorMode() as mode:
        assert _private.fake_mode() is mode and type(torch.ones(1)) in _private.PLAIN_TYPES
        with _private.real_tensors():
            assert torch.ones(1).item() == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert _private.profiler_is_on()
    compiling = _private.never_compiled(torch.compiler.is_dynamo_compiling)
    assert torch.compile(lambda: compiling(), backend="eager")() is False


def test_modules_and_wrappers():
    layer = torch.nn.Linear(1, 1)
    assert list(vars(layer)[_private.PARAMETERS]) == ["weight", "bias"]
    for wrapper in (torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)):
        assert set(vars(wrapper)[_private.CHILDREN]) < _private.WRAPPER_ATTRIBUTES


def test_grad_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD([with_grad(torch.ones(1))])
    assert _private.loss_scale(scaler, torch.device("cpu")) == 4
    assert not _private.is_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert _private.is_unscaled(scaler, optimizer)
    _private.record_unscaled(scaler, optimizer, torch.tensor(1.0))
    scaler.update()
    assert scaler.get_scale() == 2


def _groups_and_meshes(device):
    epoch = _private.group_epoch()
    mesh = mesh_of(device, a=2, b=2, c=1)
    assert _private.group_epoch() != epoch
    groups = list(_private.live_groups())
    assert groups.index(mesh.get_group("a")) < groups.index(mesh.get_group("b"))
    flat = mesh["a", "b"]._flatten("ab")
    assert _private.related_meshes(mesh["a"]) == [mesh, flat] and _private.has_groups(mesh)


def _fully_shard(device):
    job = build("hsdp", device)
    gain = job.model.gain
    assert _private.local_of(gain).shape == gain.to_local().shape
    assert _private.spec_of(gain).placements == gain.placements
    assert _private.spec_of(gain).mesh is gain.device_mesh
    (group,) = _private.param_groups(job.model)
    assert group.is_sharded and _private.usual_gradients([gain]) == ([0], [None])
    loss = job.loss()
    pairs = _private.hidden_shards(group)
    assert any(shown is job.model.gain and sharded is gain for shown, sharded in pairs)
    assert not _private.awaits_reduction(group)
    job.model.set_requires_gradient_sync(False)
    loss.backward()
    assert _private.awaits_reduction(group)


def _fsdp1(device):
    job = build("fsdp1-hybrid_shard", device)
    flat = _private.flat_of(job.model)
    assert _private.is_flat(flat) and hasattr(flat, _private.FLATTENED)
    assert _private.is_view_of_flat(job.model.head.weight)
    assert _private.originals_of(flat) is None and _private.stand_ins(flat) == [flat]
    assert [group.size() for group in _private.groups_of(job.model)] == [2, 2]
    last = _private.members_of(flat)[-1]
    assert (last.module, last.param_name) == (job.model.head, "bias")
    held = [span for span in _private.member_spans(flat) if span.numel_in_shard]
    assert held[-1].offset_in_shard + held[-1].numel_in_shard + _private.padding_of(flat) == len(
        flat
    )
    assert set(vars(job.model)[_private.CHILDREN]) < _private.WRAPPER_ATTRIBUTES
    with job.model.no_sync():
        job.loss().backward()
    assert _private.is_unreduced(flat)
    job.loss().backward()
    assert not _private.is_unreduced(flat)

    unit = build("fsdp1-tp", device).model.layers[0]
    flat = _private.flat_of(unit)
    assert _private.originals_of(flat)[2] is unit.up.weight
    assert _private.member_specs(flat)[2].placements[0].is_shard()
    dist.barrier()


@pytest.mark.parametrize("check", [_groups_and_meshes, _fully_shard, _fsdp1])
def test_distributed_internals(check):
    run_ranks(4, check)
