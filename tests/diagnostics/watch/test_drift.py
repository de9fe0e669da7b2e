"""Replicas whose weights differ, as `watch_ranks` and `validate` find them."""

import json
import math
import re
import socket
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import GradClipper, mark_sharded, mark_tied, validate

from ...integrations.faults import listen
from ...support.harness import run_ranks
from ...support.layouts import TYPICAL, build, mesh_of, shard, start, world_size
from ...support.oracle import local
from ...support.training import bits
from ...support.watch import Watch


def hundred_clips(clipper):
    """The incidents of the last. Those before it have none."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "blame=True can name no rank")
        *before, last = [clipper.clip_().incidents for _ in range(100)]
    assert not any(before)
    return last


def drift_in(model, **options):
    """The drifted names and the suspects, by the watch. `validate` must name the same."""
    for param in model.parameters():
        if param.requires_grad and param.grad is None:
            param.grad = torch.zeros_like(param)
    problems = [line for line in validate(model, **options).problems if "drifted apart" in line]
    incidents = hundred_clips(GradClipper(model, math.inf, watch_ranks=True, **options))
    names = [name for each in incidents for name in each.explanation.drifted]
    assert {line.partition(":")[0] for line in problems} == set(names)
    return names, [rank for each in incidents for rank in each.explanation.suspect_ranks]


def drift_by_validate(model, **options):
    """The same from `validate` alone, which needs no hundred steps."""
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    problems = "\n".join(validate(model, **options).problems)
    found = re.findall(r"^(\S+): the copies .* suspect ranks (\[.*?\])", problems, re.MULTILINE)
    suspects = {rank for _, ranks in found for rank in json.loads(ranks)}
    return [name for name, _ in found], sorted(suspects)


def spoil(tensor, on_ranks, change=lambda values: values[-1:].add_(0.01)):
    if dist.get_rank() in on_ranks:
        change(local(tensor).detach().view(-1))


def _normal(device, name, dtype):
    torch.set_default_dtype(dtype)
    job = build(name, device)
    trained = list(job.model.parameters())
    optimizer = torch.optim.AdamW(trained, lr=0.1, foreach=False) if trained else None
    for step in range(3):
        job.backward(step)
        if optimizer:
            optimizer.step()
    assert hundred_clips(GradClipper(job.model, 1.0, watch_ranks=True, **job.options)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in TYPICAL),
        ("ddp", torch.float32),
    ],
)
def test_healthy_replicas_have_not_drifted(ranks, name, dtype):
    ranks(world_size(name), _normal, name, dtype)


def _planted(device, name, parameter, culprit):
    job = build(name, device).backward()
    if dist.get_rank() == culprit:
        spoil(job.model.get_parameter(parameter), [culprit])
    return drift_in(job.model, **job.options)


FLAT = "_fsdp_wrapped_module.layers.1._fsdp_wrapped_module._flat_param"


@pytest.mark.parametrize(
    ("name", "world", "parameter", "culprit", "expected"),
    [
        ("ddp", 3, "module.head.weight", 1, ("head.weight", [1])),
        ("ddp", 2, "module.head.weight", 1, ("head.weight", [0, 1])),
        ("hsdp", 4, "layers.1.up.weight", 3, ("layers.1.up.weight", [1, 3])),
        ("tp", 2, "layers.0.norm.bias", 0, ("layers.0.norm.bias", [0, 1])),
        ("fsdp2-tp", 4, "embed.weight", 2, ("embed.weight", [2, 3])),
        ("fsdp2-ignored", 2, "head.bias", 1, ("head.bias", [0, 1])),
        ("fsdp1-no_shard", 3, FLAT, 2, ("layers.1.down.bias", [2])),
        ("fsdp1-hybrid_shard", 4, FLAT, 1, ("layers.1.down.bias", [1, 3])),
        ("fsdp1-hybrid_shard-orig", 4, "_fsdp_wrapped_module.gain", 2, ("gain", [0, 2])),
        ("pipeline-tied", 3, "embed.weight", 2, ("embed.weight", [0, 2])),
        ("pipeline-fsdp2-tied", 4, "embed.weight", 3, ("embed.weight", [1, 3])),
    ],
)
def test_one_changed_element_is_found(ranks, name, world, parameter, culprit, expected):
    world_size(name)  # which may skip
    drifted, suspects = expected
    assert ranks(world, _planted, name, parameter, culprit) == [([drifted], suspects)] * world


def _three_replicas(device, named):
    mesh = mesh_of(device, replicate=3, shard=2)
    model = shard(start(device).model, mesh if named else mesh["shard"])
    spoil(model.head.weight, [3])
    spoil(model.embed.weight, [4])
    return drift_in(model, **({} if named else {"process_group": dist.group.WORLD}))


@pytest.mark.parametrize("named", [True, False])
def test_the_very_rank_is_named_also_along_an_axis_that_no_parameter_names(ranks, named):
    assert ranks(6, _three_replicas, named) == [(["embed.weight", "head.weight"], [3, 4])] * 6


def _in_a_pipeline(device):
    mesh = mesh_of(device, pp=2, dp=3)
    torch.manual_seed(mesh["pp"].get_local_rank())  # the stages' names are alike, but no more
    model = DDP(nn.Linear(2, 2).to(device), process_group=mesh["dp"].get_group())
    assert drift_in(model, pp_mesh=mesh["pp"]) == ([], [])
    spoil(model.module.bias, [4])
    return drift_in(model, pp_mesh=mesh["pp"])


def test_every_stage_hears_of_a_drift_in_one(ranks):
    assert ranks(6, _in_a_pipeline) == [(["bias"], [4])] * 6


def _kinds_of_damage(device):
    def found(*faults, dtype=torch.float32, count=1):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(5000, dtype=dtype).to(device) for _ in range(count))
        for index, on_ranks, change in faults:
            spoil(model[index], on_ranks, change)
        return drift_by_validate(model, process_group=dist.group.WORLD)

    def moved_by(share):
        return lambda values: values.add_(values.flip(0), alpha=share)

    def flip_a_bit(values):
        values[:1].view(torch.int32).bitwise_xor_(1 << 30)

    def set_to(value):
        return lambda values: values[:1].fill_(value)

    def swap(values):
        values[:2] = values[:2].flip(0)

    for change in (torch.neg_, torch.zero_, swap, flip_a_bit, moved_by(1e-4), set_to(math.nan)):
        assert found((0, [2], change)) == (["0"], [2])
    assert found((0, [2], moved_by(1e-6))) == found((0, range(4), set_to(-math.inf))) == ([], [])
    assert found((0, [1], torch.neg_), dtype=torch.complex64) == (["0"], [1])
    assert found((0, [1], swap), dtype=torch.bfloat16) == (["0"], [1])
    # Noise below the tolerance makes no suspect, and one huge fault hides no small one.
    noise = 0, range(4), moved_by(1e-7 * dist.get_rank())
    assert found(noise, (0, [0], flip_a_bit), (0, [3], swap)) == (["0"], [0, 3])
    assert found((0, [0, 1], swap)) == (["0"], [0, 1, 2, 3])
    everywhere = [(index, [1], swap) for index in range(11)]
    names, suspects = found(*everywhere, (11, [2], swap), count=13)
    assert (sorted(map(int, names)), suspects) == (list(range(12)), [1, 2])


@pytest.mark.slow
def test_kinds_of_damage(ranks):
    ranks(4, _kinds_of_damage)


def _meant_to_differ(device):
    mesh = mesh_of(device, edp=2, ep=2)
    torch.manual_seed(mesh["ep"].get_local_rank())
    model = nn.ModuleDict({name: nn.Linear(2, 2).to(device) for name in ("expert", "frozen")})
    model.frozen.requires_grad_(False)
    model.register_buffer("statistics", torch.randn(2, device=device))
    terms = DTensor.from_local(torch.randn(2, device=device), mesh["ep"], [Partial()])
    model.register_parameter("terms", nn.Parameter(terms))
    mark_sharded(model.expert, mesh["ep"])
    assert drift_in(model, process_group=dist.group.WORLD) == ([], [])
    spoil(model.expert.weight, [1])
    return drift_in(model, process_group=dist.group.WORLD)


def test_experts_are_compared_with_their_own_replicas_and_frozen_weights_not_at_all(ranks):
    assert ranks(4, _meant_to_differ) == [(["expert.weight"], [1, 3])] * 4


def _tied_and_cut_differently(device):
    mesh = mesh_of(device, pp=2, dp=2)
    layer, stage = nn.Linear(4, 4, bias=False).to(device), mesh["pp"].get_local_rank()
    mark_tied(layer, mesh["pp"])
    model = nn.ModuleDict({"head" if stage else "embed": layer})
    if stage:
        fully_shard(layer, mesh=mesh["dp"])
    options = {"pp_mesh": mesh["pp"], "process_group": dist.group.WORLD}
    assert drift_in(model, **options) == ([], [])
    spoil(layer.weight, [3])
    return drift_in(model, **options)


def test_a_tied_weight_that_the_stages_shard_differently(ranks):
    assert ranks(4, _tied_and_cut_differently) == [(["embed.weight"], [0, 1, 2, 3])] * 4


def _uneven_tp_under_fsdp1(device):
    """The flat parameters differ in length, so they cut the replicated layer at different places."""
    mesh = mesh_of(device, dp=2, tp=2)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(5, 5)).to(device)
    parallelize_module(model[0], mesh["tp"], ColwiseParallel())
    model = FSDP(model, device_mesh=mesh["dp"], device_id=device, use_orig_params=True)
    for param in model.parameters():
        param.grad = param.detach().clone()
    assert validate(model).ok
    return drift_in(model, process_group=dist.group.WORLD)


def test_equal_copies_in_different_shards_have_not_drifted(ranks):
    assert ranks(4, _uneven_tp_under_fsdp1) == [([], [])] * 4


def _over_a_run(device, log):
    model, said, skips = DDP(nn.Linear(2, 2).to(device)), listen(), []
    clipper = GradClipper(model, 1.0, watch_ranks=True, incident_log=log, on_skip=skips.append)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for step in range(1, 301):
        if step in (30, 130):
            spoil(model.module.weight if step == 30 else model.module.bias, [step // 100 + 1])
        model(torch.ones(2, device=device)).sum().backward()
        weights = bits(model)
        found += clipper.step(optimizer, context={"batch": 7 * step}).incidents
        assert bits(model) != weights
        optimizer.zero_grad()
    assert skips == [] and said == ([] if dist.get_rank() else list(map(str, found)))
    problems = validate(model).problems
    return "\n".join([*map(str, found), *problems[1:]]).replace(socket.gethostname(), "node0")


def test_each_parameter_is_named_once_in_a_run(ranks, tmp_path):
    (text,) = set(ranks(3, _over_a_run, tmp_path / "log"))
    assert_expected_inline(
        text,
        """\
