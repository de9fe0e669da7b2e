"""Simulated by its attributes: the tensor parallelism of transformers 5.1 to 5.15.

scripts/test-transformers runs tests/integrations/test_tensor_parallel.py on a real one.
"""

import pytest
from torch import nn

from fsdp_clip import GradClipper, clip_grad_norm_, mark_sharded, validate

from ..support.harness import run_ranks
from ..support.layouts import mesh_of, shard, start, wrap
from ..support.models import Net
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot


def _split(device, wrapper):
    mesh = mesh_of(device, dp=2, tp=2)
    job = start(device, Net(experts=2), data=mesh["dp"])
    net, twin, part = job.model, job.twins[0], mesh["tp"].get_local_rank()
    net.experts.weight = nn.Parameter(net.experts.weight.detach()[[part]])
    net._device_mesh = mesh
    net.experts._hf_tp_plan, net.head._hf_tp_plan = "grouped_gemm", "replicated_with_grad_allreduce"
    job._expert = lambda _: part
    if wrapper == "fully_shard":
        shard(net, mesh["dp"])
    else:
        job.model = wrap(net, device, process_group=mesh["dp"].get_group(), use_orig_params=True)
    job.loss().backward()

    before = snapshot(job.model.parameters())
    for call in (
        lambda: clip_grad_norm_(job.model, 0.1),
        lambda: clip_grad_norm_(job.model.parameters(), 0.1),
        lambda: clip_grad_norm_(list(job.model.parameters()), 0.1),
        GradClipper(job.model, 0.1).clip_,
        lambda: validate(job.model),
    ):
        assert "transformers has split a" in error_of(ValueError, call)
    assert_scaled(before, 1)

    # The cure. Only the experts get gradients here, as nothing averages the others over "tp".
    mark_sharded(net.experts, mesh["tp"])
    for index in range(2):
        job._expert = lambda _, index=index: index
        job.twin_backward()
    for model in (job.model, twin):
        for name, param in model.named_parameters():
            if "experts" not in name:
                param.grad = None
    before = snapshot(job.model.parameters())
    assert clip_grad_norm_(job.model, 0.01).item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), 0.01)


@pytest.mark.parametrize("wrapper", ["fully_shard", "fsdp1"])
def test_they_are_refused_until_they_are_marked_also_under_fsdp(wrapper):
    run_ranks(4, _split, wrapper)
