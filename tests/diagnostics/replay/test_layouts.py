"""Faults that vanish and faults that repeat, on real ranks."""

import functools
import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)

from fsdp_clip import AdaGC, AutoClip, GradClipper, Sigmas, ZClip

from ...support.layouts import TYPICAL, build, mesh_of, world_size
from ...support.models import WIDTH
from ...support.oracle import assert_same_weights, near
from ...support.training import bits
from .jobs import WORLDS, BusyBlock, Failure, Fault, Run, Switch, fail_after, place_of, traces_of

PHASES = "forward", "backward"


def _compare(run, normal, faults, steps):
    """`run` meets faults that vanish, and must end each step as `normal` does without a closure."""
    wanted = []
    for step in range(steps):
        result = normal.plain_step(step)
        wanted.append((normal.everything(), result.metrics()))
    torch.manual_seed(run.data_rank)
    for step in range(steps):
        fault = faults.get(step)
        result = run.closure_step(step, fault)
        everything, metrics = wanted[step]
        metrics["clip/replays"] = sum(faulty <= step for faulty in faults)
        assert (run.everything(), result.metrics()) == (everything, metrics), step
        assert not result.skipped and result.loss.isfinite()
        reports = [(i.step, i.reason, i.replay, i.skipped) for i in result.incidents]
        reason = "nonfinite" if fault and math.isnan(fault.factor) else "spike"
        assert reports == ([(step + 1, reason, "vanished", False)] if fault else [])
    assert run.calls == steps + len(faults)


def _vanishes_and_repeats(device, layout, blocks):
    run, normal = Run(device, layout, blocks), Run(device, layout, blocks)
    first = 1 if layout == "ddp" else 0
    faults = {step: Fault(phase, False) for step, phase in enumerate(PHASES, first)}
    _compare(run, normal, faults, steps=4)

    graphs, traces = counters["stats"]["unique_graphs"], traces_of(run.model)
    name = "layers.1" if blocks.startswith("compiled") else "layers.1.up"
    for step, phase in enumerate(PHASES, 4):
        before = run.learnt()
        result = run.closure_step(step, Fault(phase, True, micro_batch=step - 3))
        (incident,) = result.incidents
        assert result.skipped and run.learnt() == before
        assert (incident.step, incident.replay, incident.skipped) == (step + 1, "repeated", True)
        *place, suspects = place_of(incident)
        assert place == [name, phase, step - 3]
        # In one compiled graph, the all-reduce has spread the fault before a probe can see it.
        assert suspects == ([0, 1] if layout.endswith("tp") and name == "layers.1" else [1])
        assert incident.explanation.nonfinite_buffers == []
    assert not run.closure_step(6).skipped
    assert run.clipper.state_dict()["skipped_steps"] == 2
    assert (counters["stats"]["unique_graphs"], traces_of(run.model)) == (graphs, traces)
    assert bool(graphs) == blocks.startswith("compiled")


@pytest.mark.parametrize("layout", WORLDS)
def test_every_layout(ranks, layout):
    ranks(WORLDS[layout], _vanishes_and_repeats, layout, "plain")


@pytest.mark.slow
@pytest.mark.parametrize("blocks", ["checkpointed", "reentrant"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp1-orig", "fsdp2"])
def test_activation_checkpointing(ranks, layout, blocks):
    ranks(WORLDS[layout], _vanishes_and_repeats, layout, blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "blocks"),
    [
        ("ddp", "compiled"),
        ("fsdp1-orig", "compiled"),
        ("fsdp2", "compiled-in-place"),
        ("tp", "compiled-in-place"),
    ],
)
def test_compiled_blocks(ranks, layout, blocks):
    ranks(WORLDS[layout], _vanishes_and_repeats, layout, blocks)


RULES = {
    "zclip": lambda: ZClip(warmup_steps=2),
    "autoclip": AutoClip,
    "adagc": lambda: AdaGC(warmup_steps=2),
}


def _spikes(device, layout, rule, scaled):
    def new():
        skip_above = Sigmas(window=16, floor=20.0)
        options = {"max_norm": RULES[rule](), "skip_above": skip_above, "watch_ranks": True}
        return Run(device, layout, scaled=scaled, **options)

    run = new()
    faults = {step: Fault("backward", False, 1e4, micro_batch=step - 16) for step in (16, 17)}
    _compare(run, new(), faults, steps=19)

    for micro_batch in range(3):
        before, scale = run.learnt(), scaled and run.scaler.get_scale()
        fault = Fault("backward", True, 1e5, micro_batch=micro_batch)
        (incident,) = run.closure_step(19, fault).incidents
        assert (incident.reason, incident.replay, run.learnt()) == ("spike", "repeated", before)
        assert place_of(incident) == (None, None, micro_batch, [1])
        assert f"rank 1 was largest in micro-batch {micro_batch}" in str(incident).splitlines()[1]
        assert len(incident.recent_norms) == 19 + micro_batch
        assert not scaled or run.scaler.get_scale() >= scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rule", "scaled"),
    [
        ("ddp", "zclip", True),
        ("fsdp1", "autoclip", True),
        ("fsdp2", "adagc", True),
    ],
)
def test_spikes_under_rules_and_a_loss_scaler(ranks, layout, rule, scaled):
    ranks(WORLDS[layout], _spikes, layout, rule, scaled)


