"""The Triton kernels: interpreted on CPU tensors, compiled for GPUs, and on one if there is one."""

import contextlib
import itertools
import json
import math
import mmap
import os
import random
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import fsdp_clip
from fsdp_clip import AdaGC, GradClipper, clip_grad_norm_
from fsdp_clip._core.memory import Form

from ..support.harness import GPUS, run_command, run_ranks
from ..support.layouts import build, world_size
from ..support.oracle import ORDERS, assert_clipped, error_of, near, snapshot, true_norm, with_grad
from ..support.simulation import interpret_triton, use_kernels
from ..support.watch import Watch

pytest.importorskip("triton")

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _with_triton(device, function, *args):
    use_kernels("triton", device)
    result = function(device, *args)
    assert not fsdp_clip._core.triton._has_failed
    return result


def interpreted(function, *args):
    return run_ranks(1, _with_triton, function, *args, backend=None)[0]


def _any_offset_and_length(device, dtype):
    draw = random.Random(0)
    torch.manual_seed(0)
    for order in (*ORDERS, 0.5, 2.3):
        buffer, views, stop = torch.randn(150_000, device=device).to(dtype), [], 0
        for length in (1, 2, 7, 8, 9, 15, 17, 8191, 8192, 8200, 65536 + 21):
            start = stop + draw.randint(1, 9)
            views.append(buffer[start : (stop := start + length)])
        views.append(buffer[stop + 1 : stop + 61].view(6, 10).T)
        outside = torch.ones_like(buffer, dtype=torch.bool)
        for view in views:
            outside[view.storage_offset() :][: view.numel()] = False
        buffer[outside] = math.nan  # which a read beyond a gradient would bring into the norm
        params, original = [with_grad(view) for view in views], buffer.clone()
        expected, before = true_norm(views, order), snapshot(params)
        assert clip_grad_norm_(params, 0.37 * expected, order).item() == near(expected)
        assert_clipped(before, expected, 0.37 * expected)
        assert torch.equal(buffer[outside].view(torch.uint8), original[outside].view(torch.uint8))
        assert params[0].grad._version > 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_offset_length_and_order(ranks, dtype):
    ranks(1, _with_triton, _any_offset_and_length, dtype)


def _extremes(device):
    for order, dtype in itertools.product(ORDERS, DTYPES[:2]):
        for magnitude, size in itertools.product((1e37, 1e20, 1e-8, 0), (3, 9000)):
            grad = torch.full((size,), magnitude, dtype=dtype, device=device)
            wide = nn.Parameter(torch.zeros(1, dtype=torch.float64, device=device))
            norm = clip_grad_norm_([with_grad(grad), wide], math.inf, order)
            assert norm.item() == near(true_norm([grad], order))
        for value, place in itertools.product((math.nan, -math.nan, -math.inf), (0, 70_000, -1)):
            grad = torch.ones(70_010, dtype=dtype, device=device)[1:]
            grad[place] = value
            params = [with_grad(grad), with_grad(torch.full((5,), 9.0, dtype=dtype, device=device))]
            assert clip_grad_norm_(params, math.inf, order).item() == near(abs(value))


def test_huge_tiny_and_nonfinite_values(ranks):
    ranks(1, _with_triton, _extremes)


def _unrounded_coefficient(device):
    param = with_grad(torch.randn(30_000, device=device).half())
    expected = (param.grad.double() * 0.9012).half()  # float16 has no such factor
    clip_grad_norm_(param, 0.9012 * true_norm([param.grad]))
    assert (param.grad != expected).float().mean() < 0.01


def test_the_multiply_is_in_float32(ranks):
    ranks(1, _with_triton, _unrounded_coefficient)


def _moving_gradients(device):
    torch.manual_seed(0)
    values = [torch.randn(size, dtype=torch.float64, device=device) for size in (5, 70_000, 300)]
    params, kept, norms = [with_grad(value) for value in values], [], set()
    for order in itertools.permutations(range(3)):
        for index in order:  # so that their addresses come in every order
            kept.append(values[index].clone())
            params[index].grad = kept[-1]
        norms.add(clip_grad_norm_(params, 1.0).item())
    assert len(norms) == 1 and all(true_norm(kept[i : i + 3]) == near(1) for i in range(0, 18, 3))


def test_the_same_bits_wherever_the_gradients_lie(ranks):
    ranks(1, _with_triton, _moving_gradients)


