"""`track_weights` measures the plain weights, and leaves quantised storage out."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

from fsdp_clip import GradClipper

from ..support.layouts import mesh_of
from ..support.oracle import near, true_norm


class Opaque(torch.Tensor):
    """Like torchao's NF4Tensor: it has the dtype of its values, and hardly any operators."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4, 4), dtype=torch.bfloat16)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls()
        raise NotImplementedError(func)


class Adapted(nn.Module):
    def __init__(self, kind, dtype=torch.float32):
        super().__init__()
        self.base, self.adapter = nn.Module(), nn.Linear(4, 4, dtype=dtype)
        if kind == "opaque":
            codes = Opaque()
        else:
            codes = torch.full((4, 4), 100).to(dtype if kind == "packed" else kind)
        self.base.weight = nn.Parameter(codes, requires_grad=False)
        self.base.bias = nn.Parameter(torch.ones(4, dtype=dtype), requires_grad=False)
        if kind == "packed":  # bitsandbytes sets both
            self.base.weight.quant_state = self.base.quant_state = object()

    def forward(self, x):
        return self.adapter(x).sum()

    def plain_norm(self, order=2.0):
        return true_norm([self.base.bias, *self.adapter.parameters()], order)


@pytest.mark.parametrize("order", [1.0, 2.0, float("inf")])
@pytest.mark.parametrize(
    "kind", [torch.uint8, torch.int32, torch.float8_e4m3fn, "opaque", "packed"]
)
def test_it_never_stops_a_step(kind, order):
    model = Adapted(kind)
    expected, before = model.plain_norm(order), model.adapter.bias.clone()
    model(torch.ones(4)).backward()
    clipper = GradClipper(model, 1.0, order, track_weights=True)
    metrics = clipper.step(torch.optim.SGD(model.adapter.parameters(), 0.1)).metrics()
    assert metrics["weight_norm"] == near(expected) and (model.adapter.bias < before).all()


def _sharded(device, wrapper):
    model = Adapted("packed", torch.bfloat16).to(device)
    expected = model.plain_norm()
    if wrapper == "fully_shard":
        fully_shard(model, mesh=mesh_of(device, dp=2))
    else:
        model = FSDP(model, device_id=device, use_orig_params=True)
    model(torch.ones(4, dtype=torch.bfloat16, device=device)).backward()
    metrics = GradClipper(model, 1.0, track_weights=True).clip_().metrics()
    assert metrics["weight_norm"] == near(expected)


@pytest.mark.parametrize("wrapper", ["fully_shard", "fsdp1"])
def test_packed_codes_stay_out_when_they_are_sharded(ranks, wrapper):
    ranks(2, _sharded, wrapper)
