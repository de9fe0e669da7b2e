"""GradClipper: one decision for all ranks and optimizers."""

import gc
import math
import sys
import tracemalloc
import warnings

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.optim import SGD, Adam, AdamW

from fsdp_clip import GradClipper, ZClip

from ..support.layouts import build, mesh_of, shard, start, world_size
from ..support.models import Net, batch
from ..support.oracle import (
    assert_clipped,
    assert_scaled,
    error_of,
    local,
    near,
    snapshot,
    true_norm,
    with_grad,
)
from ..support.simulation import pose_as_accelerator
from ..support.training import bits, poison
from ..support.watch import Watch


def _muon_beside_adamw(params):
    matrices = [param for param in params if param.ndim == 2]
    return [torch.optim.Muon(matrices), AdamW([param for param in params if param.ndim != 2])]


OPTIMIZERS = {
    "sgd": lambda params: [SGD(params, 0.1, momentum=0.9, foreach=False)],
    "foreach": lambda params: [AdamW(params, 0.01, eps=1e-3, foreach=True)],
    "fused": lambda params: [AdamW(params, 0.01, eps=1e-3, fused=True)],
    "two fused": lambda params: [
        Adam(params[:2], eps=1e-3, fused=True),
        AdamW(params[2:], eps=1e-3, fused=True),
    ],
    "muon": _muon_beside_adamw,
}


def _guarded_steps(device, name, kind):
    job = build(name, device)
    if kind == "two fused":  # take the accelerator's way, where the kernels do the skipping
        pose_as_accelerator()
    optimizers = OPTIMIZERS[kind](list(job.model.parameters()))
    twin_optimizers = OPTIMIZERS[kind](list(job.twin.parameters()))
    clipper = GradClipper(job.model, 0.3, skip_above=50.0, **job.options)
    results = []
    for step, fault in enumerate([None, math.nan, None, math.inf, 1e3, None]):
        job.backward(step)
        if fault and dist.get_rank() == dist.get_world_size() - 1:
            poison(job.model, fault)
        state, grads = bits(job.model, *optimizers), snapshot(job.model.parameters())
        results.append(clipper.step(optimizers))
        assert results[-1].skipped == bool(fault)
        assert (bits(job.model, *optimizers) == state) == bool(fault)
        if fault is None:
            # Muon works in bf16, so its runs drift apart.
            assert results[-1].total_norm.item() == near(
                job.true_norm(), 1e-2 if kind == "muon" else 1e-4
            )
            torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.3)
            for optimizer in twin_optimizers:
                optimizer.step()
        elif not math.isfinite(fault):
            assert_scaled(grads, 1)
    return [repr(result.metrics()) for result in results]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("fsdp2", kind) for kind in OPTIMIZERS),
        ("fsdp1-full_shard", "fused"),
        ("fsdp1-full_shard-orig", "foreach"),
        ("fsdp2-tp-some-layers", "sgd"),
        ("pipeline-fsdp2", "two fused"),
    ],
)
def test_a_bad_step_on_one_rank_moves_nothing_on_any(ranks, name, kind):
    if kind == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    first, *others = ranks(world_size(name), _guarded_steps, name, kind)
    assert all(other == first for other in others)


def test_results_and_metrics_outlast_later_steps(device):
    param = with_grad(torch.zeros(2, device=device))
    clipper, results = GradClipper(param, 2.5, skip_above=10), []
    for values in ([3.0, 4.0], [0.0, 1.0], [0.0, 20.0], [1.0, math.inf]):
        param.grad = torch.tensor(values, device=device)
        results.append(clipper.clip_())
    assert param.grad.tolist() == [1.0, math.inf]
    fields = ("total_norm", "threshold", "scale", "clipped", "skipped")
    assert all(getattr(results[0], name).shape == () for name in fields)
    assert [[getattr(result, name).item() for name in fields] for result in results] == [
        near([5, 2.5, 0.5, True, False]),
        [1, 2.5, 1, False, False],
        near([20, 2.5, 0.125, True, True]),
        [math.inf, 2.5, 1, False, True],
    ]
    assert results[0].norms == {}
    assert results[2].metrics() == near(
        {
            "grad_norm": 20,
            "clip/threshold": 2.5,
            "clip/scale": 0.125,
            "clip/rate": 2 / 3,
            "clip/skips": 1,
            "clip/skip_limit": 10,
            "clip/replays": 0,
            "clip/norm_after": 2.5,
        }
    )