def _layout(device, name):
    job = build(name, device)
    for step, order in enumerate((2, 3, math.inf)):
        before = snapshot(job.backward(step).model.parameters())
        with Watch() as watch:
            norm = clip_grad_norm_(job.model, 0.02, order, **job.options)
        assert norm.item() == near(job.true_norm(order))
        assert_clipped(before, job.true_norm(order), 0.02)
        assert not any("foreach" in operator for operator in watch.computing)


@pytest.mark.parametrize("name", ["fsdp2-3-ranks", "fsdp1-full_shard", "fsdp2-tp-some-layers"])
def test_end_to_end_against_the_twin(ranks, name):
    ranks(world_size(name), _with_triton, _layout, name)


def _what_the_kernels_cannot_take(device):
    x = torch.randn(6, 4, device=device)
    grads = [x.clone()[::2], torch.complex(x, x), x.relu().to_sparse(), x, x[1:]]
    params, expected = [with_grad(grad) for grad in grads], true_norm(grads)
    before = snapshot(params)
    assert clip_grad_norm_(params, 0.5).item() == near(expected)
    assert_clipped(before, expected, 0.5)


def test_other_gradients_go_the_foreach_way(ranks):
    ranks(1, _with_triton, _what_the_kernels_cannot_take)


@contextlib.contextmanager
def traffic(tensor):
    """Counts the interpreter's launches, and the bytes of `tensor` that it loads and stores."""
    from triton.runtime import interpreter

    counts, builder = {"launches": 0, "load": 0, "store": 0}, interpreter.InterpreterBuilder

    def counted(kind, original, mask_at):
        def call(self, *args, **kwargs):
            addresses = args[0].data[args[mask_at].data.astype(bool)] - tensor.data_ptr()
            counts[kind] += int((addresses < tensor.nbytes).sum()) * tensor.itemsize  # unsigned
            return original(self, *args, **kwargs)

        return call

    def launch(*args, original=interpreter.GridExecutor.__call__, **kwargs):
        counts["launches"] += 1
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", counted("load", builder.create_masked_load, 1))
        patch.setattr(
            builder, "create_masked_store", counted("store", builder.create_masked_store, 2)
        )
        patch.setattr(interpreter.GridExecutor, "__call__", launch)
        yield counts


def _bytes_moved(_):
    buffer = torch.ones(100 * 503)
    model = nn.ParameterList(with_grad(part[1:]) for part in buffer.chunk(100))
    size, found = 100 * 502 * 4, []
    limits = {str(index): 1.0 if index < 10 else 1e9 for index in range(100)}
    for call in (
        lambda: clip_grad_norm_(model, 1e9),
        GradClipper(model, 1e9, track="parameters").clip_,
        GradClipper(model, limits, clip_by="parameters").clip_,
        lambda: clip_grad_norm_(model, 1.0),
    ):
        with traffic(buffer) as counts:
            call()
        found.append((counts["launches"], counts["load"] / size, counts["store"] / size))
    return found


def test_a_step_that_does_not_clip_reads_once_and_writes_nothing():
    assert interpreted(_bytes_moved) == [(3, 1, 0), (3, 1, 0), (3, 1.1, 0.1), (3, 2, 1)]


def _operators_for(_, groups):
    model = nn.ParameterList(with_grad(torch.ones(3)) for _ in range(groups))
    clipper = GradClipper(model, AdaGC(warmup_max_norm=0.1))
    clipper.clip_()
    for param in model:
        param.grad.fill_(1)
    with Watch() as watch:
        assert clipper.clip_().clipped
    return watch.computing


def test_scaling_by_group_takes_no_operator_for_each_group():
    assert interpreted(_operators_for, 3) == interpreted(_operators_for, 40)


