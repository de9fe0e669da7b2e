"""Random combinations of wrappers give the twin's norm or a refusal, and never hang."""

import inspect
import itertools
import math
import random
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel as DDP

import fsdp_clip
from fsdp_clip import clip_grad_norm_, validate

from ..support.layouts import build, mesh_of, shard, split_layers, start, wrap
from ..support.models import Net, average_gradients, batch
from ..support.old_torch import HAS_TORCHSCRIPT
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot, true_norm


def _ddp_by_hand(net, mesh, device):
    _pre_dp_module_transform(net)
    return DDP(net, process_group=mesh.get_group())


def _ddp_around_fully_shard(net, mesh, device):
    fully_shard(net.layers[1], mesh=mesh)
    return replicate(net, device_mesh=mesh)


WRAPPERS = {
    "ddp": lambda net, mesh, device: DDP(net, device_mesh=mesh),
    "ddp by hand": _ddp_by_hand,
    "replicate": lambda net, mesh, device: replicate(net, device_mesh=mesh),
    "replicate and fully_shard": _ddp_around_fully_shard,
    "fully_shard": lambda net, mesh, device: shard(net, mesh),
    "fsdp1": lambda net, mesh, device: wrap(net, device, device_mesh=mesh, use_orig_params=True),
    "fsdp1 flat": lambda net, mesh, device: wrap(net, device, device_mesh=mesh),
}


def _one_combination(device, draw, meshes, wrapper, with_tp):
    mesh = meshes[with_tp]
    net = Net()
    # Flat parameters cannot be frozen in part, and DDP unfreezes the shards that it makes.
    if draw.random() < 0.4 and wrapper != "fsdp1 flat":
        net.layers[0].norm.requires_grad_(False)
    job = start(device, net, data=mesh["dp"])
    if with_tp:
        split_layers(net.layers[:1], mesh["tp"])
    if draw.random() < 0.4:
        net.layers[1] = checkpoint_wrapper(net.layers[1])
    job.model = WRAPPERS[wrapper](net, mesh["dp"], device)
    early = list(job.model.parameters())
    job.backward()
    model = torch.compile(job.model, backend="eager") if draw.random() < 0.3 else job.model

    twin = job.twins[0]
    forms = {
        "module": (lambda: model, twin),
        "inner module": (lambda: net, twin),
        "submodule": (lambda: net.layers[0], twin.layers[0]),
        "generator": (model.parameters, twin),
        "early list": (lambda: early, twin),
        "submodule's generator": (net.layers[0].parameters, twin.layers[0]),
    }
    outcomes = {}
    for form, (given, part) in forms.items():
        expected, before = true_norm(p.grad for p in part.parameters()), snapshot(early)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                norm = clip_grad_norm_(given(), math.inf)
        except (ValueError, UserWarning) as error:
            assert any(cure in str(error) for cure in ("Pass ", "pass ", "Use ")), error
            assert_scaled(before, 1)
            outcomes[wrapper, with_tp, form] = "refused"
        else:
            assert norm.item() == near(expected), (wrapper, with_tp, form)
            report = validate(given())
            assert report.ok, (wrapper, with_tp, form, report)
            outcomes[wrapper, with_tp, form] = "right"
    return outcomes


def _combinations(device):
    meshes = {False: mesh_of(device, dp=4, tp=1), True: mesh_of(device, dp=2, tp=2)}
    outcomes = {}
    for seed, pair in enumerate(itertools.product(WRAPPERS, (False, True))):
        outcomes |= _one_combination(device, random.Random(seed), meshes, *pair)
    return outcomes


@pytest.mark.slow
def test_random_combinations(ranks):
    outcomes, *others = ranks(4, _combinations, deadline=240)
    assert all(other == outcomes for other in others)
    assert len({key[:2] for key in outcomes}) >= 2 * len(WRAPPERS) - 1
    refused = {key for key, outcome in outcomes.items() if outcome == "refused"}
    # The module is refused only where DDP has taken the shards of tensor parallelism out of it.
    assert all(
        tp and "fsdp" not in w and w != "fully_shard" for w, tp, f in refused if f == "module"
    )
    assert Counter(outcomes.values())["right"] > len(refused) > 0