def test_max_norm_can_be_assigned_between_steps(device):
    param = with_grad(torch.zeros(2, device=device))
    clipper, limit = GradClipper(param, 1.0), torch.tensor(4.0, device=device)
    results = []
    for value, expected in ((2, 2), (limit, 4), (math.inf, 5), (ZClip(3.0), 3), (0, 0)):
        clipper.max_norm = value
        param.grad = torch.tensor([3.0, 4.0], device=device)
        results.append(clipper.clip_())
        assert clipper.max_norm is value and true_norm([param.grad]) == near(expected)
    limit.fill_(9)
    assert [result.threshold.item() for result in results] == [2, 4, math.inf, 3, 0]


def _following(device):
    job = start(device)
    net, twin = job.model, job.twins[0]
    clipper = GradClipper(net, 0.1)
    stale, follows = GradClipper(list(net.parameters()), 0.1), GradClipper(net.parameters(), None)
    mesh = mesh_of(device, dp=2)
    for model in (net, twin):
        model.layers[0].requires_grad_(False)
    shard(net, mesh)

    def unfreeze():
        for model in (net, twin):
            model.layers[0].requires_grad_(True)

    def replace_a_layer():
        adapter = nn.Linear(6, 6)
        twin.layers[1] = nn.Linear(6, 6).double()
        twin.layers[1].load_state_dict(adapter.state_dict())
        net.layers[1] = torch.distributed.fsdp.fully_shard(adapter.to(device), mesh=mesh)

    for change in (lambda: None, unfreeze, replace_a_layer):
        change()
        before = snapshot(job.backward().model.parameters())
        assert clipper.clip_().total_norm.item() == near(job.true_norm())
        assert_clipped(before, job.true_norm(), 0.1)

    messages = [error_of(RuntimeError, stale.clip_)]
    loss = job.loss()
    shown = GradClipper(list(net.parameters()), None)  # the root's are unsharded copies now
    loss.backward()
    job.backward()
    for each in (shown, follows):
        assert each.clip_().total_norm.item() == near(job.true_norm())
    other = with_grad(torch.ones(1))
    messages.append(error_of(RuntimeError, GradClipper(other, 1.0).step, SGD(net.parameters())))
    return "\n".join(messages)


def test_a_module_is_followed_and_a_stale_list_is_refused(ranks):
    assert_expected_inline(
        ranks(2, _following)[0],
        """\
This GradClipper's list of parameters has no gradients, or is stale: fully_shard, to_empty and assigning loads replace a model's parameters. Build it from the module, which it can follow, and clip between backward and zero_grad.
The optimizers hold 12 trainable parameters that this GradClipper does not, and none that it does: its list is stale. Build it from the modules that hold them all.""",
    )


def test_parameters_outside_the_clipper_are_stepped_unclipped_with_a_warning():
    net = Net()
    net(batch(0, 0)).backward()
    optimizer, clipper = SGD(net.parameters(), 1.0), GradClipper(net.head, 0.01)
    expected = (net.gain - net.gain.grad).item()
    with pytest.warns(UserWarning, match="neither clipped nor checked"):
        clipper.step(optimizer)
    assert net.gain.item() == expected


@pytest.mark.parametrize("kind", ["generator", "filter"])
def test_a_step_with_parameters_that_are_used_up_is_refused(kind):
    net = Net()
    params = net.parameters() if kind == "generator" else filter(torch.is_tensor, net.parameters())
    optimizer, before = SGD(params, 1.0), bits(net)
    net(batch(0, 0)).backward()
    assert "can be read only once" in error_of(ValueError, GradClipper(params, 1.0).step, optimizer)
    assert bits(net) == before


