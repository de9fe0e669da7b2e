"""`clip_by`: a threshold for each group, and one decision for all."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from expecttest import assert_expected_inline
from torch import nn
from torch.optim import SGD

import fsdp_clip
from fsdp_clip import AdaGC, AutoClip, GradClipper, Sigmas, ZClip

from ..support.harness import run_ranks
from ..support.layouts import build
from ..support.models import Net, batch
from ..support.oracle import assert_same_weights, error_of, near, true_norm, with_grad
from ..support.simulation import KERNEL_PATHS, use_kernels
from ..support.training import bits
from ..support.watch import Watch
from .formulas import formula_of, scale_of

LIMITS = {"layers": 0.02, "head": 0.05, "embed": 100.0}


def group_of(name):
    return next((group for group in LIMITS if name.startswith(group)), None)


def twin_groups(job, label=group_of):
    groups = {}
    for name, param in job.twin.named_parameters():
        groups.setdefault(label(name.partition(".")[2]), []).append(param)
    return groups


def check_fixed_limits(job):
    """test_layouts.py calls this on every layout."""
    clipper = GradClipper(job.model, LIMITS, clip_by=group_of, track="layers", **job.options)
    ungrouped = GradClipper(job.model, None, **job.options)
    with Watch() as plain:
        ungrouped.clip_()
    with Watch() as watch:
        result = clipper.clip_()
    assert watch.collectives == plain.collectives
    assert result.total_norm.item() == near(job.true_norm())
    groups, scales = twin_groups(job), {}
    assert result.norms["head"].item() == near(true_norm(p.grad for p in groups["head"]))
    largest = max(true_norm([param.grad]) for param in job.twin.parameters())
    if not job.options:  # equal names on two stages are one entry
        assert clipper.explain(1).largest[0][1] == near(largest)
    for group, limit in LIMITS.items():
        scales[group] = min(
            1, limit / (torch.nn.utils.clip_grad_norm_(groups[group], limit) + 1e-6)
        )
    assert {k: v.item() for k, v in result.scales.items()} == near(
        {k: float(v) for k, v in scales.items()}
    )
    assert result.threshold.item() == near(LIMITS[min(scales, key=scales.get)]) and result.clipped
    # What the clip has left, measured afresh, is what torch's has left of each of the twin's groups.
    left = GradClipper(job.model, math.inf, 1, track=lambda n: group_of(n) or "rest", **job.options)
    expected = {k or "rest": true_norm((p.grad for p in v), 1) for k, v in groups.items()}
    assert {k: v.item() for k, v in left.clip_().norms.items()} == near(expected)


def _adagc(device, name, path):
    use_kernels(path, device)
    job, rule = build(name, device), AdaGC(warmup_steps=2, warmup_max_norm=0.3)
    optimizers = [SGD(model.parameters(), 0.5) for model in (job.model, job.twin)]
    clipper, params = GradClipper(job.model, rule), list(job.twin.parameters())
    formula = formula_of(rule, len(params))
    for step in range(5):
        job.backward(step)
        assert clipper.step(optimizers[0]).clipped
        norms = [true_norm([param.grad]) for param in params]
        thresholds, keep = formula(norms)
        keep()
        for param, norm, threshold in zip(params, norms, thresholds, strict=True):
            param.grad *= scale_of(rule, norm, threshold)
        optimizers[1].step()
    assert_same_weights(job.model, job.twin)


@pytest.mark.parametrize("path", KERNEL_PATHS)
@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard"])
@pytest.mark.slow
def test_adagc_leaves_the_twins_weights_on_every_kernel_path(ranks, name, path):
    ranks(2, _adagc, name, path)


def _many_steps(device, name, path):
    use_kernels(path, device)
    job = build(name, device)
    optimizer = torch.optim.AdamW(job.model.parameters(), 0.01)
    clipper = GradClipper(job.model, AutoClip(30.0), clip_by="layers", skip_above=Sigmas(1.0, 16))
    for step in range(24 if path == "triton" else 60):
        optimizer.zero_grad()
        job.loss(step).backward()
        result = clipper.step(optimizer)
    assert result.metrics()["clip/rate"] > 0.5
    return bits(job.model), {key: value.tolist() for key, value in clipper.state_dict().items()}


@pytest.mark.parametrize("path", KERNEL_PATHS)
@pytest.mark.slow
def test_replicas_hold_the_same_bits_after_many_steps(ranks, path):
    found = ranks(4, _many_steps, "hsdp", path)
    assert found[:2] == found[2:] and found[0][1] == found[1][1]


def _by_members(device, name):
    job = build(name, device).backward()
    model, twin = job.model, job.twins[0]
    optimizer = SGD(model.layers[1].parameters())
    members = {
        "first": model.layers[0],
        "second": optimizer,
        "ends": iter([model.embed, model.head]),
    }
    result = GradClipper(model, 0.01, clip_by=members, track={"all": [model]}).clip_()
    parts = {
        "first": twin.layers[0],
        "second": twin.layers[1],
        "ends": nn.Sequential(twin.embed, twin.head),
    }
    expected = {
        k: 0.01 / (true_norm(p.grad for p in v.parameters()) + 1e-6) for k, v in parts.items()
    }
    assert {label: scale.item() for label, scale in result.scales.items()} == near(expected)
    assert result.norms["all"].item() == near(job.true_norm())


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "fsdp1-full_shard-orig"])
def test_groups_of_modules_parameters_and_optimizers(ranks, name):
    ranks(2, _by_members, name)


def test_an_optimizer_is_followed_and_what_is_in_no_group_is_still_guarded():
    a, b, c = params = [with_grad(torch.tensor([2.0])) for _ in range(3)]
    adamw, muon = SGD([a], 1.0), SGD([c], 1.0)
    clipper = GradClipper(params, {"adamw": torch.tensor(1.0)}, clip_by={"adamw": adamw})
    assert clipper.step([adamw, muon]).total_norm.item() == near(math.sqrt(12))
    assert [param.item() for param in params] == near([-1, 0, -2])
    adamw.add_param_group({"params": [b]})
    assert clipper.clip_().scale.item() == near(1 / math.sqrt(5))
    c.grad.fill_(math.nan)
    assert clipper.step([adamw, muon]).skipped and a.item() == near(-1)


@pytest.mark.parametrize("path", KERNEL_PATHS)
def test_shared_memory_takes_the_smaller_scale(path):
    run_ranks(1, _shared_memory, path, backend=None)


def _shared_memory(_, path):
    use_kernels(path)
    buffer = torch.ones(6)
    model = nn.ParameterDict({"a": with_grad(buffer[:4]), "b": with_grad(buffer[2:])})
    GradClipper(model, {"a": 1.0, "b": 0.5}, clip_by="parameters").clip_()
    assert buffer.tolist() == near([0.5] * 2 + [0.25] * 4)


def _tied_stages(device):
    rank, stages = dist.get_rank(), dist.group.WORLD
    name, own = [("embed", "first"), ("head", "second")][rank]
    model = nn.ParameterDict(
        {key: with_grad(torch.tensor([3.0, 4.0], device=device)) for key in (name, own)}
    )
    fsdp_clip.mark_tied(model[name], stages)
    scales = GradClipper(model, 1.0, clip_by="parameters", pp_mesh=stages).clip_().scales
    assert list(scales) == ["embed", "first", "second"] and model[name].grad.tolist() == near(
        [0.6, 0.8]
    )

    def refused(max_norm=1.0, **options):
        return error_of(
            (ValueError, TypeError), GradClipper, model, max_norm, pp_mesh=stages, **options
        )

    twice = {"a": [model[own]], "b": [model[own]] * rank}  # the fault is on one rank only
    return [
        refused(clip_by=lambda name: name),
        refused(clip_by=twice),
        refused({"first": 1.0, "other": 1.0}, clip_by=lambda name: name if name == own else None),
        refused(clip_by=lambda name: 7 if rank else None),
        refused(clip_by=lambda name: None),
        refused(clip_by={"a": [with_grad(torch.ones(1))] * rank}),
        refused(clip_by={"a": "first"}),
        refused({"first": 1.0}),
    ]


def test_tied_copies_are_joined_and_bad_groups_raise_on_every_rank(ranks):
    first, second = ranks(2, _tied_stages)
    assert first == second
    assert_expected_inline(
        "\n".join(first),
        """\
