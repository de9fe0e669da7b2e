"""One answer, however the model is named: spellings, by layouts, by awkward moments."""

import contextlib
import gc
import itertools
import math

import pytest
import torch
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel as DDP

from fsdp_clip import (
    GradClipper,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    mark_sharded,
    validate,
)

from ..support.layouts import build, mesh_of, start, with_experts, world_size, wrap
from ..support.models import Net, average_gradients
from ..support.oracle import assert_clipped, assert_scaled, error_of, near, snapshot


def _only_one_rank_holds_what_trains(device):
    net = Net().requires_grad_(False)
    net.head.bias.requires_grad_(True)
    job = start(device, net)
    job.model = wrap(job.model, device, use_orig_params=True)
    return job


def _only_the_layers_are_sharded(device):
    job, mesh = start(device), mesh_of(device, dp=2)
    plain = [job.model.gain, *job.model.embed.parameters(), *job.model.head.parameters()]
    for layer in job.model.layers:
        fully_shard(layer, mesh=mesh)
    job.after_backward.append(lambda: average_gradients(plain))
    return job


def _experts_that_ddp_ignores(device):
    job = with_experts(device, mesh_of(device, ep=2), by_hand=True, idle_expert=1)
    DDP._set_params_and_buffers_to_ignore_for_model(job.model, ["experts.weight"])
    job.model = DDP(job.model)
    return job


def _a_mark_on_a_sharded_parameter(device):
    """As in an RL trainer, which offloads its model in every round."""
    mesh = mesh_of(device, edp=1, ep=2)
    job = with_experts(device, mesh["ep"], by_hand=True, marks=False)
    fully_shard(job.model.experts, mesh=mesh["edp"])
    fully_shard(job.model, mesh=mesh_of(device, dp=2))
    mark_sharded(job.model.experts.weight, mesh["ep"])
    return job


OWN_LAYOUTS = {
    "fsdp1-lora": _only_one_rank_holds_what_trains,
    "fsdp2-without-a-root": _only_the_layers_are_sharded,
    "ddp-with-an-idle-expert": _experts_that_ddp_ignores,
    "fsdp2-marked-parameter": _a_mark_on_a_sharded_parameter,
}


def _optimizer(params):
    return torch.optim.SGD([{"params": params[::2]}, {"params": params[1::2]}])


def _halves(params):
    return params[: len(params) // 2], params[len(params) // 2 :]


# Each gets the model, and a list of its parameters from before the first forward.
SPELLINGS = {
    "the module": lambda model, saved: model,
    "parameters()": lambda model, saved: model.parameters(),
    "a saved list": lambda model, saved: saved,
    "a fresh list": lambda model, saved: list(model.parameters()),
    "requires_grad": lambda model, saved: [p for p in model.parameters() if p.requires_grad],
    "a filter": lambda model, saved: filter(lambda p: p.requires_grad, model.parameters()),
    ".grad": lambda model, saved: [p for p in saved if p.grad is not None],
    "an optimizer": lambda model, saved: _optimizer(saved),
    "a LoRA optimizer": lambda model, saved: _optimizer([p for p in saved if p.requires_grad]),
    "param_groups": lambda model, saved: _optimizer(saved).param_groups,
    "nested lists": lambda model, saved: list(_halves(list(model.parameters()))),
    "generators": lambda model, saved: ((p for p in half) for half in _halves(saved)),
    "a mix": lambda model, saved: [model.parameters(), (_optimizer(saved), {"params": saved[0]})],
}


def _evaluate(job):
    with torch.no_grad():
        job.loss(1)


def _keep_unsharded(job):
    for module in job.model.modules():
        if isinstance(module, FSDPModule):
            module.set_reshard_after_backward(False)


def _offload(job):
    if not any(isinstance(module, FSDP) for module in job.model.modules()):
        job.model.cpu().to(job.device).to(torch.float32)


def _nothing(job):
    pass


# What happens before the backward, and what between that and the clip.
MOMENTS = {
    "right after the backward": (_nothing, _nothing),
    "after an evaluation": (_nothing, _evaluate),
    "after an offload": (_offload, _nothing),
    "without a reshard": (_keep_unsharded, _nothing),
    "after the next forward": (_nothing, lambda job: job.loss(1)),
}


def _in_one_call(given, limit):
    return clip_grad_norm_(given(), limit)


def _by_a_clipper(given, limit):
    return GradClipper(given(), limit).clip_().total_norm


def _by_a_known_norm(given, limit):
    norm = clip_grad_norm_(given(), None)
    clip_grads_with_norm_(given(), limit, norm)
    return norm


def _every_spelling(job, saved, turn):
    """The ways to call take turns, so that over the moments each meets every spelling."""
    calls = itertools.cycle((_in_one_call, _by_a_clipper, _by_a_known_norm))
    for (name, spell), call in zip(
        SPELLINGS.items(), itertools.islice(calls, turn, None), strict=False
    ):
        true, before = job.true_norm(), snapshot(saved)
        norm = call(lambda spell=spell: spell(job.model, saved), 0.95 * true)
        assert norm.item() == near(true), (name, call.__name__)
        assert_clipped(before, true, 0.95 * true)
        torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.95 * true)

    for name, spell in list(SPELLINGS.items())[turn :: len(MOMENTS)]:
        bound, before = 0.95 * job.true_norm(math.inf), snapshot(saved)
        clip_grad_value_(spell(job.model, saved), bound)
        clamped = [(p, None if old is None else old.clamp(-bound, bound)) for p, old in before]
        assert_scaled(clamped, 1 + 1e-12)
        torch.nn.utils.clip_grad_value_(job.twin.parameters(), bound)
        report = validate(spell(job.model, saved))
        assert report.ok and report.norm == near(job.true_norm()), (name, report)