def _only_some_reasons(device):
    run = Run(device, "fsdp2", scaled=True)
    (incident,) = run.closure_step(0, Fault("backward", False, math.inf)).incidents
    assert (incident.reason, incident.replay, run.calls) == ("overflow", None, 1)
    assert run.scaler.get_scale() == 2.0**15

    run.scaler.update(1.0)  # at this scale, nothing is an overflow
    (incident,) = run.closure_step(1, Fault("backward", False)).incidents
    assert (incident.reason, incident.replay, run.calls) == ("nonfinite", "vanished", 3)
    assert run.scaler.get_scale() == 1

    run = Run(device, "ddp")
    for fault, reason in ((None, "requested"), (Fault("forward", False), "nonfinite")):
        before, calls = bits(run.model), run.calls
        (incident,) = run.closure_step(0, fault, skip=dist.get_rank() == 0).incidents
        assert (incident.reason, incident.replay, run.calls) == (reason, None, calls + 1)
        assert bits(run.model) == before


def test_an_overflow_or_a_requested_skip_is_not_run_again(ranks):
    ranks(2, _only_some_reasons)


def _against_the_twin(device, name):
    job = build(name, device)
    optimizer, theirs = (torch.optim.SGD(m.parameters(), 0.5) for m in (job.model, job.twin))
    clipper, calls = GradClipper(job.model, 0.1, **job.options), []

    def closure(step):
        calls.append(step)
        is_bad = step == 1 and calls.count(1) == 1 and dist.get_rank() == 1
        (job.loss(step) * (math.nan if is_bad else 1)).backward()

    for step in range(3):
        result = clipper.step(optimizer, closure=lambda step=step: closure(step))
        theirs.zero_grad()
        job.twin_backward(step)
        norm = torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.1)
        theirs.step()
        assert result.total_norm.item() == near(norm.item())
    assert calls == [0, 1, 1, 2]
    assert_same_weights(job.model, job.twin)


@pytest.mark.parametrize("name", ["fsdp1-hybrid_shard-orig", "fsdp2-tp", "experts-own-mesh"])
def test_the_weights_are_those_of_plain_torch_without_the_fault(ranks, name):
    ranks(4, _against_the_twin, name)


def _any_layout(device, name):
    job = build(name, device)
    whole = {"process_group": dist.group.WORLD} if name == "pipeline-empty-stage" else {}
    clipper = GradClipper(job.model, math.inf, **job.options, **whole)
    optimizer = torch.optim.SGD([{"params": list(job.model.parameters())}], lr=0.0)
    downs = (module for path, module in job.model.named_modules() if path.endswith("down"))
    switch = Switch(next(downs, nn.Identity()), device)
    job.twin_backward()

    def step(*faults):
        waiting = list(faults if dist.get_rank() == 0 else [None] * len(faults))

        def closure():
            switch.set(waiting.pop(0))
            if not isinstance(job.model, nn.Identity):
                job.loss().backward()
            for hook in job.after_backward:
                hook()

        return clipper.step(optimizer, closure=closure)

    for phase in PHASES:
        fault = Fault(phase, True)
        assert place_of(*step(fault, fault).incidents) == ("layers.0.down", phase, 0, [0])
        assert step(fault, None).total_norm.item() == near(job.true_norm())
        if name != "pipeline-empty-stage":  # which has no module to raise in
            hook = functools.partial(fail_after, [], phase == "backward")
            with switch.module.register_forward_hook(hook), pytest.raises(Failure):
                step(None)
            assert step(None).total_norm.item() == near(job.true_norm())


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.slow
def test_faults_and_errors_on_other_layouts(ranks, name):
    if torch.__version__ < "2.13":
        pytest.skip("an older fully_shard may not recover from an error")
    ranks(world_size(name), _any_layout, name)


