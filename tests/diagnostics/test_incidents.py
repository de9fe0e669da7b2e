"""Faults are planted in a known step, layer and rank, and the report has to name them."""

import copy
import gc
import io
import json
import math
import os
import socket
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_clip import GradClipper, Incident

from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, shard, start, world_size, wrap
from ..support.models import Net, batch
from ..support.oracle import error_of, near, true_norm, whole_weights, with_grad
from ..support.simulation import sharded, simulate
from ..support.training import bits, poison
from ..support.watch import Watch

LIMIT = 20.0  # normal norms are below 3


class Fault:
    """Multiplies the gradient that flows into `layers.0`, on this rank."""

    def __init__(self, model):
        self.factor = 1.0
        getattr(model, "module", model).layers[0].register_forward_hook(self._plant)

    def _plant(self, module, args, output):
        if output.requires_grad:
            output.register_hook(lambda gradient, factor=self.factor: gradient * factor)


def _replicas(job):
    """Each rank's data-parallel replica."""
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, job.data_rank)
    return found


def _on_each_rank_in_turn(device, name):
    job = start(device) if name == "replicate" else build(name, device)
    if name == "replicate":
        replicate(job.model)
    fault, seen, replicas = Fault(job.model), [], _replicas(job)
    options = {"skip_above": LIMIT, "on_skip": seen.append, "blame": True, **job.options}
    clipper = GradClipper(job.model, 1.0, **options)
    optimizer, step = torch.optim.SGD(job.model.parameters(), lr=0.01, foreach=False), 0

    def train(factor):
        nonlocal step
        step, fault.factor = step + 1, factor
        job.model.zero_grad()
        job.loss(step).backward()
        weights, count = bits(job.model), len(seen)
        skipped = clipper.step(optimizer).skipped.item()
        assert skipped == (bits(job.model) == weights) == (len(seen) > count)
        return seen[-1] if skipped else None

    for culprit in range(dist.get_world_size()):
        for factor, reason in ((1e3, "spike"), (math.nan, "nonfinite")):
            assert train(1.0) is None
            incident = train(factor if dist.get_rank() == culprit else 1.0)
            found = incident.explanation
            assert (incident.step, incident.reason, incident.limit) == (step, reason, LIMIT)
            assert culprit in found.suspect_ranks and f"Suspect: rank {culprit} " in str(incident)
            assert {replicas[rank] for rank in found.suspect_ranks} == {replicas[culprit]}
            assert found.suspect_hosts == [socket.gethostname()]
            assert list(found.rank_norms) == list(range(dist.get_world_size()))
            if reason == "spike":
                assert found.origin is None
                assert found.largest[0][0].startswith(("layers.0.", "embed."))
            else:
                assert found.origin == "layers.0.down.bias" == str(found).split("\n")[2].split()[0]
    for factor in (1e3, math.nan):
        assert train(factor).explanation.suspect_ranks == []
    return [str(incident) for incident in seen]


@pytest.mark.parametrize(
    "name",
    [
        *("fsdp2-3-ranks", "hsdp", "fsdp2-tp", "ddp", "replicate", "pipeline-fsdp2", "fsdp1-tp"),
        *("fsdp1-full_shard", "fsdp1-shard_grad_op-orig", "fsdp1-hybrid_shard"),
    ],
)
@pytest.mark.slow
def test_the_report_names_the_step_the_layer_and_the_replica(ranks, name):
    first, *others = ranks(
        2 if name == "replicate" else world_size(name), _on_each_rank_in_turn, name
    )
    assert all(reports == first for reports in others)


