"""The four functions on unsharded tensors, without a process group."""

import gc
import inspect
import math
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fsdp_clip
from fsdp_clip import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from ..support.models import Net, batch
from ..support.old_torch import HAS_TORCHSCRIPT
from ..support.oracle import (
    assert_clipped,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    widened,
    with_grad,
)
from ..support.watch import Watch


def three_four():
    return with_grad(torch.tensor([3.0, 4.0]))


def test_only_the_contract_is_public():
    public = {name for name in dir(fsdp_clip) if not name.startswith("_")} - {"integrations"}
    assert public == set(fsdp_clip.__all__)
    assert_expected_inline(
        " ".join(sorted(public)),
        """AdaGC AutoClip ClipResult Diverged Explanation GradClipper Incident Rule Sigmas ValidationReport ZClip clip_grad_norm_ clip_grad_value_ clip_grads_with_norm_ get_total_norm mark_sharded mark_tied patch validate""",
    )


@pytest.mark.parametrize(
    "name", ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]
)
def test_signatures_begin_like_torchs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(home, name)).parameters.values()]
        for home in (fsdp_clip, torch.nn.utils)
    )
    if ("dtype", None) in theirs:  # it came after pp_mesh had taken its place, so it is a keyword
        assert ours[-1] == theirs.pop() == ("dtype", None)
    assert ours[: len(theirs)] == theirs


def test_the_dtype_of_a_total_norm(device):
    values = [torch.full((3,), 0.1, dtype=torch.bfloat16, device=device)]
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        norm = fsdp_clip.get_total_norm(values, dtype=dtype)
        expected = torch.linalg.vector_norm(values[0].double()).to(dtype)
        torch.testing.assert_close(norm, expected, rtol=1e-6, atol=0)
    assert "dtype" in error_of(TypeError, fsdp_clip.get_total_norm, values, dtype=torch.int32)


@pytest.mark.parametrize("order", [-math.inf, -1.5, 0, 0.5, 1, 2, 2.5, 8, math.inf, "inf"])
@pytest.mark.parametrize("foreach", [None, True, False])
def test_same_as_torch_in_float64(device, order, foreach):
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        grads = [torch.randn(draw.choice([(), (1,), (7,), (3, 5), (3000,)])) for _ in range(4)]
        for value in draw.choice([[], [], [0.0], [math.inf], [math.nan], [-math.inf, math.nan]]):
            draw.choice(grads).view(-1)[0] = value
        twins = [with_grad(grad.double()) for grad in grads]
        params = [with_grad(grad.to(device)) for grad in grads]
        max_norm = draw.choice([0.0, 0.01, 1.0, 1e9])
        expected = torch.nn.utils.clip_grad_norm_(twins, max_norm, order, foreach=False).item()
        total = get_total_norm([param.grad for param in params], order, foreach=foreach)
        norm = clip_grad_norm_(params, max_norm, order, foreach=foreach)
        assert [norm.item(), total.item()] == near([expected, expected])
        for param, twin in zip(params, twins, strict=True):
            torch.testing.assert_close(
                widened(param.grad), twin.grad, rtol=1e-5, atol=1e-12, equal_nan=True
            )


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_value_clipping_and_scaling_match_torch(device, foreach, dtype):
    grad = torch.tensor([-3.0, 0.25, 7.0, math.nan, math.inf], dtype=dtype, device=device)
    for name, arguments in (
        ("clip_grad_value_", (0.5,)),
        ("clip_grad_value_", (math.inf,)),
        ("clip_grads_with_norm_", (1.0, torch.tensor(4.0))),
    ):
        ours, theirs = with_grad(grad.clone()), with_grad(grad.clone())
        assert getattr(fsdp_clip, name)(ours, *arguments, foreach=foreach) is None
        getattr(torch.nn.utils, name)(theirs, *arguments)
        torch.testing.assert_close(ours.grad, theirs.grad, equal_nan=True)


def test_a_bound_beyond_the_dtype_clamps_nothing_finite():
    param = with_grad(torch.tensor([6e4], dtype=torch.float16))
    clip_grad_value_(param, 1e6)
    assert param.grad.item() == 6e4


def test_every_form_of_parameters():
    net = Net()
    net(batch(0, 0)).backward()
    expected = true_norm(param.grad for param in net.parameters())
    for given in (
        net,
        net.parameters(),
        tuple(net.parameters()),
        [net, net.head, net.gain],
        [net.gain, net.embed, net.layers, *net.head.parameters(), net.gain],
        torch.compile(net, backend="eager"),
        *([[net, torch.jit.script(nn.Sequential(net.head))]] if HAS_TORCHSCRIPT else []),
    ):
        assert clip_grad_norm_(given, math.inf).item() == near(expected)
    assert clip_grad_norm_(net.gain, math.inf).item() == near(net.gain.grad.abs().item())