@pytest.mark.parametrize("flag", [False, True])
def test_a_flag_is_no_limit(flag):
    net = Net()
    assert "Pass None" in error_of(TypeError, GradClipper, net, 1.0, skip_above=flag)
    assert "Pass None" in error_of(TypeError, GradClipper, net, flag)
    assert "Pass None" in error_of(TypeError, GradClipper, net, {"a": flag}, clip_by={"a": net})
    assert "must be an int" in error_of(ValueError, GradClipper, net, 1, max_consecutive_skips=flag)


def test_bad_arguments():
    net = Net()
    clipper = GradClipper(net, 1.0)
    messages = [
        error_of(ValueError, GradClipper, net, -1),
        error_of(ValueError, setattr, clipper, "max_norm", math.nan),
        error_of(ValueError, GradClipper, net, 1, skip_above=-1),
        error_of(ValueError, GradClipper, net, 1, max_consecutive_skips=1.5),
        error_of(ValueError, GradClipper, net, 1, track="layer"),
        error_of(ValueError, GradClipper, list(net.parameters()), 1, track="layers"),
        error_of(TypeError, GradClipper, net, 1, track=len),
        error_of(TypeError, clipper.step, net),
        error_of(ValueError, clipper.explain, -1),
    ]
    assert clipper.max_norm == 1.0
    assert_expected_inline(
        "\n".join(messages),
        """\
max_norm must be 0 or more, not -1.0. Pass math.inf for no limit.
max_norm must be 0 or more, not nan. Pass math.inf for no limit.
skip_above must be 0 or more, not -1.0. Pass math.inf for no limit.
max_consecutive_skips must be an int of 0 or more, not 1.5.
track must be "parameters", "layers" or a function from a parameter's name to a label, not 'layer'.
track needs names, which bare tensors lack. Pass their module.
track must return a str or None, but gave 4 for gain.
Expected an optimizer or several, not Net.
top must be an int of 0 or more, not -1.""",
    )


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps():
    model = nn.Linear(2, 2)
    clipper = GradClipper(model, ZClip(), track="layers")

    def steps(count):
        for _ in range(count):
            model.weight.grad = torch.ones(2, 2)
            clipper.clip_()
        gc.collect()
        sys._clear_type_cache()  # which slowly fills, up to a bound, with names that torch looks up
        return len(gc.get_objects())

    objects = steps(100)
    assert steps(9_000) - objects < 50
    tracemalloc.start()
    try:
        steps(400)  # until what each step replaces is all traced
        settled = tracemalloc.get_traced_memory()[0]
        steps(500)
        assert tracemalloc.get_traced_memory()[0] - settled < 500 * 8  # less than a pointer a step
    finally:
        tracemalloc.stop()


def _nan_outside_the_clipper(device, name):
    warnings.filterwarnings("ignore", "The optimizers hold")
    job = build(name, device).backward()
    is_last = dist.get_rank() == dist.get_world_size() - 1
    # In the pipeline, only the last stage has parameters outside the clipper.
    inside = job.model if "pipeline" in name and not is_last else job.model.layers
    optimizer = SGD(job.model.parameters(), 0.1)
    clipper = GradClipper(inside, 0.1, **job.options)
    if is_last:
        local(job.model.head.weight.grad).view(-1)[0] = math.nan
    before = bits(job.model)
    result = clipper.step(optimizer)
    assert result.skipped and result.total_norm.isfinite() and bits(job.model) == before
    job.backward()
    assert not clipper.step(optimizer).skipped and bits(job.model) != before


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard-orig", "pipeline"])
def test_no_optimizer_steps_on_a_nan_that_lies_outside_the_clipper(ranks, name):
    ranks(2, _nan_outside_the_clipper, name)