Step 100 showed a fault (drift): copies of a weight differ between ranks.
Drifted (1): weight
Suspect: rank 1 on node0. No majority of the copies agrees with its own.
Context of rank 1: {"batch": 700}
Step 200 showed a fault (drift): copies of a weight differ between ranks.
Drifted (1): bias
Suspect: rank 2 on node0. No majority of the copies agrees with its own.
Context of rank 2: {"batch": 1400}
bias: the copies of this weight have drifted apart; suspect ranks [2]. Load the same weights on every replica or, if they are meant to differ, call mark_sharded.
weight: the copies of this weight have drifted apart; suspect ranks [1]. Load the same weights on every replica or, if they are meant to differ, call mark_sharded.""",
    )
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(x["step"], x["reason"], x["skipped"], x["drifted"]) for x in lines] == [
        (100, "drift", False, ["weight"]),
        (200, "drift", False, ["bias"]),
    ]


def _spoilt_by_the_optimizer(device):
    model, steps = DDP(nn.Linear(2, 2).to(device)), []
    clipper = GradClipper(model, math.inf, watch_ranks=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    model(torch.ones(2, device=device)).sum().backward()
    for _ in range(99):
        clipper.clip_()
    optimizer.register_step_post_hook(lambda *_: spoil(model.module.bias, [1]))
    for incidents in (clipper.step(optimizer).incidents, hundred_clips(clipper)):
        steps += [each.step for each in incidents]
    return steps


def test_the_weights_are_compared_before_the_optimizers_step(ranks):
    assert ranks(2, _spoilt_by_the_optimizer) == [[200]] * 2


def _only_some_pass_a_weight_with_copies(device):
    layer = build("fsdp2-tp", device).backward().model.layers[0]
    extra = [layer.down.bias] if dist.get_rank() < 2 else []
    return validate([layer.up.weight, *extra], process_group=dist.group.WORLD).problems


def test_different_lists_hang_nobody_in_the_comparison_of_weights(ranks):
    for (problem,) in ranks(4, _only_some_pass_a_weight_with_copies, deadline=30):
        assert "different lists" in problem


def _reads(device, name):
    """The elements of the weights that the 100th step reads."""
    job = build(name, device).backward()
    clipper = GradClipper(job.model, math.inf, watch_ranks=True)
    shards = [local(param) for param in job.model.parameters()]
    storages = {each.untyped_storage().data_ptr() for each in shards if each.numel()}
    for _ in range(99):
        clipper.clip_()
    with Watch(keep=True) as watch:
        clipper.clip_()
    read = [
        tensor.numel()
        for name, args, _ in watch.calls
        for tensor in args
        if name in watch.computing and type(tensor) in (torch.Tensor, nn.Parameter)
        if tensor.untyped_storage().data_ptr() in storages
    ]
    return sum(read) / sum(each.numel() for each in shards)


@pytest.mark.parametrize(("name", "times"), [("ddp", 1), ("hsdp", 1), ("fsdp2", 0)])
def test_each_weight_is_read_once_and_only_if_it_has_copies(ranks, name, times):
    assert set(ranks(world_size(name), _reads, name)) == {times}


def _peak_memory(_):
    import resource

    model = nn.ParameterDict({"large": torch.ones(2, 2**26, dtype=torch.bfloat16)})
    model["small"] = torch.ones(1)
    model["small"].grad = torch.ones(1)
    spoil(model["large"], [1], lambda values: values[-64:].neg_())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    clipper = GradClipper(model, 1.0, watch_ranks=True, process_group=dist.group.WORLD)
    assert hundred_clips(clipper)[0].explanation.drifted == ["large"]
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak in Linux's unit")
def test_a_weight_of_256_mib_is_read_in_blocks():
    assert max(run_ranks(2, _peak_memory)) < 128