def _with_everything(device, wrapper, extra):
    job = start(device)
    net, scaler = job.model, None
    if extra == "checkpointing":
        for index, layer in enumerate(net.layers):
            net.layers[index] = checkpoint_wrapper(layer)
    for layer in net.layers if extra == "compiled" else ():
        layer.forward = torch.compile(layer.forward, backend="aot_eager")
    if extra == "scaler":
        scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    wrappers = {
        "fully_shard": lambda: shard(net, mesh_of(device, dp=2)),
        "fsdp1": lambda: wrap(net, device, use_orig_params=True),
        "ddp": lambda: DDP(net),
    }
    job.model = wrappers[wrapper]()
    fault, seen = Fault(job.model), []
    clipper = GradClipper(job.model, 1.0, skip_above=LIMIT, on_skip=seen.append, blame=True)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.01)
    for step, factor in enumerate([1.0, 1e3, 1.0, math.nan, 1.0]):
        for part in range(3):  # only the first of three backward passes is bad
            fault.factor = factor if (part, dist.get_rank()) == (0, step // 2) else 1.0
            if wrapper == "fully_shard":
                job.model.set_requires_gradient_sync(part == 2)
            syncs = part == 2 or wrapper == "fully_shard"
            with torch.enable_grad() if syncs else job.model.no_sync():
                loss = job.loss(3 * step + part) / 3
                (scaler.scale(loss) if scaler else loss).backward()
        clipper.step(optimizer, scaler)
        optimizer.zero_grad()
    assert [(each.step, each.reason, each.explanation.suspect_ranks) for each in seen] == [
        (2, "spike", [0]),
        (4, "overflow" if scaler else "nonfinite", [1]),
    ]
    assert seen[1].explanation.origin == "layers.0.down.bias"


@pytest.mark.parametrize("extra", ["nothing", "checkpointing", "compiled", "scaler"])
@pytest.mark.parametrize("wrapper", ["fully_shard", "fsdp1", "ddp"])
@pytest.mark.slow
def test_under_accumulation(ranks, wrapper, extra):
    ranks(2, _with_everything, wrapper, extra)


def _own_norms(device, name):
    job = build(name, device)
    clipper = GradClipper(job.model, 1.0, blame=True)
    for step in (0, 2):
        job.model.zero_grad()
        expected = {}
        for part in (step, step + 1):
            job.loss(part).backward()
            for rank in range(2):
                job.twin.zero_grad()
                job.twins[0](batch(part, rank)).backward()
                expected[rank] = math.hypot(expected.get(rank, 0), job.true_norm())
        assert clipper.explain().rank_norms == near(expected)
        clipper.clip_()
        assert clipper.explain().rank_norms == near(expected)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "fsdp1-full_shard-orig", "ddp"])
def test_a_ranks_norm_is_the_root_of_its_summed_squares(ranks, name):
    ranks(2, _own_norms, name)


def _train(device, name, options):
    job = build(name, device)
    fault, clipper = Fault(job.model), GradClipper(job.model, 0.5, skip_above=LIMIT, **options)
    optimizer = torch.optim.AdamW(job.model.parameters(), foreach=False)
    for step, factor in enumerate([1.0, 1e3, 1.0, math.nan, 1.0, 1.0]):
        fault.factor = factor if dist.get_rank() == 1 else 1.0
        job.loss(step).backward()
        clipper.step(optimizer)
        optimizer.zero_grad()
    assert clipper.state_dict()["skipped_steps"] == 2
    return bits(job.model, optimizer)


@pytest.mark.parametrize("name", ["hsdp", "fsdp2-tp", "fsdp1-full_shard", "ddp"])
@pytest.mark.slow
def test_the_weights_are_the_same_with_and_without_diagnostics(ranks, name, tmp_path):
    options = {"on_skip": id, "incident_log": tmp_path / "log", "blame": True}
    with_them = ranks(world_size(name), _train, name, options | {"track_weights": True})
    assert with_them == ranks(world_size(name), _train, name, {})
    assert [line["step"] for line in read(tmp_path / "log")] == [2, 4]


def _after_the_reduction(device, name):
    job, seen = build(name, device), []
    clipper = GradClipper(job.model, 1.0, skip_above=LIMIT, on_skip=seen.append)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1, foreach=False)
    for culprit in range(dist.get_world_size()):
        for value in (math.nan, 1e4):
            weights = bits(job.backward().model)
            if dist.get_rank() == culprit:
                poison(job.model, value)
            assert clipper.step(optimizer).skipped and bits(job.model) == weights
            assert len(seen[-1].explanation.nonfinite) == math.isnan(value)
            # Under TP the copies already share the norm's all-reduce, which averages their squares.
            assert seen[-1].total_norm == near(value / math.sqrt(2) if name == "tp" else value)


@pytest.mark.parametrize("name", ["hsdp", "ddp", "fsdp1-hybrid_shard", "fsdp1-no_shard", "tp"])
def test_a_fault_on_one_replica_after_the_reduction_skips_on_all(ranks, name):
    ranks(world_size(name), _after_the_reduction, name)