def _one_replica(device, layout):
    """After the reduction, so that only one replica's norm shows it."""
    run = Run(device, layout)
    run.closure_step(0)

    def closure():
        run.backward(1)
        if dist.get_rank() == dist.get_world_size() - 1:
            run.model.get_parameter(name).grad.mul_(math.nan)

    name = "module.head.weight" if layout == "ddp" else "head.weight"
    (incident,) = run.clipper.step(run.optimizer, closure=closure).incidents
    assert (incident.replay, run.calls) == ("repeated", 3)
    assert place_of(incident) == (None, None, None, [])
    assert "No module was seen" in str(incident) and "probably began here" in str(incident)


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_all_replicas_run_again_for_a_fault_in_one(ranks, layout):
    ranks(WORLDS[layout], _one_replica, layout)


def _before_the_all_reduce(device):
    """The other rank sees a normal input of `down` turn into NaN, and must not be believed."""
    run = Run(device, "tp")
    block = run.model.layers[1]
    block.requires_grad_(False)
    factor = math.nan if dist.get_rank() == 1 else 1
    block.forward = lambda x: x + block.down(block.up(x) * factor)
    (incident,) = run.closure_step(0).incidents
    assert place_of(incident) == ("layers.1", "forward", 0, [1])


def test_a_fault_in_a_blocks_own_code_under_tensor_parallelism(ranks):
    ranks(2, _before_the_all_reduce)


class Mixture(nn.Module):
    """The ranks run different numbers of experts, and then add up their results."""

    def __init__(self):
        super().__init__()
        self.experts, self.combine = nn.ModuleList(nn.Linear(2, 2) for _ in range(4)), nn.Identity()
        self.combine.forward = lambda x: x + _summed(x)

    def forward(self, x):
        return self.combine(sum(each(x) for each in self.experts[: 1 + 3 * dist.get_rank()]))


def _summed(tensor):
    copy = tensor.detach().clone()
    dist.all_reduce(copy)
    return copy


def _through_a_collective(device):
    model, data = Mixture().to(device), torch.ones(2, device=device)
    clipper = GradClipper(model, 1.0, process_group=dist.group.WORLD)

    def place(factor):
        closure = lambda: model(data * factor).square().sum().backward()  # noqa: E731
        return place_of(*clipper.step([], closure=closure).incidents)

    assert place(math.nan if dist.get_rank() else 1) == (None, None, 0, [1])
    model.experts[3].bias.detach().fill_(math.nan)
    assert place(1) == ("experts.3", "forward", 0, [1])
    model.experts[0].bias.detach().fill_(math.nan)
    assert place(1) == ("experts.0", "forward", 0, [0, 1])


def test_a_rank_that_gets_the_fault_through_a_collective_is_no_suspect(ranks):
    ranks(2, _through_a_collective)


def _reports(device, log):
    heard = []
    run = Run(device, "fsdp2", blame=True, on_skip=heard.append, incident_log=log)
    context = {"rank": dist.get_rank()}
    (vanished,) = run.closure_step(0, Fault("backward", False), context=context).incidents
    assert place_of(vanished) == (None, None, None, [1]) and math.isnan(vanished.total_norm)
    assert vanished.suspect_contexts == {1: {"rank": 1}} and heard == []
    assert "so the step was taken. Suspect the hardware" in str(vanished).splitlines()[0]

    run.clipper = GradClipper(run.model, 1.0, on_skip=heard.append, incident_log=log)
    (repeated,) = run.closure_step(1, Fault("forward", True), context=context).incidents
    assert heard == [repeated] and repeated.suspect_contexts == {1: {"rank": 1}}
    assert str(repeated).splitlines()[:2] == [
        "Step 1 was skipped (nonfinite): a gradient is not finite. It repeated in a second run.",
        "It began in the forward of layers.1.up, in micro-batch 1 on rank 1.",
    ]
    assert "probably" not in str(repeated) and len(repeated.explanation.suspect_hosts) == 1
    return str(vanished), str(repeated)


