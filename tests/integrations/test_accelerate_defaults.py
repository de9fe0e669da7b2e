"""Accelerate's one line never leaves a run worse off than its own clip would."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

accelerate = pytest.importorskip("accelerate")


from fsdp_clip.integrations import accelerate as for_accelerate

from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.optimizers import Eager, TwoSteps
from ..support.oracle import assert_same_weights, error_of
from ..support.training import poison
from . import test_accelerate
from .spiky import LIMIT, SPIKE, plain_run, with_a_spike
from .training import ACCUMULATION, MAX_NORM, STEPS, Regression, act_like_torchrun, samples


def prepared(device, kind=Eager, scaled=False):
    logging.disable()
    accelerator, model = test_accelerate.start(device, None, scaled), Regression()
    return accelerator, *accelerator.prepare(model, kind(model.parameters(), 0.1))


def _accelerate_skips(device, way):
    accelerator, model, optimizer = prepared(device, scaled=way == "scaled")
    for_accelerate.attach(accelerator, skip_above=LIMIT)
    rows = with_a_spike(2)
    for step in range(STEPS):

        def closure(step=step):
            for row in rows[dist.get_rank() :: 2][step * ACCUMULATION :][:ACCUMULATION]:
                accelerator.backward(model(**row)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            # A loop may ask before the step, to leave that out.
            assert accelerator.optimizer_step_was_skipped == (step in (2, SPIKE))

        optimizer.step(closure if way == "closure" else closure())
        assert accelerator.optimizer_step_was_skipped == (step in (2, SPIKE))
        optimizer.zero_grad()
    assert_same_weights(model, plain_run(rows, 2))


@pytest.mark.parametrize("way", ["plain", "scaled", "closure"])
def test_accelerate_runs_no_update_on_a_skip(way):
    run_ranks(2, _accelerate_skips, way)


def _local_sgd(device):
    from accelerate.local_sgd import LocalSGD

    ends = []
    for attaches in (True, False):
        accelerator, model, optimizer = prepared(device, torch.optim.SGD)
        if attaches:
            for_accelerate.attach(accelerator)
        with LocalSGD(accelerator, model, local_sgd_steps=2) as local:
            for index, row in enumerate(samples(2)[dist.get_rank() :: 2]):
                with accelerator.accumulate(model):
                    accelerator.backward(model(**row)["loss"])
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                    if attaches or index != 5:  # the step in which one rank has a NaN
                        optimizer.step()
                    optimizer.zero_grad()
                    local.step()
        ends.append(model)
    assert_same_weights(*ends)

    accelerator, model, optimizer = prepared(device)
    for_accelerate.attach(accelerator)
    with accelerator.no_sync(model):
        accelerator.backward(model(**row)["loss"])
        clip = accelerator.clip_grad_norm_
        assert "has not reduced" in error_of(RuntimeError, clip, model.parameters(), 1.0)


def test_local_sgd_runs_as_without_us_and_skips_on_all_ranks():
    run_ranks(2, _local_sgd)


def _used_up(device):
    accelerator, model, _ = prepared(device)
    for_accelerate.attach(accelerator)
    accelerator.backward(model(**samples(2)[0])["loss"])
    with pytest.warns(UserWarning, match="a filter can be read only once") as given:
        accelerator.clip_grad_norm_(filter(None, []), 1.0)
    assert [each.filename for each in given] == [__file__]

    accelerator, *_ = prepared(device, TwoSteps)
    assert "moves the weights between" in error_of(TypeError, for_accelerate.attach, accelerator)


def test_a_used_up_filter_is_named_and_sam_is_refused_under_accelerate():
    run_ranks(2, _used_up)


def _unnamed_axis(device):
    logging.disable()
    act_like_torchrun(device)
    accelerator, model = accelerate.Accelerator(cpu=True), Regression()
    fully_shard(model, mesh=mesh_of(device, sp=2, dp=2)["dp"])
    accelerator._models.append(model)  # as `prepare` leaves it on such a mesh
    optimizer = accelerator.prepare(Eager(model.parameters()))
    for_accelerate.attach(accelerator)
    accelerator.backward(model(**samples(2)[0])["loss"])
    if dist.get_rank() == 3:
        poison(model, math.nan)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert_same_weights(model, Regression(), 0)


def test_it_reaches_ranks_that_no_parameter_names():
    run_ranks(4, _unnamed_axis)
