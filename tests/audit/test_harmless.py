"""The audit never crashes, hangs or changes a job, and it costs little."""

import dataclasses
import gc
import math
import pickle
import random
import re
import sys
import threading
import time
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from torch.nn import utils
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore

import fsdp_clip
from fsdp_clip._audit.verdict import judge

from ..diagnostics.test_traffic import Wide
from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of
from ..support.oracle import error_of, local, near, with_grad
from ..support.watch import Watch
from .auditing import audited, be_impatient


def _random_calls(job, seed):
    """Each rank passes what it likes, if anything. Returns the gradients that this leaves."""
    choice, params = random.Random(100 * seed + dist.get_rank()), list(job.model.parameters())
    job.backward(seed)
    for _ in range(choice.randrange(3)):
        part = choice.sample(params, choice.choice([0, 1, len(params) // 2, len(params)]))
        shards = [local(param.grad) for param in part if param.grad is not None]
        if isinstance(params[0], dist.tensor.DTensor) or choice.random() < 0.5:
            norm = utils.get_total_norm(shards)
            utils.clip_grads_with_norm_(iter(part[::2]), 0.1, norm)
            utils.clip_grads_with_norm_(part[1::2], 0.1, norm)
        else:
            utils.clip_grad_norm_(part, 0.1)
    return [local(param.grad).tolist() for param in params if param.grad is not None]


def _any_lists(device, name):
    fsdp_clip._audit.via_store.PATIENCE = 0.2
    job = build(name, device).backward().backward()  # after which DDP adds up in a fixed order
    for seed in range(6):
        expected = _random_calls(job, seed)
        with audited() as output, Watch() as watch:
            assert _random_calls(job, seed) == expected
        with Watch() as plain:
            _random_calls(job, seed)
        assert watch.collectives == plain.collectives
        assert "could not compare" not in output.text and "cannot be read" not in output.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1-full_shard-orig", "fsdp2"])
def test_whatever_the_ranks_pass_it_adds_no_collective_and_changes_nothing(name):
    run_ranks(3, _any_lists, name)


def _uneven_inputs(_):
    be_impatient()
    model = DDP(nn.Linear(4, 2))
    with audited() as output, model.join():
        for _ in range(1 + 2 * dist.get_rank()):
            model(torch.randn(4)).sum().backward()
            utils.clip_grad_norm_(model.parameters(), 1.0)
    assert output.verdicts == ["ok", "unsure", "unsure"]


@pytest.mark.slow
def test_a_rank_that_has_run_out_of_data_under_join():
    run_ranks(2, _uneven_inputs)


def _late(_):
    fsdp_clip._audit.via_store.PATIENCE = 6.0
    with audited() as output:
        for step in range(3):
            dist.barrier()
            time.sleep(8 if (step, dist.get_rank()) == (0, 1) else 0)
            utils.clip_grad_norm_(with_grad(torch.ones(2)), 1.0)
    assert sorted(output.verdicts) == ["ok", "ok", "unsure", "unsure"]


@pytest.mark.slow
def test_a_rank_that_is_late_once_is_in_step_again_for_the_next_clip():
    run_ranks(2, _late)


def _after_the_end(device):
    job = build("fsdp2", device).backward()
    with audited() as output:
        norm = utils.get_total_norm([param.grad for param in job.model.parameters()])
        utils.clip_grads_with_norm_(job.model.parameters(), 0.1, norm)
        dist.barrier()
        time.sleep(0.1)  # see docs/errors.md
        dist.destroy_process_group()
    return output.verdicts


def test_a_verdict_that_has_waited_needs_no_process_group():
    assert run_ranks(2, _after_the_end) == [["ok"], []]


def warnings_of_an_empty_generator():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        utils.clip_grad_norm_(nn.Tanh().parameters(), 1.0)
    return [str(each.message) for each in caught]


def test_arguments_and_errors_are_the_originals():
    warned = warnings_of_an_empty_generator()
    weight = with_grad(torch.tensor([3.0, 4.0]))
    bad_calls = [(5, 1.0), ([weight, "text"], 1.0), (nn.Sequential(nn.Tanh()), 1.0), (weight, "x")]
    bad_calls += [(weight, 1.0, "two"), (with_grad(torch.tensor([math.nan])), 1.0, 2.0, True)]
    expected = [error_of(Exception, utils.clip_grad_norm_, *call) for call in bad_calls]
    with audited() as output:
        for call, message in zip(bad_calls, expected, strict=True):
            assert error_of(Exception, utils.clip_grad_norm_, *call) == message
        assert utils.clip_grad_norm_([SimpleNamespace(grad=torch.ones(4))], 9.0) == 2
        lazy = [*nn.LazyLinear(2).parameters(), weight]
        assert utils.clip_grad_norm_(parameters=lazy, max_norm=9.0, foreach=False) == 5
        assert warnings_of_an_empty_generator() == warned
        for function in (dist.init_process_group, utils.get_total_norm, utils.clip_grad_norm_):
            assert pickle.loads(pickle.dumps(function)) is function
    assert "wrong" not in output.verdicts


def _compiled(_):
    weight = with_grad(torch.tensor([3.0, 4.0]))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        utils.clip_grads_with_norm_([weight], 2.5, utils.get_total_norm([weight.grad]))
        return utils.clip_grad_norm_([weight], 1.0)

    with audited() as output:
        assert step().item() == near(2.5)
    assert output.verdicts == ["unsure"] and "TORCHDYNAMO_DISABLE=1" in output.text
    with fsdp_clip.patch():
        assert step().item() == near(1.0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch keeps the graph break")
@pytest.mark.slow
def test_a_compiled_clip_keeps_its_graph():
    run_ranks(1, _compiled, backend=None)


def _dry_run(_):
    dist.init_process_group("fake", rank=0, world_size=4096, store=FakeStore())
    with audited() as output:
        assert utils.clip_grad_norm_([with_grad(torch.ones(4))], 1.0) == 2
        with FakeTensorMode():
            utils.clip_grad_norm_([with_grad(torch.ones(4))], 1.0)
    assert output.verdicts == ["unsure"] * 2
    with fsdp_clip.patch():
        assert utils.clip_grad_norm_([with_grad(torch.ones(4))], 1.0) == 2


def test_a_dry_run_has_no_peers_and_no_values():
    run_ranks(1, _dry_run, backend=None)


def _beside_a_thread(_):
    errors, stop = [], threading.Event()

    def build_tuples():
        while not stop.is_set():
            try:
                tuple([time.sleep(1e-4)] for _ in range(12))
            except SystemError as error:
                errors.append(error)

    gc.unfreeze()  # for a heap that takes a while to search
    thread = threading.Thread(target=build_tuples)
    thread.start()
    with audited() as output:
        for _ in range(3):
            utils.clip_grad_norm_(with_grad(torch.ones(1)), 1.0)
    stop.set()
    thread.join()
    assert output.verdicts == ["ok"] * 3 and not errors, output.reports[0][-250:]


@pytest.mark.slow
def test_its_search_does_not_break_a_loader_thread_that_builds_a_tuple():
    run_ranks(1, _beside_a_thread, backend=None)


def _nothing_stays(_):
    gc.disable()
    with audited() as output:
        model = nn.Linear(4, 2)
        model(torch.ones(4)).sum().backward()
        norm = utils.get_total_norm([param.grad for param in model.parameters()])
        utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
        assert not weakref.getweakrefcount(model.weight)
        watched = list(map(weakref.ref, [model, model.weight, model.weight.grad]))
        del model
        assert [ref() for ref in watched] == [None] * 3
    assert output.verdicts == ["ok"]


def test_a_waiting_verdict_keeps_nothing_of_the_model_alive():
    run_ranks(1, _nothing_stays, backend=None)


def _after_its_verdicts(device):
    job = build("fsdp2", device).backward()

    def step():
        with Watch() as watch:
            utils.clip_grad_norm_(job.model.parameters(), 1e9)
            norm = utils.get_total_norm([param.grad for param in job.model.parameters()])
            utils.clip_grads_with_norm_(job.model.parameters(), 1e9, norm)
        return watch.computing, watch.collectives

    store, original = dist.distributed_c10d._get_default_store(), [step(), step()][1]
    with audited() as output:
        for _ in range(4):
            step()
        dist.barrier()
        keys = store.num_keys()
        assert step() == original
        dist.barrier()
        assert store.num_keys() == keys
    assert output.verdicts == ["ok"] * 6


def test_after_its_verdicts_a_call_runs_only_the_originals_operators():
    run_ranks(2, _after_its_verdicts)


def _peak_memory(_):
    import resource

    param = nn.Parameter(torch.ones(2, 2**26, dtype=torch.bfloat16))
    param.grad, norm = torch.ones_like(param), torch.tensor(2.0**13.5)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with audited() as output:
        utils.clip_grads_with_norm_(param, 1.0, norm)
    assert output.verdicts == ["ok"]
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak in Linux's unit")
def test_256_mib_of_gradients_and_of_weights_are_read_in_blocks():
    assert run_ranks(1, _peak_memory, backend=None)[0] < 200


def _handed_in(device, parameters):
    """The record that this rank leaves in the store."""
    model = fully_shard(Wide(parameters), mesh=mesh_of(device, copy=2, shard=2))
    model(torch.ones(1)).backward()
    with audited() as output:
        utils.clip_grad_norm_(model.parameters(), 1.0)
    assert output.verdicts == ["ok"]
    store = dist.distributed_c10d._get_default_store()
    site = re.search(r"at \S*?(\w+\.py:\d+)", output.text)[1]
    return store.get(f"fsdp_clip/0/{site}/1/record/{dist.get_rank() + 1}")


@pytest.mark.slow
def test_what_a_rank_hands_in_does_not_grow_with_the_model():
    few, many = (run_ranks(4, _handed_in, parameters) for parameters in (40, 400))
    assert max(map(len, many)) <= min(map(len, few)) + 16 < 2000


def _one_of_4096(_):
    """Simulated: the other ranks hand in what this one does, from their own places."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    model(torch.ones(8)).sum().backward()
    records = []
    fsdp_clip._audit.audit.judge = lambda *args: records.extend(args[0]) or judge(*args)
    with audited():
        utils.clip_grad_norm_(model.parameters(), 1e9)
    everyone = [dataclasses.replace(records[0], rank=rank) for rank in range(4096)]
    assert judge(everyone, 0).word == "ok"

    model[1].weight.grad.neg_()
    with audited():
        utils.clip_grad_norm_(model.parameters(), 1e9)
    everyone[3000] = dataclasses.replace(records[1], rank=3000)
    return judge(everyone, 0).text


@pytest.mark.slow
def test_one_unsynced_replica_of_4096_is_named_in_a_short_report():
    (report,) = run_ranks(1, _one_of_4096, backend=None)
    assert "wrong" in report and "ranks 0 and 3000" in report and len(report) < 600
