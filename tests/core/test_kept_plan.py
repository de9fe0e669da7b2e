"""A kept plan is never a stale plan."""

import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fsdp_clip
from fsdp_clip import GradClipper, clip_grad_norm_

from ..support.harness import restart_group, run_ranks
from ..support.layouts import mesh_of
from ..support.models import Net, batch
from ..support.oracle import assert_clipped, local, near, snapshot, true_norm, with_grad
from ..support.watch import Watch


class Machine:
    """A model that changes in every way that we can think of. All ranks draw alike."""

    def __init__(self, device, seed):
        self.device, self.draw, self.names = device, random.Random(seed), 0
        torch.manual_seed(seed)
        self.mesh = mesh_of(device, dp=2)
        self.model = nn.ModuleDict({side: nn.ModuleDict() for side in ("left", "right")})
        self.marked = []  # modules whose plain parameters differ between the ranks
        for side in self.model.values():  # so that the clipper agrees on both, with both ranks
            side[self.name()] = nn.ParameterDict({"p0": self.parameter(Shard(0))})
        for _ in range(3):
            self.add_layer()
        self.new_gradients()

    def parameter(self, placement=None):
        whole = torch.randn(4, 4, device=self.device)
        placement = placement or self.draw.choice([None, Shard(0), Shard(1), Replicate()])
        return nn.Parameter(
            distribute_tensor(whole, self.mesh, [placement]) if placement else whole
        )

    def layer(self):
        return nn.ParameterDict({f"p{index}": self.parameter() for index in range(2)})

    def name(self):
        self.names += 1
        return f"n{self.names}"

    def side(self):
        return self.draw.choice(list(self.model.values()))

    def some_layer(self):
        """A side, and the name of a layer in it."""
        places = [(side, name) for side in self.model.values() for name in side._modules]
        return self.draw.choice(places)

    def unmarked_layer(self):
        side, name = self.some_layer()
        return None if side[name] in self.marked else side[name]

    def some_parameter(self):
        return self.draw.choice(list(self.model.parameters()))

    def gradient_for(self, param, placement=None):
        whole = torch.randn(param.shape, device=self.device).to(param.dtype)
        if not isinstance(param, DTensor):
            return whole * (1 + dist.get_rank() * self.is_marked(param))
        if placement == Partial():
            return DTensor.from_local(whole * (1 + dist.get_rank()), self.mesh, [placement])
        return distribute_tensor(whole, self.mesh, [placement or param.placements[0]])

    def is_marked(self, param):
        return any(param is other for layer in self.marked for other in layer.parameters())

    # The changes

    def new_gradients(self):
        for param in self.model.parameters():
            param.grad = self.gradient_for(param)

    def drop_gradient(self):
        self.some_parameter().grad = None

    def swap_gradients(self):
        one, other = self.some_parameter(), self.some_parameter()
        marked = self.is_marked(one) or self.is_marked(other)
        if type(one) is type(other) and one.dtype == other.dtype and not marked:
            one.grad, other.grad = other.grad, one.grad

    def restride(self):
        param = self.some_parameter()
        if type(param.grad) is torch.Tensor:
            spread = param.grad.repeat_interleave(2, 1)
            param.grad = self.draw.choice([param.grad.T.contiguous().T, spread[:, ::2]])

    def replace_placement(self):
        if isinstance(param := self.some_parameter(), DTensor):
            placement = self.draw.choice([Shard(0), Shard(1), Replicate(), Partial(), None])
            grad = self.gradient_for(param, placement)
            param.grad = grad if placement else grad.full_tensor()

    def share_memory(self):
        plain = [p for p in self.model.parameters() if type(p) is nn.Parameter]
        plain = [p for p in plain if not self.is_marked(p) and p.dtype == plain[0].dtype]
        step = self.draw.choice([0, 8, 16])  # the same memory, overlapping, or side by side
        buffer = torch.randn(16 + step * len(plain), device=self.device)
        buffer = buffer.to(plain[0].dtype) if plain else buffer
        for index, param in enumerate(plain):
            param.grad = buffer[index * step :][:16].view(4, 4)

    def add_layer(self):
        layer = self.layer()
        self.side()[self.name()] = layer
        for param in layer.parameters():
            param.grad = self.gradient_for(param)

    def remove_layer(self):
        if sum(map(len, self.model.values())) > 2:
            side, name = self.some_layer()
            del side._modules[name]

    def rename_layer(self):
        side, name = self.some_layer()
        self.side()._modules[self.name()] = side._modules.pop(name)

    def swap_sides(self):
        """Only the names change, and not even the order of the modules."""
        values = list(self.model._modules.values())
        keys = list(self.model._modules)[::-1]
        self.model._modules.clear()
        self.model._modules.update(zip(keys, values, strict=True))

    def replace_layer(self):
        side, name = self.some_layer()
        side._modules[name] = None  # so that its ids are free to come back
        side._modules[name] = self.layer()
        self.new_gradients()

    def replace_table(self):
        side = self.side()
        side._modules = {**side._modules, self.name(): self.layer()}
        self.new_gradients()

    def replace_parameter(self):
        if (layer := self.unmarked_layer()) is not None:
            layer._parameters["p0"] = None
            layer._parameters["p0"] = param = self.parameter()
            param.grad = self.gradient_for(param)

    def replace_attributes(self):
        if (layer := self.unmarked_layer()) is not None:
            layer.__dict__ = self.layer().__dict__
            self.new_gradients()

    def convert(self):
        side, name = self.some_layer()
        side[name].zero_grad()
        side[name].to(self.draw.choice([torch.float32, torch.float64]))
        self.new_gradients()

    def mark(self):
        layer = nn.Linear(4, 4, bias=False, device=self.device)
        self.side()[self.name()] = layer
        self.new_gradients()
        self.check(clip_grad_norm_(self.model, math.inf))
        fsdp_clip.mark_sharded(layer, self.mesh)
        self.marked.append(layer)
        self.new_gradients()

    def new_process_group(self):
        restart_group(self.name() + str(self.draw.random()))
        self.mesh = mesh_of(self.device, dp=2)
        for layer in (layer for side in self.model.values() for layer in side.values()):
            for name, param in layer._parameters.items():
                if isinstance(param, DTensor):
                    shard = DTensor.from_local(local(param).detach(), self.mesh, param.placements)
                    layer._parameters[name] = nn.Parameter(shard)
        self.new_gradients()

    CHANGES = (
        *[new_gradients, drop_gradient, swap_gradients, restride, replace_placement] * 3,
        *[share_memory, add_layer, remove_layer, rename_layer, swap_sides, replace_layer] * 2,
        *[replace_table, replace_parameter, replace_attributes, convert, mark],
    )

    def true_norm(self, module):
        wholes = []
        for param in (param for param in module.parameters() if param.grad is not None):
            if isinstance(param.grad, DTensor):
                wholes.append(param.grad.full_tensor())
            elif self.is_marked(param):
                wholes += (both := [torch.empty_like(param.grad.contiguous()) for _ in range(2)])
                dist.all_gather(both, param.grad.contiguous())
            else:
                wholes.append(param.grad)
        return true_norm(wholes)

    def check(self, norm):
        assert norm.item() == near(self.true_norm(self.model))