def test_what_cannot_be_stepped_is_refused_before_anything_changes():
    param = with_grad(torch.tensor([3.0, 4.0]))
    clipper = GradClipper(param, 1.0)
    messages = [
        error_of(TypeError, clipper.step, torch.optim.LBFGS([param])),
        error_of(TypeError, clipper.step, SGD([param]), "scaler"),
        error_of(TypeError, clipper.before_step, SGD([param]), 1024.0),
        error_of(TypeError, clipper.clip_, skip=torch.ones(2) > 0),
        error_of(AttributeError, setattr, clipper, "norm_type", 1),
        error_of(TypeError, GradClipper, param, ZClip),
        error_of(TypeError, GradClipper, param, 1.0, on_skip="print"),
        error_of(TypeError, GradClipper, param, 1.0, incident_log=sys.stderr)[:27],
        error_of(ValueError, GradClipper, param, 1.0, blame=True),
        error_of(
            ValueError, clipper.load_state_dict, clipper.state_dict() | {"skipped_steps": 0.5}
        ),
    ]
    assert param.grad.tolist() == [3, 4] and clipper.state_dict()["accepted_steps"] == 0
    assert_expected_inline(
        "\n".join(messages),
        """\
LBFGS.step needs an argument, such as a closure, so GradClipper.step cannot call it. Call clip_() inside the closure, or before_step() before the step.
scaler must be a GradScaler or None, not str.
scaler must be a GradScaler or None, not float.
skip must be a bool or a 0-dim tensor, such as loss > limit, not tensor([True, True]).
norm_type cannot be changed on a GradClipper. Build a new one, and carry the state over with state_dict() and load_state_dict().
max_norm must be an instance of a rule. Pass ZClip().
on_skip must be a function of an Incident, not 'print'.
incident_log must be a path
blame needs the wrappers, which bare tensors lack. Pass their module.
Not a GradClipper state: 'skipped_steps' is 0.5, and not a whole number of steps. Pass what state_dict() returned, or skip loading to start afresh.""",
    )


def test_skip_above_and_the_patience_can_be_assigned():
    param = with_grad(torch.tensor([3.0, 4.0]))
    clipper = GradClipper(param, math.inf)
    for limit, skipped in ((1e-3, True), (None, False), (5, False), (4.9, True)):
        clipper.skip_above = limit
        assert clipper.clip_().skipped == skipped and clipper.skip_above == limit
    clipper.max_consecutive_skips = 1
    assert "2 steps in a row" in error_of(RuntimeError, clipper.clip_)


def _requested(device, name, options):
    job = build(name, device)
    options = job.options | ({"process_group": dist.group.WORLD} if options else {})
    clipper, optimizer = GradClipper(job.model, 0.1, **options), SGD(job.model.parameters(), 0.1)
    for asking in (*range(dist.get_world_size()), None):
        before = bits(job.backward().model)
        skip = dist.get_rank() == asking
        with Watch() as watch:
            result = clipper.step(
                optimizer, skip=torch.tensor(skip, device=device) if asking else skip
            )
        assert result.skipped == (bits(job.model) == before) == (asking is not None)
        assert result.total_norm.item() == near(job.true_norm())
    return watch.summary()


@pytest.mark.parametrize(
    ("name", "with_group", "collectives"),
    [
        ("fsdp2", False, "allreduce[0, 1]"),
        ("ddp", False, "allreduce[0, 1]"),
        ("hsdp", False, "allreduce[0, 1], allreduce[0, 2]"),
        ("hsdp", True, "allreduce[0, 1, 2, 3]"),
        ("fsdp1-hybrid_shard", False, "allreduce[0, 1], allreduce[0, 2]"),
        ("fsdp2-tp", False, "allreduce[0, 1, 2, 3]"),
        ("pipeline-fsdp2", False, "allreduce[0, 1], allreduce[0, 2]"),
    ],
)
def test_a_request_on_any_rank_skips_on_all(ranks, name, with_group, collectives):
    assert ranks(world_size(name), _requested, name, with_group)[0] == collectives


def _nowhere_to_send_it(device):
    param = with_grad(torch.ones(1, device=device))
    return error_of(ValueError, GradClipper(param, 0.5).clip_, skip=False), param.grad.item()


def test_a_request_that_could_not_reach_the_other_ranks_is_refused(ranks):
    assert all("Pass process_group" in text and x == 1 for text, x in ranks(2, _nowhere_to_send_it))
    assert GradClipper(with_grad(torch.ones(1)), 0.5).clip_(skip=True).skipped  # a world of one