def _joined(device, log):
    job, seen = build("ddp", device), []
    fault = Fault(job.model)
    clipper = GradClipper(job.model, 1.0, on_skip=seen.append, incident_log=log, blame=True)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1)
    with Join([job.model]):
        for step in range(2 + 3 * dist.get_rank()):
            fault.factor = math.nan if step == 3 else 1.0
            job.loss(step).backward()
            clipper.step(optimizer)
            optimizer.zero_grad()
    assert [each.step for each in seen] == [4] * dist.get_rank()
    assert whole_weights(job.model).isfinite().all()


def test_join_does_not_hang(tmp_path):
    run_ranks(2, _joined, tmp_path / "log", deadline=40)
    assert [line["step"] for line in read(tmp_path / "log")] == [4]


def _alone(device):
    param, seen = with_grad(torch.tensor([1.0, math.nan if dist.get_rank() else 1.0])), []
    with Watch() as watch:
        GradClipper([param], 1.0, on_skip=seen.append).clip_()
    assert len(seen) == dist.get_rank() and not watch.collectives


def test_where_nothing_names_a_group_each_rank_decides_alone():
    run_ranks(2, _alone)


def read(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def small_model(**values):
    return nn.ParameterDict({name: with_grad(torch.tensor(v)) for name, v in values.items()})


def test_reasons_steps_and_the_order_of_events():
    model, events = small_model(a=[3.0, 4.0]), []

    def on_skip(incident):
        assert type(incident) is Incident and model.a.grad is not None
        events.append((incident.step, incident.reason, incident.total_norm, incident.limit))

    def clipper():
        return GradClipper(model, 1e9, skip_above=10.0, max_consecutive_skips=2, on_skip=on_skip)

    def step(guard, value, skip):
        model.a.grad = torch.tensor([0.0, value])
        guard.before_step(torch.optim.SGD(model.parameters()), skip=skip)

    first, resumed = clipper(), clipper()
    for value, skip in [(5.0, False), (math.inf, True), (11.0, True)]:
        step(first, value, skip)
    resumed.load_state_dict(first.state_dict())
    assert "3 steps in a row" in error_of(RuntimeError, step, resumed, 5.0, True)
    assert events == [(2, "nonfinite", math.inf, 10), (3, "spike", 11, 10), (4, "requested", 5, 10)]


def test_a_report_and_its_line_in_the_log(tmp_path):
    model, seen = nn.Sequential(*(small_model(w=[v]) for v in (math.nan, math.inf, 3.0, 4.0))), []
    GradClipper(model, 1.0, on_skip=seen.append, incident_log=tmp_path / "log").clip_()
    assert_expected_inline(
        str(seen[0]),
        """\
Step 1 was skipped (nonfinite): a gradient is not finite.
Gradient norm nan: 2 of 4 parameters not finite
parameter        norm   share
1.w               inf  <- probably began here
0.w               nan
3.w                 4   64.0%
2.w                 3   36.0%""",
    )
    (line,) = read(tmp_path / "log")
    assert line.pop("time").endswith("+00:00") and line.pop("attempt").isalnum()
    assert_expected_inline(
        json.dumps(line),
        """{"step": 1, "reason": "nonfinite", "total_norm": "nan", "limit": "inf", "skipped": true, "recent_norms": [], "context": {}, "suspect_contexts": {}, "replay": null, "loss": null, "loss_limit": "inf", "recent_losses": [], "last_good_step": null, "nonfinite": ["0.w", "1.w"], "largest": [["3.w", 4.0], ["2.w", 3.0]], "origin": "1.w", "rank_norms": {}, "suspect_ranks": [], "suspect_hosts": [], "drifted": [], "first_module": null, "phase": null, "micro_batch": null}""",
    )


def test_names_stay_data(tmp_path):
    name = 'a"\\\n{"step": 9}\r\x1b[2J\u2028\udc80%s{0}'
    model, seen = small_model(**{name: [math.nan]}), []
    GradClipper(model, 1.0, on_skip=seen.append, incident_log=tmp_path / "log").clip_()
    (line,) = read(tmp_path / "log")
    assert line["origin"] == name == seen[0].explanation.origin and line["nonfinite"] == [name]
    assert [row.isprintable() for row in str(seen[0]).splitlines()] == [True] * 4


def _append_many(_, log):
    clipper = GradClipper(small_model(w=[math.nan]), 1.0, incident_log=log)
    for _ in range(100):
        clipper.clip_()


def test_two_runs_append_to_a_log_that_a_killed_one_left(tmp_path):
    log = tmp_path / "log"
    GradClipper(small_model(w=[math.nan]), 1.0, incident_log=log).clip_()
    whole = log.read_text()
    log.write_text(whole + whole[:30])
    run_ranks(2, _append_many, log, backend=None)
    first, torn, *rest = filter(None, log.read_text().splitlines())
    assert (first, torn) == (whole.strip(), whole[:30])
    assert sorted(json.loads(line)["step"] for line in rest) == sorted([*range(1, 101)] * 2)


def _unwritable(device, log):
    job = build("fsdp2", device)
    clipper = GradClipper(job.model, 1.0, skip_above=1e-3, incident_log=log)
    with nullcontext() if dist.get_rank() else pytest.warns(UserWarning, match="log cannot"):
        assert job.backward() and clipper.clip_().skipped
    assert job.backward() and clipper.clip_().skipped
    dist.barrier()


def _full_disk(device, log):
    import resource
    import signal

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    log.write_text("\n" * 100_000)
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_020, 100_020))
    _unwritable(device, log)