def _run_machine(device, seed):
    warnings.filterwarnings("ignore", "No gradient")
    machine = Machine(device, seed)
    model = machine.model
    clipper = GradClipper(model, math.inf, track=lambda name: name.partition(".")[0])
    for step in range(70):
        (Machine.new_process_group if step == 40 else machine.draw.choice(Machine.CHANGES))(machine)
        by_side = {name: machine.true_norm(side) for name, side in model.items()}
        assert {name: norm.item() for name, norm in clipper.clip_().norms.items()} == near(by_side)
        with Watch() as first:
            norm = clip_grad_norm_(model, math.inf)
        machine.check(norm)
        if not machine.marked:  # a list does not show the marks of modules
            machine.check(clip_grad_norm_(list(model.parameters()), math.inf))
        before, expected = snapshot(model.parameters()), machine.true_norm(model)
        with Watch() as second:
            assert clip_grad_norm_(model, 0.9 * expected) == norm
        assert_clipped(before, expected, 0.9 * expected)
        assert second.collectives == first.collectives


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_between_calls(seed):
    run_ranks(2, _run_machine, seed)


@pytest.fixture
def plans_made(monkeypatch):
    made, original = [], fsdp_clip._core.plan.Plan.__init__
    monkeypatch.setattr(
        fsdp_clip._core.plan.Plan, "__init__", lambda *args: made.append(1) or original(*args)
    )
    return made


def test_several_models_take_turns_and_idle_parameters_need_no_new_plan(plans_made):
    nets = [Net(depth) for depth in range(1, 6)]
    for step in range(4):
        for net in nets:
            net(batch(step, 0)).backward()
            list(net.parameters())[step].grad = None
            expected = true_norm(param.grad for param in net.parameters())
            assert clip_grad_norm_(net, 1.0).item() == near(expected)
    assert len(plans_made) == len(nets)


def test_a_list_of_the_parameters_that_have_a_gradient_needs_no_new_plan(plans_made):
    params = [with_grad(torch.ones(size)) for size in range(1, 78)]
    for step in range(5):
        given = random.Random(step).sample(params, 71)
        assert clip_grad_norm_(given, math.inf, 1) == sum(param.numel() for param in given)
    assert len(plans_made) == 1