def test_the_result_is_new_and_float32_unless_a_parameter_is_float64(device):
    params = [with_grad(torch.ones(4, dtype=torch.bfloat16, device=device))]
    first = clip_grad_norm_(params, 1.0)
    assert (first.dtype, first.device.type, first._base) == (torch.float32, device.type, None)
    params.append(nn.Parameter(torch.ones(1, dtype=torch.float64, device=device)))
    assert clip_grad_norm_(params, 1.0).dtype == torch.float64
    assert first.item() == 2


def test_max_norm_may_be_a_tensor_and_total_norm_a_number(device):
    for home in ("cpu", device):
        param = with_grad(torch.tensor([3.0, 4.0], device=device))
        clip_grad_norm_(param, torch.tensor(2.5, device=home))
        clip_grads_with_norm_(param, torch.tensor(1.0, device=home), 2.0)
        assert param.grad.tolist() == near([0.75, 1.0])


def test_an_infinite_max_norm_only_measures():
    param = with_grad(torch.tensor([1.0, math.inf]))
    assert clip_grad_norm_(param, math.inf) == math.inf
    assert param.grad.tolist() == [1.0, math.inf]


def test_a_step_that_does_not_clip_writes_nothing_on_the_cpu():
    param = three_four()
    clip_grad_norm_(param, 6.0)
    assert param.grad._version == 0


@pytest.mark.parametrize(("foreach", "used"), [(None, True), (True, True), (False, False)])
@pytest.mark.parametrize("is_host", [True, False])
def test_foreach_means_what_it_does_in_torch(monkeypatch, is_host, foreach, used):
    monkeypatch.setattr(fsdp_clip._core.devices, "is_host", lambda device: is_host)
    with Watch() as watch:
        clip_grad_norm_(three_four(), 1.0, foreach=foreach)
    fused = {"_foreach_mul_"} if is_host else {"_foreach_norm", "_foreach_mul_"}
    assert {name for name in watch.computing if "foreach" in name} == (fused if used else set())


def test_a_device_without_foreach_goes_tensor_by_tensor():
    param = with_grad(torch.ones(3, device="meta"))
    with Watch() as watch:
        assert clip_grad_norm_(param, 1.0).is_meta
    assert "mul_" in watch.computing and not any("foreach" in name for name in watch.computing)
    assert_expected_inline(
        error_of(RuntimeError, clip_grad_norm_, param, 1.0, foreach=True),
        """foreach=True was passed, but can't use the foreach API on meta tensors. Leave foreach as None.""",
    )


