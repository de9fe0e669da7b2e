"""A model with dropout and BatchNorm on each layout, with a fault that can be switched on."""

import contextlib
import functools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import FSDPModule, MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper

from ...support.layouts import mesh_of, shard, split_layers
from ...support.models import WIDTH, Block, Net, batch
from ...support.training import bits, digest

WORLDS = {
    "ddp": 2,
    "fsdp1": 2,
    "fsdp1-orig": 2,
    "fsdp1-bf16": 2,
    "fsdp2": 2,
    "fsdp2-bf16": 2,
    "hsdp": 4,
    "tp": 2,
    "fsdp2-tp": 4,
}
MICRO_BATCHES = 3


class BusyBlock(Block):
    def __init__(self):
        super().__init__()
        self.statistics, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.25)

    def forward(self, x):
        mixed = self.down(self.up(self.norm(x)).tanh())
        return x + self.dropout(self.statistics(mixed.flatten(0, 1)).view_as(x))


def busy_net():
    net = Net()
    net.layers = nn.ModuleList(BusyBlock() for _ in range(3))
    return net


class TimesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].to(gradient.dtype), None


class Fault(NamedTuple):
    phase: str
    lasts: bool
    factor: float = math.nan
    rank: int = 1
    micro_batch: int = 1


class Switch:
    """Multiplies a module's output, or its gradient. Compiled code follows it without recompiling."""

    def __init__(self, module, device):
        self.module, self.device = module, device
        self.set(None)
        module.register_forward_hook(self._hook)

    def set(self, fault):
        factors = {"forward": 1.0, "backward": 1.0}
        if fault:
            factors[fault.phase] = fault.factor
        self.forward, self.backward = torch.tensor([*factors.values()], device=self.device).unbind()

    def _hook(self, module, args, output):
        return TimesInBackward.apply(output * self.forward.to(output.dtype), self.backward)


class Failure(AttributeError):
    """Of a kind that the library looks at, in its own code."""


def fail_after(waiting, in_backward, module, args, output):
    def fail(*_):
        raise Failure

    if waiting:
        waiting.pop()
    elif in_backward:
        output.register_hook(fail)
    else:
        fail()


BLOCKS = {
    "plain": lambda block: block,
    "checkpointed": checkpoint_wrapper,
    "reentrant": functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT),
    "compiled": functools.partial(torch.compile, backend="aot_eager"),
    "compiled-in-place": lambda block: block.compile(backend="aot_eager") or block,
}


class Run:
    """The fault goes into `layers.1.up`."""

    def __init__(self, device, layout, blocks="plain", scaled=False, **options):
        self.device, self.data_rank, net = device, dist.get_rank(), busy_net().to(device)
        meshes = None
        if layout.endswith("tp"):
            meshes = mesh_of(device, dp=dist.get_world_size() // 2, tp=2)
            split_layers(net.layers, meshes["tp"])
            self.data_rank = meshes["dp"].get_local_rank()
        # Compiled blocks share their code, and do not notice a hook that only one of them has.
        _, self.switch, _ = (Switch(layer.up, device) for layer in net.layers)
        net.layers = nn.ModuleList(map(BLOCKS[blocks], net.layers))
        self.model = _parallel(net, layout, device, meshes)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, foreach=False)
        self.scaler = torch.amp.GradScaler(device.type, growth_interval=2) if scaled else None
        self.clipper = GradClipper(self.model, options.pop("max_norm", 0.5), **options)
        self.calls = 0
        torch.manual_seed(self.data_rank)

    def backward(self, step, fault=None):
        self.calls += 1
        for index in range(MICRO_BATCHES):
            strikes = fault and (fault.rank, fault.micro_batch) == (dist.get_rank(), index)
            self.switch.set(fault if strikes else None)
            with _syncing(self.model, index == MICRO_BATCHES - 1):
                tokens = batch(MICRO_BATCHES * step + index, self.data_rank).to(self.device)
                loss = self.model(tokens)
                (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def plain_step(self, step):
        self.optimizer.zero_grad()
        self.backward(step)
        return self.clipper.step(self.optimizer, self.scaler)

    def closure_step(self, step, fault=None, **options):
        first = self.calls

        def closure():
            return self.backward(
                step, fault if fault and (fault.lasts or self.calls == first) else None
            )

        return self.clipper.step(self.optimizer, self.scaler, closure=closure, **options)

    def learnt(self):
        """What a skip must leave alone."""
        return bits(self.model, self.optimizer), buffer_bits(self.model)

    def everything(self):
        state = {key: value.tolist() for key, value in self.clipper.state_dict().items()}
        scaler = self.scaler and self.scaler.state_dict()
        return self.learnt(), state, scaler, torch.get_rng_state().tolist()


def buffer_bits(model):
    return list(map(digest, model.buffers()))


def _parallel(net, layout, device, meshes):
    if layout == "ddp":
        return DDP(net)
    if layout.startswith("fsdp1"):
        policy = MixedPrecision(
            torch.bfloat16, torch.float32, torch.bfloat16, _module_classes_to_ignore=()
        )
        precision = policy if layout.endswith("bf16") else None
        options = {"use_orig_params": layout != "fsdp1", "mixed_precision": precision}
        net.layers = nn.ModuleList(FSDP(each, device_id=device, **options) for each in net.layers)
        return FSDP(net, device_id=device, **options)
    if layout == "fsdp2-bf16":
        for buffer in filter(torch.is_floating_point, net.buffers()):
            buffer.data = buffer.bfloat16()
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        return shard(net, mesh_of(device, dp=2), mp_policy=policy)
    if layout == "hsdp":
        return shard(net, mesh_of(device, replicate=2, shard=2))
    return net if layout == "tp" else shard(net, meshes["dp"] if meshes else mesh_of(device, dp=2))


def _syncing(model, is_on):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(is_on)
    return contextlib.nullcontext() if is_on or not hasattr(model, "no_sync") else model.no_sync()


def place_of(incident):
    found = incident.explanation
    return found.first_module, found.phase, found.micro_batch, found.suspect_ranks


def traces_of(model):
    """All that a probe could leave on the modules."""
    return [
        (sorted(set(vars(module)) - {"_fsdp_clip_tree"}), module._compiled_call_impl)
        for module in model.modules()
    ]
