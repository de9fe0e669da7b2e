"""`multiply_by` and `max_norm=None`. The oracle multiplies a twin's gradients, and calls torch."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_clip import GradClipper, Sigmas, clip_grad_norm_, clip_grads_with_norm_

from ..support.layouts import build, world_size
from ..support.models import Job, Net, batch, twin_of
from ..support.oracle import (
    ORDERS,
    assert_same_weights,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    with_grad,
)
from ..support.training import bits
from ..support.watch import Watch


def _multiply(factors):
    for module, factor in factors.items():
        for param in module.parameters():
            if param.grad is not None:
                param.grad.mul_(float(factor))


def _alone(device):
    return Job(Net().to(device), [twin_of(Net())], device, data_rank=0, data_size=1)


def _forms(model, device):
    """Each as it is passed, and as a mapping."""
    tensor = torch.tensor(1 / 7, device=device)
    yield 3, {model: 3}
    yield tensor, {model: tensor}
    for mapping in (
        {model: 0.25},
        {model: tensor, model.layers: 3.0, model.layers[1].up: torch.tensor(5)},
        {model.head: 2.0, model.layers[0]: 0.5},
    ):
        yield mapping, mapping


def _step_by(way, given, optimizer, limit, **options):
    if way == "the function":
        norm = clip_grad_norm_(given, limit, **options)
    else:
        multiply_by = options.pop("multiply_by")
        clipper = GradClipper(given, limit, **options)
        arguments = [] if way == "clip_" else [optimizer]
        norm = getattr(clipper, way)(*arguments, multiply_by=multiply_by).total_norm
    if way != "step":
        optimizer.step()
    return norm


def _training(device, name):
    job = build(name, device)
    twin, saved = job.twins[0], list(job.model.parameters())
    optimizer, twins = torch.optim.SGD(saved, 0.1), torch.optim.SGD(twin.parameters(), 0.1)
    inner = getattr(job.model, "module", job.model)
    forms = list(zip(_forms(inner, device), _forms(twin, "cpu"), strict=True))
    ways = "the function", "step", "before_step", "clip_"
    for step in range(len(forms) * len(ways)):
        (multiply_by, _), (_, of_twin) = forms[step % len(forms)]
        way, limit, order = ways[step % 4], (0.01, None, 1e9)[step % 3], (2, 1, math.inf)[step // 7]
        job.backward(step)
        if step % 2 and "fsdp2" in name:
            with torch.no_grad():
                job.loss()
        _multiply(of_twin)
        expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), limit or 1e9, order)
        twins.step()
        given = (job.model, saved, optimizer)[step // 2 % 3]
        norm = _step_by(way, given, optimizer, limit, norm_type=order, multiply_by=multiply_by)
        assert norm.item() == near(expected.item()), step
        if hasattr(job.model, "reshard"):
            job.model.reshard()
        assert_same_weights(job.model, twin)


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "fsdp2-tied-frozen-checkpointed",
        "fsdp1-full_shard",
        pytest.param("fsdp2-tp", marks=pytest.mark.slow),
        pytest.param("fsdp1-ignored-tied-frozen-orig", marks=pytest.mark.slow),
    ],
)
def test_it_trains_as_if_the_gradients_were_multiplied_first(ranks, name):
    ranks(world_size(name), _training, name)


def _experts_and_stages(device, name):
    job = build(name, device).backward()
    if job.experts:
        ours = {job.model: 0.5, job.model.experts: 1 / job.experts}
        _multiply({job.twin: 0.5, job.twins[0].experts: 1 / job.experts})
    else:
        ours = 1.0 + job.options["pp_mesh"].get_local_rank()
        _multiply({twin: 1 + stage for stage, twin in enumerate(job.twins)})
    with Watch() as plain:
        clip_grad_norm_(job.model, None, **job.options)
    with Watch() as watch:
        norm = clip_grad_norm_(job.model, 0.01, multiply_by=ours, **job.options)
    assert norm.item() == near(job.true_norm()) and watch.collectives == plain.collectives
    assert clip_grad_norm_(job.model, None, **job.options).item() == near(0.01, 1e-4)


@pytest.mark.parametrize(
    "name", ["experts-by-hand-fsdp2", "experts-one-without-tokens", "pipeline-fsdp2"]
)
def test_experts_and_stages_have_factors_of_their_own(ranks, name):
    ranks(world_size(name), _experts_and_stages, name)


def _without_tokens(device):
    job = build("fsdp2", device)
    optimizer, weights = torch.optim.AdamW(job.model.parameters()), bits(job.model)
    tokens = torch.tensor(float(dist.get_rank()), device=device)  # none on rank 0
    for factor in (1 / tokens, tokens / tokens, {job.model.head: 1 / tokens}):
        for order in (2, math.inf):
            before = snapshot(job.backward().model.parameters())
            result = GradClipper(job.model, 1.0, order).step(optimizer, multiply_by=factor)
            assert result.skipped and not result.total_norm.isfinite()
            assert "non-finite" in error_of(
                RuntimeError, clip_grad_norm_, job.model, 1.0, order, True, multiply_by=factor
            )
            assert_scaled(before, 1)
    assert bits(job.model) == weights


def test_a_factor_that_is_not_finite_on_one_rank_skips_the_step_on_all(ranks):
    ranks(2, _without_tokens)


@pytest.mark.parametrize("order", [*ORDERS, 0.0, -2.0, -math.inf])
@pytest.mark.parametrize("factor", [1e-6, 300.0, torch.tensor(-0.5)])
def test_every_order(device, order, factor):
    job = _alone(device).backward()
    _multiply({job.twin: factor, job.twins[0].head: 2})
    mapping = {job.model: factor, job.model.head: 2}
    assert clip_grad_norm_(job.model, None, order, multiply_by=mapping) == near(
        job.true_norm(order), 1e-5 if order >= 0 else 1e-2
    )
    for ours, theirs in zip(job.model.parameters(), job.twin.parameters(), strict=True):
        scale = theirs.grad.abs().max()
        torch.testing.assert_close(
            ours.grad.cpu().double() / scale, theirs.grad / scale, atol=1e-5, rtol=0
        )


def test_labels_groups_rules_and_reports_see_the_product(device):
    job, incidents = _alone(device).backward(), []
    model, twin = job.model, job.twins[0]
    _multiply({twin: 10, twin.head: 100})
    head, embed = (true_norm(p.grad for p in part.parameters()) for part in (twin.head, twin.embed))
    clipper = GradClipper(
        model,
        {"head": 1.0, "embed": None},
        clip_by={"head": model.head, "embed": model.embed},
        track="layers",
        track_weights=True,
        skip_above=job.true_norm() / 2,
        on_skip=incidents.append,
    )
    result = clipper.clip_(multiply_by={model: 10, model.head: 100})
    metrics = result.metrics()
    assert (metrics["grad_norm/head"], metrics["grad_norm/embed"]) == near((head, embed))
    assert metrics["weight_norm"] == near(true_norm(twin.parameters()))
    assert result.skipped and (result.scales["head"], result.scales["embed"]) == near((1 / head, 1))
    assert true_norm(p.grad for p in model.head.parameters()) == near(1.0)
    assert true_norm([model.embed.weight.grad, model.gain.grad]) == near(
        true_norm([twin.embed.weight.grad, twin.gain.grad])
    )
    largest = "head.weight", near(twin.head.weight.grad.norm().item())
    assert (
        incidents[0].explanation.largest[0] == largest and clipper.explain().largest[0] == largest
    )


def test_with_a_loss_scaler_and_a_closure_that_counts_the_tokens(device):
    job = _alone(device)
    optimizer, scaler = (
        torch.optim.SGD(job.model.parameters(), 0.1),
        torch.amp.GradScaler(device.type),
    )
    factor = torch.zeros((), device=device)

    def closure():
        scaler.scale(job.loss()).backward()
        factor.fill_(0.125)

    clipper = GradClipper(job.model, None, skip_above=Sigmas())
    result = clipper.step(optimizer, scaler, closure=closure, multiply_by=factor)
    job.twin_backward()
    _multiply({job.twin: 0.125})
    torch.optim.SGD(job.twin.parameters(), 0.1).step()
    assert result.total_norm == near(job.true_norm()) and result.scale == 1 and not result.clipped
    torch.testing.assert_close(_flat(job.model), _flat(job.twin))


def _flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).cpu().float()


def test_the_gradients_are_written_once():
    net = Net()
    net(batch(0, 0)).backward()
    clipper = GradClipper(net, 1e-9)
    for multiply_by in (0.5, torch.tensor(0.5), {net: 0.5, net.head: 3}):
        for call in (clipper.clip_, lambda **options: clip_grad_norm_(net, 1e-9, **options)):
            versions = [param.grad._version for param in net.parameters()]
            call(multiply_by=multiply_by)
            assert [param.grad._version - 1 for param in net.parameters()] == versions


def test_a_mapping_follows_its_modules():
    model = nn.ModuleDict({"a": nn.ParameterList([with_grad(torch.ones(1))])})
    part, params = nn.ParameterList(), [model.a[0], with_grad(torch.ones(1))]
    for inside, expected in ((None, 2), (0, 3), (1, 6)):
        if inside is not None:
            part.append(params[inside])
        assert clip_grad_norm_(params, None, 1, multiply_by={part: 2}) == expected


def test_bad_factors_change_nothing():
    net = Net()
    net(batch(0, 0)).backward()
    before, optimizer = snapshot(net.parameters()), torch.optim.SGD(net.parameters())
    clipper = GradClipper(net, 0.01)
    for call in (
        lambda factor: clip_grad_norm_(net, 0.01, multiply_by=factor),
        lambda factor: clipper.clip_(multiply_by=factor),
        lambda factor: clipper.before_step(optimizer, multiply_by=factor),
        lambda factor: clipper.step(optimizer, closure=pytest.fail, multiply_by=factor),
    ):
        for bad in (0, -1.0, math.nan, math.inf, {net.head: 0.0}, torch.ones(2)):
            assert "multiply_by must be" in error_of(ValueError, call, bad)
        for bad in (
            "2",
            True,
            [2.0],
            {"head": 2.0},
            {net.gain: 2.0},
            {net: None},
            torch.tensor(1j),
        ):
            assert "multiply_by must be" in error_of(TypeError, call, bad)
    step = GradClipper(net.head, 0.01).step
    assert "leave their gradients out" in error_of(ValueError, step, optimizer, multiply_by=2)
    assert_scaled(before, 1)


def test_none_only_measures(device):
    param = with_grad(torch.tensor([3.0, 4.0, math.inf], device=device))
    before, clipper = snapshot([param]), GradClipper(param, None)
    assert clip_grad_norm_(param, None) == math.inf and clipper.clip_().skipped
    clip_grads_with_norm_(param, None, torch.tensor(math.inf))
    assert_scaled(before, 1)
    param.grad[2] = 0
    result = clipper.clip_()
    assert (result.total_norm, result.threshold, result.clipped) == (5, math.inf, False)
    clipper.max_norm = 1.0
    assert clipper.clip_().clipped