def test_the_reports_and_their_lines_in_the_log(ranks, tmp_path):
    first, second = ranks(2, _reports, tmp_path / "log")
    assert first == second
    keys = "replay", "skipped", "first_module", "phase", "micro_batch", "suspect_ranks"
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [[line[key] for key in keys] for line in lines] == [
        ["vanished", False, None, None, None, [1]],
        ["repeated", True, "layers.1.up", "forward", 1, [1]],
    ]


class Pipeline(Run):
    """A real schedule over four micro-batches. The fault goes into the second stage."""

    def __init__(self, device, kind):
        mesh = mesh_of(device, pp=2, dp=dist.get_world_size() // 2)
        self.device, self.data_rank, self.calls = device, dist.get_rank(), 0
        self.index, self.scaler = mesh["pp"].get_local_rank(), None
        depth = 4 if kind is ScheduleInterleaved1F1B else 2
        self.model, stages = nn.ModuleList(), []
        for number in range(self.index, depth, 2):
            torch.manual_seed(number)
            part = nn.Sequential()
            part.add_module(f"layer{number}", BusyBlock().to(device))
            if number == 1:
                self.switch = Switch(part.layer1.up, device)
                part.register_forward_pre_hook(self._before_forward)
            self.model.append(fully_shard(part, mesh=mesh["dp"]) if mesh["dp"].size() > 1 else part)
            stages.append(PipelineStage(part, number, depth, device, group=mesh["pp"].get_group()))
        self.schedule = kind(stages if depth == 4 else stages[0], 4, loss_fn=nn.functional.mse_loss)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.clipper = GradClipper(list(self.model), 0.5, pp_mesh=mesh["pp"])
        # A schedule's first step infers the shapes, by a forward on uninitialised memory.
        self.backward(0)
        for part in self.model:
            part[0].statistics.reset_running_stats()
        self.calls = 0
        torch.manual_seed(self.data_rank)

    def _before_forward(self, *_):
        fault, self.forwards = self.fault, self.forwards + 1
        strikes = fault and (fault.rank, fault.micro_batch) == (dist.get_rank(), self.forwards - 1)
        self.switch.set(fault if strikes else None)

    def backward(self, step, fault=None, first_value=0.0, first_target=0.0):
        self.calls, self.fault, self.forwards = self.calls + 1, fault, 0
        data = torch.randn(8, 4, WIDTH, generator=torch.Generator().manual_seed(step))
        data[4, 0, 0] = first_target if self.index else first_value
        if self.index == 0:
            self.schedule.step(data.to(self.device))
        else:
            self.schedule.step(target=data.to(self.device))
        return torch.zeros(())


def _pipeline(device, kind):
    last = dist.get_world_size() - 1
    run = Pipeline(device, kind)
    faults = {step: Fault(phase, False, rank=last) for step, phase in enumerate(PHASES, 1)}
    _compare(run, Pipeline(device, kind), faults, steps=4)
    before = run.learnt()
    for phase in PHASES:
        (incident,) = run.closure_step(4, Fault(phase, True, rank=last, micro_batch=2)).incidents
        assert place_of(incident) == ("layer1.up", phase, 2, [last])

    stages = [list(range((last + 1) // 2)), list(range((last + 1) // 2, last + 1))]
    for spoilt, stage, words in (("first_value", 0, "input"), ("first_target", 1, "the loss")):
        closure = lambda spoilt=spoilt: run.backward(4, **{spoilt: math.nan})  # noqa: E731
        (incident,) = run.clipper.step(run.optimizer, closure=closure).incidents
        assert place_of(incident) == (None, None, 2, stages[stage])
        assert words in str(incident).splitlines()[1]
    assert run.learnt() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "world"), [(ScheduleGPipe, 2), (Schedule1F1B, 4), (ScheduleInterleaved1F1B, 2)]
)
def test_torchs_pipeline_schedules(ranks, kind, world):
    if kind is not ScheduleGPipe and torch.__version__ < "2.13":
        pytest.skip("on torch 2.6, this schedule hangs on gloo by itself")
    ranks(world, _pipeline, kind)
