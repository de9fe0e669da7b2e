"""What only an accelerator would get wrong, each with a stand-in for what the CPU lacks."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from fsdp_clip import GradClipper, clip_grad_norm_
from fsdp_clip._core import devices

from ..support.harness import run_ranks
from ..support.layouts import build
from ..support.oracle import local, near, with_grad
from ..support.simulation import KERNEL_PATHS, pose_as_accelerator, sharded, simulate, use_kernels
from ..support.watch import Watch

simulates = pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot fake a collective")


def _bound_group(_):
    with simulate(accelerator_only=True, dp=8) as (device, mesh, _):
        own = mesh.get_group().bound_device_id = torch.device(device.type, 3)
        with Watch(keep=True) as watch:
            clip_grad_norm_([sharded(torch.empty(10), mesh, [Shard(0)])], 1.0)
        assert [buffer.device for buffer in watch.buffers] == [own]
        # The way back must block, or the CPU would read the norm before it has arrived.
        copies = [options for name, _, options in watch.calls if name == "_to_copy"]
        (back,) = [options for options in copies if options.get("device") == devices.CPU]
        assert not back.get("non_blocking")
        assert clip_grad_norm_([], 1.0, pp_mesh=mesh).device == own


@simulates
def test_an_offloaded_norm_travels_on_the_device_that_its_group_is_bound_to():
    run_ranks(1, _bound_group, backend=None)


def _fsdp1_with_a_device_id(device):
    """Its group claims to be nccl's, and the device that the norm is sent to is noted."""
    job, asked = build("fsdp1-offload", device).backward(), set()
    for unit in job.model.fsdp_modules(job.model):
        unit.compute_device = torch.device("cuda", 3)
    dist.get_backend_config = lambda group: "cuda:nccl"
    to = torch.Tensor.to

    def stay(tensor, *args, **kwargs):
        if isinstance(args[0], torch.device) and args[0].type == "cuda":
            asked.add(args[0])
            return tensor
        return to(tensor, *args, **kwargs)

    torch.Tensor.to = stay
    assert clip_grad_norm_(job.model, 1.0).item() == near(job.true_norm())
    assert asked == {torch.device("cuda", 3)}


def test_an_offloaded_norm_travels_on_fsdp1s_own_device():
    run_ranks(2, _fsdp1_with_a_device_id)


def _late_copies(device):
    """Each offloaded gradient arrives only when its event is waited for."""
    job = build("fsdp2", device).backward()
    for unit in (job.model, *job.model.layers):
        group, waited = unit._get_fsdp_state()._fsdp_param_group, []
        group._post_reduce_event = "reduced"
        stream = SimpleNamespace(wait_event=waited.append)
        group.device_handle = SimpleNamespace(current_stream=lambda stream=stream: stream)
        for param in group.fsdp_params:
            grad = local(param.sharded_param.grad).detach()
            arrive = functools.partial(grad.copy_, grad.clone())
            param.grad_offload_event = SimpleNamespace(synchronize=arrive)
            grad.fill_(math.nan)
    assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
    assert waited == ["reduced"]


def test_offloaded_gradients_are_waited_for():
    run_ranks(2, _late_copies)


def _nan_limit(_, grouped):
    pose_as_accelerator()
    params = [with_grad(torch.tensor([3.0, 4.0])) for _ in range(2)]
    limit, options = torch.tensor(math.nan), {}
    if grouped:
        limit, options = {"a": 1.0, "b": limit}, {"clip_by": dict(zip("ab", params, strict=True))}
    assert GradClipper(params, limit, **options).step(torch.optim.SGD(params, 1.0)).skipped
    assert [(p.tolist(), p.grad.tolist()) for p in params] == [([0, 0], [3, 4])] * 2


@pytest.mark.parametrize("grouped", [False, True])
def test_a_nan_max_norm_that_cannot_be_read_beforehand_skips_the_step(grouped):
    run_ranks(1, _nan_limit, grouped, backend=None)


def _two_buffers(_, path):
    use_kernels(path)
    memory, values = bytearray(4 * 4096), torch.randn(2, 48, 20, dtype=torch.float32)
    found = set()
    for gap in (0, 1024):
        for scale in (1.0, 1e-3, 7.0):
            params = []
            for index, own in enumerate(values):
                start = index * (own.nbytes + gap)
                buffer = torch.frombuffer(memory, dtype=own.dtype, count=own.numel(), offset=start)
                params += map(with_grad, buffer.view_as(own).copy_(own * scale).chunk(3))
            params.append(with_grad(torch.zeros(1, dtype=torch.float64)))  # shows all the bits
            found.add((scale, clip_grad_norm_(params, math.inf).item()))
    assert len(found) == 3


@pytest.mark.parametrize("path", KERNEL_PATHS)
def test_the_bits_do_not_depend_on_whether_two_buffers_touch(path):
    run_ranks(1, _two_buffers, path, backend=None)


def _capture_on_another_stream(_):
    """The CPU poses as a GPU of torch 2.10, which cannot pin memory during a capture."""
    pose_as_accelerator()
    now = SimpleNamespace(capturing=False)

    def pin_memory(tensor):
        assert not now.capturing
        return tensor.clone()

    torch.Tensor.pin_memory = pin_memory
    torch.cuda.is_current_stream_capturing = lambda: now.capturing
    devices._is_real_cuda = lambda device: True
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    for now.capturing in (False, True, True):
        devices._constants.clear()  # nothing is kept for a new stream
        clipper = GradClipper(model, {"0": 1.0, "1": 2.5}, track="parameters", clip_by="layers")
        for layer in model:
            layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
        assert clipper.clip_().norms["1.bias"] == 4
        assert [layer.bias.grad.item() for layer in model] == near([0.8, 2.0])


def test_a_capture_pins_no_memory_after_a_warm_up_on_another_stream():
    run_ranks(1, _capture_on_another_stream, backend=None)