embed and head are tied, but clip_by puts them in 'embed' and 'head', so the copies would drift apart. Give them one label.
second is in both 'a' and 'b' of clip_by. Give each parameter at most one label.
The keys of max_norm must be the groups of clip_by, but it lacks ['second'], and ['other'] are no groups. Pass one number for each group.
clip_by must return a str or None, but gave 7 for head.
clip_by puts no parameter in any group, so nothing would be clipped. Check the names that it expects against model.named_parameters().
clip_by['a'] has parameters that this GradClipper does not. Build both from the same model, after it has been sharded.
clip_by must map each label, a str, to modules, parameters or an optimizer, but its entry for 'a' does not.
The keys of max_norm must be the groups of clip_by, but it lacks [], and ['first'] are no groups. Pass one number for each group.""",
    )


def _state_across_splits(_, folder):
    """One process saves what two stages load."""
    net, pipelined = Net(), dist.get_world_size() > 1
    options = {"pp_mesh": dist.group.WORLD} if pipelined else {}
    net(batch(0, 0)).backward()
    names = [("gain", "embed"), ("layers", "head")][dist.get_rank()]
    for name in names if pipelined else ():
        setattr(net, name, None)
    clipper = GradClipper(net, AdaGC(), skip_above=Sigmas(), **options)
    if pipelined:
        dcp.load({"clipper": clipper}, checkpoint_id=folder)
        fixed = GradClipper(net, 1.0, **options)
        assert "saved with AdaGC" in error_of(
            ValueError, dcp.load, {"clipper": fixed}, checkpoint_id=folder
        )
    else:
        clipper.clip_()
        dcp.save({"clipper": clipper}, checkpoint_id=folder)
    return {key: value.tolist() for key, value in clipper.state_dict().items()}


def test_a_state_loads_at_another_pipeline_split(tmp_path):
    (saved,) = run_ranks(1, _state_across_splits, tmp_path)
    assert (
        run_ranks(2, _state_across_splits, tmp_path) == [saved] * 2
        and min(saved["max_norm.average"]) > 0
    )


def test_what_a_state_has_to_fit():
    net = Net()
    net(batch(0, 0)).backward()

    def used(*args, **options):
        clipper = GradClipper(net, *args, **options)
        clipper.clip_()
        return clipper

    for released in (used(1.0), used(ZClip(), track="layers", skip_above=9.0)):
        assert len(released.state_dict()) == 9
    guarded = used(ZClip(restart_after=3), skip_above=Sigmas())
    guarded.load_state_dict(released.state_dict())
    assert (guarded.state_dict()["norm_count"], guarded.state_dict()["skip_above.recorded"]) == (
        1,
        0,
    )

    messages = []
    for saved, loading in (
        (used(ZClip(), clip_by="layers"), used(ZClip(), clip_by="parameters")),
        (used(1.0, clip_by="layers"), used(1.0)),
        (used(AutoClip()), used(ZClip())),
        (used(AutoClip(window=5)), used(AutoClip())),
    ):
        before = repr(loading.state_dict())
        messages.append(error_of(ValueError, loading.load_state_dict, saved.state_dict()))
        assert repr(loading.state_dict()) == before
    assert_expected_inline(
        "\n".join(dict.fromkeys(messages)),
        """\