def _replicate_without_sync(device):
    job = start(device)
    replicate(job.model).set_requires_gradient_sync(False)
    job.loss(0).backward()
    assert "has not reduced" in error_of(RuntimeError, clip_grad_norm_, job.model, 1.0)
    job.model.set_requires_gradient_sync(True)
    assert "has not reduced" in error_of(RuntimeError, clip_grad_norm_, job.model, 1.0)
    job.loss(1).backward()
    job.twin_backward(0)
    job.twin_backward(1)
    before = snapshot(job.model.parameters())
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


def test_replicate_refuses_gradients_that_it_has_not_synced(ranks):
    ranks(2, _replicate_without_sync)


def _not_the_last_backward(device):
    job, waited = build("fsdp2", device), []
    job.model.set_is_last_backward(False)
    job.backward()
    if device.type == "cpu":  # which has no streams, so this plays an accelerator's
        group = job.model._get_fsdp_state()._fsdp_param_group
        group._post_reduce_event = event = object()
        torch.cpu.Stream.wait_event = lambda self, event: waited.append(event)
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    assert device.type != "cpu" or event in waited


def test_a_reduction_that_fully_shard_has_not_waited_for_is_waited_for(ranks):
    ranks(2, _not_the_last_backward)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.parametrize("is_traced", [True, False])
def test_torchscript_modules(is_traced):
    net = Net()
    layer = net.layers[0]
    net.layers[0] = torch.jit.trace(layer, torch.ones(6)) if is_traced else torch.jit.script(layer)
    for step in range(2):
        net(batch(step, 0)).backward()
        clipper = fsdp_clip.GradClipper(net, math.inf, track="parameters")
        assert clip_grad_norm_(net, math.inf).item() == near(
            true_norm(p.grad for p in net.parameters())
        )
        assert set(clipper.clip_().norms) == set(dict(net.named_parameters()))


def test_a_module_that_holds_its_own_parent():
    net = Net()
    net.head.owner = net
    net(batch(0, 0)).backward()
    expected = true_norm(param.grad for param in net.parameters())
    assert clip_grad_norm_(net.head, math.inf).item() == near(expected)


def _gathered_gradient(device):
    job = build("fsdp2-tp", device).backward()
    for param in (job.model.head.weight, job.model.layers[0].up.weight):
        param.grad = param.grad.full_tensor()
    before = snapshot(job.model.parameters())
    assert validate(job.model).ok
    assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.1)


def test_a_plain_gradient_on_a_sharded_parameter_is_a_replica(ranks):
    ranks(4, _gathered_gradient)


class Loose(nn.Module):
    """Its weights are trainable, but not registered."""

    def __init__(self):
        super().__init__()
        self.registered = nn.Parameter(torch.ones(2))
        self.bare = torch.ones(2, requires_grad=True)
        self.listed = [nn.Parameter(torch.ones(2))]

    def forward(self):
        self.activation = self.registered * 2
        return (self.activation + self.bare + self.listed[0]).sum()


def _unseen(device):
    with device:
        model = nn.ModuleDict({"loose": Loose()})
    model.loose().backward()
    average_gradients(model.parameters())
    assert validate([model, model.loose.bare, *model.loose.listed]).ok
    return [problem.partition(":")[0] for problem in validate(model).problems]


def test_validate_finds_trainable_weights_that_no_reader_sees(ranks):
    assert ranks(2, _unseen) == [["loose.bare", "loose.listed[0]"]] * 2


def _blind_reader(device):
    """Were the refusal of hidden shards to miss a wrapper, validate would still notice."""
    mesh = mesh_of(device, dp=2, tp=2)
    job = start(device, data=mesh["dp"])
    split_layers(job.model.layers, mesh["tp"])
    replicate(job.model, device_mesh=mesh["dp"])
    job.backward()
    error_of(ValueError, validate, job.model)
    inspect.getmodule(validate).check_hidden_weights = lambda model: None
    return validate(job.model).problems


def test_validate_does_not_share_the_readers_blind_spots(ranks):
    assert ranks(4, _blind_reader)[0][0].startswith("layers.0.down.bias: it has a gradient, but")


def _different_norms(device):
    job = build("hsdp", device).backward()
    if dist.get_rank() >= 2:
        job.model.gain.grad.mul_(5)
    return validate(job.model).problems


def test_validate_names_ranks_whose_norms_differ(ranks):
    assert "on rank 0, but" in ranks(4, _different_norms)[0][-1]
