"""Importing this lets torchtitan's Trainer run on gloo. It expects a GPU, and a later torch."""

import types

import torch
import torch.distributed.pipelining as pipelining
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torchtitan.tools import utils

for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(_name, None)

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    empty_cache=lambda: None,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**30),
    is_initialized=lambda: False,
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
    set_device=lambda _: None,
    synchronize=lambda: None,
)
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12

from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import attention


def _policy(param_dtype_override_fn, **others):
    return MixedPrecisionPolicy(**others)


def _attend(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    """Each micro-batch of these tests is one document."""
    heads = (each.transpose(0, 1)[None] for each in (q_THK, k_THK, v_THV))
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=scale, enable_gqa=enable_gqa
    )
    return out[0].transpose(0, 1)


def _divide_by(self, factor, own=FSDPModule.set_gradient_divide_factor):
    own(self, factor)
    self.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM


def _step(self, *, arg_mbs, kwarg_mbs, target_mbs, losses, loss_kwarg_mbs, return_outputs, **_):
    """A later torch takes micro-batches that are already split."""
    self._stage.has_backward = True
    self._stage.clear_runtime_states()
    given = arg_mbs, kwarg_mbs, target_mbs, losses, return_outputs
    self._step_microbatches(*given, loss_kwargs=loss_kwarg_mbs[0])


fsdp.MixedPrecisionPolicy = _policy
attention.VarlenInnerAttention.forward = _attend
FSDPModule.set_gradient_divide_factor = _divide_by
pipelining.schedules.PipelineScheduleSingle.step = _step