This state was saved with other groups than the clipper has. Use the same clip_by on the same model, or skip loading to start afresh.
This state was saved with AutoClip, but the clipper has ZClip. Load it into a clipper of the same kind, and then assign the new `max_norm`.
The state's 'max_norm.values' is missing, or is not of the shape (1, 1000) that this clipper's rule has. Give the rule the settings with which the state was saved, or skip loading to start afresh.""",
    )


def _actor_and_critic():
    models = [nn.Sequential(nn.Linear(2, 1)) for _ in range(2)]
    for model, size in zip(models, (1e4, 0.01), strict=True):
        (model(torch.ones(2)) * size).backward()
    return models


@pytest.mark.parametrize("clip_by", ["parameters", "layers", lambda name: name[0]])
def test_equal_names_in_two_models_are_two_groups(clip_by):
    models = _actor_and_critic()
    twins = copy.deepcopy(models)
    for param, twin in zip(
        *(nn.ModuleList(each).parameters() for each in (models, twins)), strict=True
    ):
        twin.grad = param.grad.clone()
    optimizer = SGD(nn.ModuleList(models).parameters(), 1.0)
    result = GradClipper(models, 1.0, clip_by=clip_by).step(optimizer)
    for model, twin in zip(models, twins, strict=True):
        for group in twin.parameters() if clip_by == "parameters" else [twin.parameters()]:
            torch.nn.utils.clip_grad_norm_(group, 1.0)
        SGD(twin.parameters(), 1.0).step()
        assert_same_weights(model, twin)
    assert {label.partition(".")[0] for label in result.scales} == {
        "parameters[0]",
        "parameters[1]",
    }


def test_a_function_can_still_join_different_names_of_two_models():
    first, second = (nn.ParameterDict({name: with_grad(torch.ones(2))}) for name in "ab")
    assert GradClipper([first, second], 1.0, clip_by=lambda _: "all").clip_().scales["all"] == near(
        0.5
    )


def _stages_with_equal_names(device):
    job = build("pipeline", device).backward()
    for options in ({"max_norm": AdaGC()}, {"max_norm": 1.0, "clip_by": "layers"}):
        message = error_of(ValueError, GradClipper, job.model, **options, **job.options)
        assert "Several stages have a parameter named 'embed.weight'" in message
    stage = dist.get_rank()
    clipper = GradClipper(job.model, 0.01, clip_by=lambda name: f"{stage}.{name}", **job.options)
    clipper.step(SGD(job.model.parameters(), 1.0))
    for param in job.twins[stage].parameters():
        torch.nn.utils.clip_grad_norm_(param, 0.01)
    SGD(job.twins[stage].parameters(), 1.0).step()
    assert_same_weights(job.model, job.twins[stage])


def test_equal_names_in_two_stages_are_refused_with_a_cure(ranks):
    ranks(2, _stages_with_equal_names)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_groups_scale_is_not_rounded_to_16_bits_on_the_cpu(dtype):
    values = torch.linspace(1, 2, 500).to(dtype)
    model = nn.ParameterDict({name: with_grad(values.clone()) for name in "ab"})
    result = GradClipper(model, {"a": 11.3, "b": 7.7}, clip_by="parameters").clip_()
    for name, param in model.items():
        assert torch.equal(param.grad, (values.float() * result.scales[name]).to(dtype))