def test_a_log_that_cannot_be_written_warns_and_hangs_nobody(tmp_path):
    run_ranks(2, _full_disk, tmp_path / "log")


def test_the_logs_path_is_fixed_and_its_folder_made_when_the_clipper_is_built(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    clipper = GradClipper(small_model(w=[math.nan]), 1.0, incident_log="new/folder/log")
    assert (tmp_path / "new/folder").is_dir()
    for folder in (".", "new"):
        monkeypatch.chdir(folder)
        clipper.clip_()
    assert [line["step"] for line in read(tmp_path / "new/folder/log")] == [1, 2]


def test_a_log_that_can_never_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for path, words in ((tmp_path, "is the folder"), (tmp_path / "file/log", "cannot be made")):
        assert words in error_of(ValueError, GradClipper, [], 1.0, incident_log=path)


def _lowest_rank_writes(device, folder):
    """Two models of two ranks each."""
    mesh = mesh_of(device, model=2, dp=2)
    job = start(device, data=mesh["dp"])
    shard(job.model, mesh["dp"])
    job.backward()
    log = folder / str(dist.get_rank())
    GradClipper(job.model, 1.0, process_group=mesh["dp"], skip_above=0, incident_log=log).clip_()


def test_the_lowest_rank_that_holds_the_model_writes(tmp_path):
    run_ranks(4, _lowest_rank_writes, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["0", "2"]


def _costs(device, name):
    job, found = build(name, device), []
    for options in ({}, {"blame": True}):
        clipper = GradClipper(job.model, 1.0, **options)
        for step in range(2):
            job.model.zero_grad()
            with Watch() as watch:
                job.loss(step).backward()
                clipper.clip_()
        found.append((watch.collectives, watch.computing.count("_local_scalar_dense")))
    assert found[0] == found[1]


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard"])
def test_blame_adds_no_collective_and_no_look_at_a_value(ranks, name):
    ranks(2, _costs, name)


def _hooks(device):
    model = replicate(Net().to(device))
    plain = DDP(Net().to(device))
    clipper, tokens = GradClipper([model, plain], 1.0, blame=True), batch(0, 0).to(device)
    plain.register_comm_hook(None, allreduce_hook)
    plain(tokens).backward()

    def hooked(module):
        return sum(bool(param._backward_hooks) for param in module.parameters())

    file = io.BytesIO()
    torch.save(plain.module, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert b"blame" not in file.getvalue()
    assert hooked(model) == hooked(plain) == len(list(model.parameters()))
    assert hooked(loaded) == hooked(copy.deepcopy(plain.module)) == 0
    del clipper
    gc.collect()
    assert hooked(model) == hooked(plain) == 0


def test_the_hooks_go_with_the_clipper_and_stay_out_of_copies(ranks):
    ranks(2, _hooks)


def _nothing_kept(device):
    model, gradients = fully_shard(Net().to(device), mesh=mesh_of(device, dp=2)), []
    hooks = len(model._forward_pre_hooks)
    clipper = GradClipper(model, 1.0, blame=True)

    def remember(gradient):
        gradients.append(weakref.ref(gradient.untyped_storage()))

    loss = model(batch(0, dist.get_rank()).to(device))
    model.head.weight.register_hook(remember)
    loss.backward()
    assert len(gradients) == 1 and gradients[0]() is None
    assert len(model._forward_pre_hooks) == hooks and min(clipper.explain().rank_norms.values()) > 0


def test_blame_keeps_no_gradient_alive():
    run_ranks(2, _nothing_kept)


def _syncs(_):
    """Simulated: a look at a value on the device is counted, and answered with 0."""
    with simulate(dp=2) as (device, mesh, _):
        param, looks = sharded(torch.empty(4, device=device), mesh, [Shard(0)]), []

        class Answer(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                is_look = func is torch.ops.aten._local_scalar_dense.default
                return 0 if is_look else func(*args, **(kwargs or {}))

        for options in ({}, {"on_skip": id}, {"on_skip": id, "max_consecutive_skips": 3}):
            with Answer(), Watch() as watch:
                GradClipper([param], 1.0, track_weights=True, **options).clip_()
            looks.append((watch.syncs, len(watch.collectives)))
    return looks


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot fake a collective")
def test_on_skip_adds_one_sync_to_a_normal_step():
    assert run_ranks(1, _syncs, backend=None) == [[(0, 1), (1, 1), (1, 1)]]


def _weights(device, name):
    job = build(name, device)
    if name == "fsdp2":
        job.model.embed.requires_grad_(False)
    clipper = GradClipper(job.model, 1.0, track="layers", track_weights=True)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1, foreach=False)
    job.backward()
    with Watch() as watch:
        metrics = clipper.step(optimizer).metrics()
    assert len(watch.collectives) == 1 + (name == "hsdp")  # whose replicas agree
    twin = job.twins[0]
    assert metrics["weight_norm"] == near(true_norm(twin.parameters()))
    for label in ("layers.0", "layers.1", "head", "embed"):
        expected = true_norm(twin.get_submodule(label).parameters())
        assert metrics[f"weight_norm/{label}"] == near(expected)


@pytest.mark.parametrize("name", ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1-full_shard", "fsdp1-tp"])
def test_the_weights_norms_before_the_step_in_the_same_all_reduce(ranks, name):
    ranks(world_size(name), _weights, name)


def _spoilt_statistics(device, log):
    model, seen = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device)), []
    model.module[0].register_buffer("average", torch.zeros(2, device=device))
    model.module[0].register_forward_hook(lambda layer, _, y: layer.average.add_(y.detach()[0]) * y)
    model.module.register_buffer("mask", torch.full((2,), -math.inf, device=device))
    clipper = GradClipper(model, 1.0, on_skip=seen.append, incident_log=log)
    model(torch.randn(4, 2, device=device) * (math.nan if dist.get_rank() else 1)).sum().backward()
    clipper.clip_()
    return seen[0].explanation.nonfinite_buffers, str(seen[0]).splitlines()[-1]


def test_buffers_that_the_bad_batch_has_spoilt_are_named_unless_they_are_mended(ranks, tmp_path):
    names = ["0.average"]
    line = f"1 buffers are not finite, and a skip does not repair them: {', '.join(names)}"
    assert ranks(2, _spoilt_statistics, tmp_path / "log") == [(names, line)] * 2
    assert read(tmp_path / "log")[0]["nonfinite_buffers"] == names


def _frozen(device, wrapper):
    job, seen = start(device), []
    job.model.embed.requires_grad_(False)
    for layer in job.model.layers:
        layer.up.requires_grad_(False)
        layer.norm.requires_grad_(False)
    trained = {name for name, param in job.model.named_parameters() if param.requires_grad}
    if wrapper == "fully_shard":
        shard(job.model, mesh_of(device, dp=2))
    else:
        job.model = wrap(job.model, device, use_orig_params=True)
    job.loss().backward()
    clipper = GradClipper(job.model, 1.0, skip_above=0, on_skip=seen.append)
    clipper.clip_()
    for found in (seen[0].explanation, clipper.explain(top=100)):
        assert {name for name, _ in found.largest} == trained and "more)" not in str(found)


@pytest.mark.parametrize("wrapper", ["fully_shard", "fsdp1"])
def test_frozen_parameters_are_not_listed(ranks, wrapper):
    ranks(2, _frozen, wrapper)