@contextlib.contextmanager
def _without_sync(model):
    if isinstance(model, (DDP, FSDP)):
        with model.no_sync():
            yield
        return
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_requires_gradient_sync(False)
    yield


def _every_spelling_is_refused(job, saved):
    """Two backwards without a sync come after one with it, whose gradients are still there."""
    with _without_sync(job.backward().model):
        for step in (1, 2):
            job.loss(step).backward()
    before = snapshot(saved)
    for name, spell in SPELLINGS.items():
        for call in (
            lambda given: clip_grad_norm_(given, 0.01),
            lambda given: clip_grads_with_norm_(given, 0.01, torch.tensor(1.0)),
            lambda given: clip_grad_value_(given, 0.01),
            lambda given: GradClipper(given, 0.01).clip_(),
            validate,
        ):
            message = error_of(RuntimeError, call, spell(job.model, saved))
            assert "has not reduced these gradients" in message, name
    assert_scaled(before, 1)


def _crossed(device, name):
    def new_job():
        gc.collect()  # or an empty list might be for the last model
        job = OWN_LAYOUTS[name](device) if name in OWN_LAYOUTS else build(name, device)
        return job, list(job.model.parameters())

    def at(moment, job, saved):
        before_backward, after_backward = MOMENTS[moment]
        before_backward(job)
        after_backward(job.backward())
        try:
            _every_spelling(job, saved, list(MOMENTS).index(moment))
        except Exception as error:
            raise AssertionError(moment) from error

    for moment in MOMENTS:
        at(moment, *new_job())
    _every_spelling_is_refused(*new_job())


@pytest.mark.parametrize(
    "name",
    [
        "ddp-with-an-idle-expert",
        "fsdp2-marked-parameter",
        "fsdp1-lora",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "ddp",
                "fsdp2-tied-frozen-checkpointed",
                "fsdp2-without-a-root",
                "fsdp2-tp",
                "experts-by-hand-fsdp2",
                "experts-one-without-tokens",
                "fsdp1-full_shard",
                "fsdp1-shard_grad_op-orig",
                "fsdp1-ignored-tied-frozen-orig",
            )
        ),
    ],
)
def test_every_spelling_gives_the_modules_answer(ranks, name):
    ranks(2 if name in OWN_LAYOUTS else world_size(name), _crossed, name)