def _run_only_the_last_programs():
    """The interpreter would need hours for all. The others' parts stay at 0."""
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def launch_three(self, table, second, *args, **kwargs):
        (programs,) = self.grid
        with pytest.MonkeyPatch.context() as patch:
            if programs > 3:
                self.grid = (3,)
                patch.setattr(
                    builder,
                    "set_grid_idx",
                    lambda x, y, z: setattr(builder, "grid_idx", (x and programs - x, y, z)),
                )
                second = second.zero_() if second.numel() == programs else second
            launch(self, table, second, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_three


def _past_two_billion(device):
    length = 2**31 + 30_011
    if device.type == "cpu":  # zeros that take no memory until they are written
        grad = torch.frombuffer(mmap.mmap(-1, 2 * length), dtype=torch.float16)[3:]
        _run_only_the_last_programs()
    else:
        grad = torch.zeros(length, dtype=torch.float16, device=device)[3:]
    param = nn.Parameter(grad)
    param.grad, grad[-40_000:] = grad, 2
    assert clip_grad_norm_(param, 100.0).item() == near(400)
    assert grad[-40_000:].eq(0.5).all() and grad[-80_000:-40_000].eq(0).all()


def test_a_gradient_of_more_than_two_billion_elements(ranks):
    ranks(1, _with_triton, _past_two_billion)


def _broken(device, how):
    interpret_triton()
    job = build("fsdp2", device).backward()
    is_broken = torch.distributed.get_rank() == 1
    if is_broken and how == "missing":
        sys.modules["triton"] = None
    elif is_broken:
        from fsdp_clip._core import triton_programs

        setattr(triton_programs, how, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(2):
            before = snapshot(job.backward(step).model.parameters())
            assert clip_grad_norm_(job.model, 0.1).item() == near(job.true_norm())
            assert_clipped(before, job.true_norm(), 0.1)
    assert sum("Triton kernels cannot be used" in str(w.message) for w in caught) == is_broken


@pytest.mark.parametrize("how", ["missing", "powers", "fold"])
def test_a_rank_without_working_kernels_warns_once_and_keeps_up(how):
    run_ranks(2, _broken, how)


def _default_kernels(device):
    def torchs_norms(**options):
        param = with_grad(torch.full((4,), 2.0, device=device))
        with Watch() as watch:
            assert clip_grad_norm_(param, 1.0, **options) == 4
        assert param.grad.tolist() == near([0.5] * 4)
        return {name for name in watch.computing if "norm" in name}

    os.environ.pop("FSDP_CLIP_KERNELS", None)
    assert torchs_norms() == set()
    assert torchs_norms(foreach=False) == {"linalg_vector_norm"}
    os.environ["FSDP_CLIP_KERNELS"] = "foreach"
    assert "_foreach_norm" in torchs_norms()


def test_they_are_the_default_on_a_gpu(gpu_ranks):
    if GPUS and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("this GPU takes the foreach operators")
    gpu_ranks(1, _default_kernels)


@pytest.mark.parametrize(
    ("device", "hip", "capability", "installed", "expected"),
    [
        ("cuda:0", None, (8, 0), True, True),
        ("cuda:0", None, (7, 5), True, False),
        ("cuda:0", "6.2", (9, 4), True, False),
        ("cuda:0", None, (9, 0), False, False),
        ("cpu", None, (9, 0), True, False),
    ],
)
def test_simulated_machines_get_them_only_where_they_run(
    monkeypatch, device, hip, capability, installed, expected
):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if not installed:
        monkeypatch.setitem(sys.modules, "triton", None)
    uncached = fsdp_clip._core.triton.is_default_on.__wrapped__
    assert uncached(torch.device(device)) is expected


def _fake_gradient(_):
    with FakeTensorMode():
        grad = torch.ones(4)
    return fsdp_clip._core.triton.takes(grad, Form.DENSE)


def test_a_fake_tensor_outside_its_mode_has_no_address_to_launch_on():
    assert interpreted(_fake_gradient) is False


def test_an_unknown_choice_of_kernels(monkeypatch):
    monkeypatch.setenv("FSDP_CLIP_KERNELS", "cuda")
    assert "triton or foreach" in error_of(ValueError, clip_grad_norm_, with_grad(torch.ones(1)), 1)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_they_compile_with_wide_loads_and_without_atomics(target):
    if target in ("sm_100", "gfx942"):  # an older one lacks the first, and the second's linker
        pytest.importorskip("triton", minversion="3.4")
    output = run_command(
        sys.executable, "-m", "tests.core.compile_for", target, TRITON_INTERPRET="0"
    )
    least = 2 if target == "gfx942" else 4  # for a 16-bit tile; AMD's warps are twice as wide
    for name, found in json.loads(output.splitlines()[-1]).items():
        assert not found["atomics"], name
        if not name.startswith("fold"):
            # A tile takes these, and the elements at the edges one narrow instruction.
            assert found["wide loads"] >= least and found["narrow loads"] <= 1, (name, found)
        if name.startswith("scale"):
            assert found["wide stores"] >= least and found["narrow stores"] <= 1, (name, found)


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a GPU, and there is none")
@pytest.mark.parametrize("check", ["_syncs", "_captured"])
def test_no_sync_and_cuda_graphs(gpu_ranks, check):
    from .. import test_gpu

    gpu_ranks(1, _with_triton, getattr(test_gpu, check), *([2] if check == "_syncs" else []))