def test_bad_arguments_say_what_to_do_and_change_nothing():
    param, complex_param = three_four(), with_grad(torch.ones(2, dtype=torch.complex64))
    before = snapshot([param])
    messages = [
        error_of(ValueError, clip_grad_norm_, param, -1),
        error_of(ValueError, clip_grad_norm_, param, math.nan),
        error_of(ValueError, clip_grad_norm_, param, torch.tensor(-1.0)),
        error_of(ValueError, clip_grad_norm_, param, torch.ones(2)),
        error_of(TypeError, clip_grad_norm_, param, "all"),
        error_of(ValueError, clip_grad_norm_, param, 1, math.nan),
        error_of(TypeError, clip_grad_norm_, [("weight", param)], 1),
        error_of(TypeError, clip_grad_norm_, {"weight": param}, 1),
        error_of(TypeError, clip_grad_norm_, param, 1, pp_mesh="pp"),
        error_of(TypeError, get_total_norm, nn.Linear(1, 1)),
        error_of(TypeError, get_total_norm, torch.optim.SGD([param])),
        error_of(ValueError, clip_grads_with_norm_, param, -1, torch.tensor(5.0)),
        error_of(ValueError, clip_grads_with_norm_, param, 1, torch.ones(2)),
        error_of(ValueError, clip_grad_value_, param, -1),
        error_of(ValueError, clip_grad_value_, [param, complex_param], 1),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.
max_norm must be 0 or more, not nan. Pass math.inf for no limit.
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.
max_norm must be a number or a 0-dim tensor, but has shape (2,).
max_norm must be a number, not 'all'.
norm_type is NaN. Pass an order such as 2.0 or math.inf.
Expected a module, a tensor, an optimizer, a parameter group or an iterable of them, but found str. Pass the model, or model.parameters().
Expected a module, a tensor, an optimizer, a parameter group or an iterable of them, but found dict. Pass the model, or model.parameters().
pp_mesh must be a 1-D DeviceMesh or a ProcessGroup, not str.
get_total_norm measures tensors, not modules or optimizers. For the norm of their gradients, call clip_grad_norm_(model, None).
get_total_norm measures tensors, not modules or optimizers. For the norm of their gradients, call clip_grad_norm_(model, None).
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.
total_norm must be a number or a 0-dim tensor, but has shape (2,).
clip_value must be 0 or more, not -1.0. Pass math.inf for no limit.
Complex gradients have no order to clamp by. Use clip_grad_norm_.""",
    )
    assert_scaled(before, 1)


def test_error_if_nonfinite_is_torchs_error():
    params = [three_four(), with_grad(torch.tensor([math.inf]))]
    before = snapshot(params)
    ours = error_of(RuntimeError, clip_grad_norm_, params, 1.0, error_if_nonfinite=True)
    assert_scaled(before, 1)
    assert ours == error_of(RuntimeError, torch.nn.utils.clip_grad_norm_, params, 1.0, 2.0, True)


def test_a_call_that_finds_no_gradient_warns_once_at_the_callers_line():
    net = Net()
    used_up = net.parameters()
    list(used_up)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for given in (used_up, used_up, [], [], net, net):
            assert clip_grad_norm_(given, 1.0) == 0
    assert {warning.filename for warning in caught} == {__file__}
    assert_expected_inline(
        "\n".join(str(warning.message) for warning in caught),
        """\
`parameters` is an empty generator, no gradient clipping will occur.
No gradient to clip: `parameters` is empty. Clip between backward and zero_grad.
No gradient to clip: every `.grad` is None. Clip between backward and zero_grad.""",
    )


def test_changes_to_the_model_show_in_the_next_call():
    net = Net()
    net.head.requires_grad_(False)
    for change in (
        lambda: None,
        lambda: net.head.requires_grad_(True),
        lambda: net.layers.append(nn.Linear(6, 6)),
        lambda: net.embed.requires_grad_(False),
    ):
        change()
        net.zero_grad()
        net(batch(0, 0)).backward()
        expected, before = true_norm(p.grad for p in net.parameters()), snapshot(net.parameters())
        assert clip_grad_norm_(net, 0.1).item() == near(expected)
        assert_clipped(before, expected, 0.1)


def test_nothing_outlives_a_call_even_without_the_collector():
    net = Net()
    net(batch(0, 0)).backward()
    clipper = fsdp_clip.GradClipper(net, 0.1, track="layers")
    clipper.clip_()  # the first call imports torch's compiler, which leaves cycles of its own
    gc.disable()
    try:
        for call in (clipper.clip_, clipper.explain, lambda: clip_grad_norm_(net, 0.01)):
            net(batch(0, 0)).backward()
            call()
            memory = [weakref.ref(param.grad.untyped_storage()) for param in net.parameters()]
            net.zero_grad()
            assert not any(ref() is not None for ref in memory)
    finally:
        gc.enable()
    assert not any(weakref.getweakrefs(param) for param in net.parameters())


def test_threads_do_not_disturb_each_other():
    def measure(size):
        return {clip_grad_norm_(with_grad(torch.ones(size**2)), 1.0).item() for _ in range(50)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(measure, (2, 3, 4))) == [{2}, {3}, {4}]


def test_the_call_has_a_range_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        clip_grad_norm_(three_four(), 1.0)
        fsdp_clip.GradClipper(three_four(), 1.0).clip_()
    names = {event.name for event in profile.events()}
    assert {"fsdp_clip::clip_grad_norm_", "fsdp_clip::GradClipper.clip_"} <= names


def test_a_norm_beyond_the_range_of_the_result_is_not_finite():
    param = with_grad(torch.full((4,), 3e38))
    error_of(RuntimeError, clip_grad_norm_, param, 1.0, error_if_nonfinite=True)
    assert fsdp_clip.GradClipper(param, 1.0).clip_().skipped and param.grad[0] == 3e38
    assert clip_grad_norm_(param, 1.0) == math.inf and true_norm([param.grad]) == near(1.0)


def test_autocast_does_not_reach_inside(device):
    for call in (clip_grad_norm_, lambda *args: fsdp_clip.GradClipper(*args).clip_().total_norm):
        params = [with_grad(torch.ones(2, dtype=torch.bfloat16, device=device)) for _ in range(2)]
        with torch.autocast(device.type, torch.float16):
            assert call(params, 1.0) == 2 and torch.is_autocast_enabled(device.type)
        assert params[0].grad.tolist() == [0.5, 0.5]


def test_gradients_in_the_wrong_place_are_refused():
    aside, param = nn.Parameter(torch.ones(1)), three_four()
    aside.main_grad = torch.ones(1)
    assert "main_grad" in error_of(RuntimeError, clip_grad_norm_, [aside, param], 1.0)
    for call in (
        lambda: clip_grads_with_norm_([param.grad], 1.0, torch.tensor(5.0)),
        lambda: clip_grad_value_([param.grad], 1.0),
        lambda: clip_grad_norm_([param.grad], 1.0),
    ):
        assert "look like gradients themselves" in error_of(TypeError, call)
    assert param.grad.tolist() == [3, 4]
