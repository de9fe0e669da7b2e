"""Accuracy for every dtype, size and kind of tensor, in bounded memory."""

import itertools
import math

import pytest
import torch

from fsdp_clip import clip_grad_norm_, clip_grad_value_

from ..support.oracle import ORDERS, assert_clipped, near, snapshot, true_norm, with_grad
from ..support.watch import Watch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check(grads, order, max_norm=0.37):
    params = [with_grad(grad) for grad in grads]
    expected, before = true_norm(grads, order), snapshot(params)
    assert clip_grad_norm_(params, max_norm, order).item() == near(expected)
    assert_clipped(before, expected, max_norm)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_that_defeat_a_float32_sum(device, dtype, order):
    torch.manual_seed(0)
    for size in (1, 511, 2049, 2**15 + 1, 2**20 + 2**19 + 77):
        outliers = torch.full((size,), 2.4e-4)  # whose square just vanishes beside 1
        outliers[::512] = 1
        for values in (torch.full((size,), 0.1), outliers, torch.randn(size)):
            grad = values.to(device, dtype)
            norm = clip_grad_norm_(with_grad(grad), math.inf, order)
            assert norm.item() == near(true_norm([grad], order))


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("period", [512, 2048])
def test_every_addition_in_a_row_rounds_the_same_way(device, dtype, period):
    for small in torch.linspace(2e-4, 4e-4, 21).tolist():
        rows = torch.full((32, period), small)
        rows[:, :8] = 1  # one outlier for each lane of a vector
        rows[:, 1::2] *= -1
        grad = rows.to(device, dtype)
        assert clip_grad_norm_(with_grad(grad), math.inf).item() == near(true_norm([grad]))


@pytest.mark.parametrize("order", [1, 2])
def test_a_shard_of_64m_elements(device, order):
    grad = torch.full((2**26 + 5,), 0.1, device=device)
    expected = grad[0].item() * grad.numel() ** (1 / order)
    param = torch.nn.Parameter(torch.empty_like(grad))
    param.grad = grad
    assert clip_grad_norm_(param, math.inf, order).item() == near(expected)


@pytest.mark.parametrize("order", ORDERS)
def test_mixed_dtypes(device, order):
    torch.manual_seed(0)
    check([torch.randn(n).to(device, dtype) for dtype in DTYPES for n in (0, 5, 40_000)], order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("magnitude", [1e20, 1e30, 1e-8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_powers_beyond_the_range_of_float32(device, dtype, magnitude, order):
    if device.type != "cpu" and order == 2:
        magnitude = min(magnitude, 1e15)  # the promise for fused kernels ends at 1e18
    for size in (3, 50_000):
        check([torch.full((size,), magnitude, dtype=dtype, device=device)], order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("value", [math.nan, -math.nan, -math.inf])
def test_a_nonfinite_element_in_a_long_shard(device, value, order):
    for position in (0, 30_001, -1):
        grad = torch.ones(40_003, device=device)
        grad[position] = value
        assert clip_grad_norm_(with_grad(grad), math.inf, order).item() == near(abs(value))


def test_the_cpu_does_not_round_the_coefficient_to_bf16():
    torch.manual_seed(0)
    param = with_grad(torch.randn(100_000).bfloat16())
    expected = (param.grad.double() * 0.9015).bfloat16()
    clip_grad_norm_(param, 0.9015 * true_norm([param.grad]))
    assert (param.grad != expected).float().mean() < 0.01


class Tagged(torch.Tensor):
    """A subclass that notes the operators it is asked for."""

    asked = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.asked += (getattr(func, "__name__", ""),)
        return super().__torch_function__(func, types, args, kwargs)


UNUSUAL = {
    "complex64": lambda x: torch.complex(x, x.flip(0)),
    "complex128": lambda x: torch.complex(x, x.flip(0)).to(torch.complex128),
    "conjugate": lambda x: torch.complex(x, x.flip(0)).conj(),
    "transposed": lambda x: x.T,
    "every other": lambda x: x[::2, 1::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "channels last": lambda x: x.view(2, 3, 1, -1).contiguous(memory_format=torch.channels_last),
    "sparse": lambda x: x.relu().to_sparse(),
    "sparse and empty": lambda x: (x * 0).to_sparse(),
    "sparse with repeats": lambda x: torch.sparse_coo_tensor(
        [[0, 1, 0, 0, 1, 2]], x.abs(), x.shape, device=x.device, check_invariants=True
    ),
    "subclass": lambda x: x.as_subclass(Tagged),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_gradients(device, kind, order):
    torch.manual_seed(0)
    for width in (4, 200_002):
        grad = UNUSUAL[kind](torch.randn(6, width, device=device))
        check([grad, torch.randn(3, device=device)], order)


def test_a_subclass_goes_through_its_own_operators():
    Tagged.asked = ()
    norm = clip_grad_norm_(with_grad(torch.tensor([3.0, 4.0]).as_subclass(Tagged)), 1.0)
    assert type(norm) is torch.Tensor and norm == 5
    assert {"linalg_vector_norm", "mul_"} <= set(Tagged.asked)


def test_a_sparse_gradient_is_summed_before_it_is_clamped(device):
    embedding = torch.nn.Embedding(3, 1, sparse=True, device=device)
    embedding(torch.tensor([0, 0, 0, 2], device=device)).sum().backward()
    clip_grad_value_(embedding, 2.0)
    assert embedding.weight.grad.to_dense().flatten().tolist() == [2, 0, 1]


def peak_bytes(call):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
def test_extra_memory_stays_far_below_the_size_of_the_shard(order, view):
    param = with_grad(view(torch.ones(4096, 4096, dtype=torch.bfloat16)))
    assert 0 < peak_bytes(lambda: clip_grad_norm_(param, 0.5, order)) <= 5 * 2**20


def test_extra_memory_does_not_grow_with_the_number_of_tiny_tensors():
    params = [with_grad(torch.ones(2000)) for _ in range(2000)]
    assert 0 < peak_bytes(lambda: clip_grad_norm_(params, 0.5)) <= 2**20
    assert true_norm(param.grad for param in params) == near(0.5)


def test_a_short_tensor_costs_no_operator_of_its_own():
    counts = []
    for tensors in (10, 1000):
        params = [with_grad(torch.ones(4)) for _ in range(tensors)]
        with Watch() as watch:
            clip_grad_norm_(params, 1.0)
        counts.append(watch.computing)
    assert counts[0] == counts[1]
