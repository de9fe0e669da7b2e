"""Saving and resuming a GradClipper."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from expecttest import assert_expected_inline
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from fsdp_clip import AutoClip, GradClipper, Sigmas, ZClip

from ..support.layouts import build
from ..support.oracle import error_of, near, with_grad
from ..support.training import bits, poison
from .test_zclip import feed, transcription

SETTINGS = ZClip(warmup_steps=4, z_threshold=1.0)


def plain(clipper):
    return {key: value.item() for key, value in clipper.state_dict().items()}


def _run(device, folder, save_at, resume):
    job = build("fsdp2", device)
    optimizer = torch.optim.AdamW(job.model.parameters(), 0.01)
    clipper, metrics = GradClipper(job.model, SETTINGS), []

    def everything():
        model_state, optimizer_state = get_state_dict(job.model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "clipper": clipper}

    if resume:
        state = everything()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            job.model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
    saved = plain(clipper)
    for step in range(save_at if resume else 0, 10):
        if step == save_at and not resume:
            dcp.save(everything(), checkpoint_id=folder)
            saved = plain(clipper)
        job.loss(step).backward()
        if step in (1, 8) and dist.get_rank() == 1:
            poison(job.model, math.nan if step == 1 else 30.0)
        metrics.append(repr(clipper.step(optimizer).metrics()))
        optimizer.zero_grad()
    return saved, metrics[-(10 - save_at) :], bits(job.model)


def _state_only(device, folder):
    param = with_grad(torch.ones(1, device=device))
    clipper = GradClipper(param, SETTINGS)
    dcp.load({"clipper": clipper}, checkpoint_id=folder)
    fixed = GradClipper(param, 1.0)
    assert "saved with ZClip" in error_of(
        ValueError, dcp.load, {"clipper": fixed}, checkpoint_id=folder
    )
    return plain(clipper)


@pytest.mark.parametrize("save_at", [3, 7])
def test_a_resumed_run_matches_the_uninterrupted_one(ranks, tmp_path, save_at):
    whole = ranks(2, _run, tmp_path, save_at, False)
    assert ranks(2, _run, tmp_path, save_at, True) == whole
    assert whole[0][0]["norm_count"] == save_at - 1
    assert ranks(3, _state_only, tmp_path) == [whole[0][0]] * 3


def test_the_state_is_complete_from_construction_and_a_copy():
    param = with_grad(torch.ones(1))
    clipper = GradClipper(param, SETTINGS)
    first = clipper.state_dict()
    clipper.clip_()
    shapes = [{k: (v.shape, v.dtype) for k, v in s.items()} for s in (first, clipper.state_dict())]
    assert shapes[0] == shapes[1] and first["accepted_steps"] == 0


def test_a_stored_state_of_format_1_still_opens():
    """The file holds ZClip(None, warmup_steps=3) after the norms 1, 2, 4, 30 and NaN."""
    param = with_grad(torch.zeros(1, dtype=torch.float64))
    clipper = GradClipper(param, ZClip(None, warmup_steps=3))
    clipper.load_state_dict(torch.load(Path(__file__).parents[1] / "data/state_format_1.pt"))
    assert plain(clipper)["consecutive_skips"] == 1
    *_, expected = transcription([1, 2, 4, 30, 9], None, warmup_steps=3)
    metrics = feed(clipper, param, 9.0).metrics()
    assert metrics["clip/threshold"] == near(expected, 1e-12)
    assert (metrics["clip/rate"], metrics["clip/skips"]) == (2 / 6, 1)


def test_a_state_that_does_not_fit_changes_nothing():
    param = with_grad(torch.ones(1))
    clipper = GradClipper(param, SETTINGS)
    fresh = clipper.state_dict()
    clipper.clip_()
    before = plain(clipper)
    messages = [
        error_of(ValueError, clipper.load_state_dict, state)
        for state in (
            {"format": torch.tensor(2)},
            GradClipper(param, 1.0).state_dict(),
            {},
            fresh | {"norm_variance": torch.tensor(math.nan)},
            fresh | {"norm_mean": torch.ones(2)},
        )
    ]
    assert plain(clipper) == before
    assert_expected_inline(
        "\n".join(messages),
        """\
This GradClipper state has format 2, but this release reads format 1. Upgrade fsdp_clip.
This state was saved with a fixed threshold, but the clipper has ZClip. Load it into a clipper of the same kind, and then assign the new `max_norm`.
Not a GradClipper state: 'format' is missing, or is not one finite number of 0 or more. Pass what state_dict() returned, or skip loading to start afresh.
Not a GradClipper state: 'norm_variance' is missing, or is not one finite number of 0 or more. Pass what state_dict() returned, or skip loading to start afresh.
Not a GradClipper state: 'norm_mean' is missing, or is not one finite number of 0 or more. Pass what state_dict() returned, or skip loading to start afresh.""",
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("key", ["skip_above.values", "max_norm.values"])
def test_a_window_that_is_not_finite_is_refused(key, value):
    param = with_grad(torch.ones(1))
    clipper = GradClipper(param, AutoClip(), skip_above=Sigmas())
    for _ in range(20):
        clipper.clip_()
    state = clipper.state_dict()
    state[key][0, 3] = value
    assert f"{key!r} is not finite" in error_of(ValueError, clipper.load_state_dict, state)
    clipper.step(torch.optim.SGD([param], 1.0))
    assert param == -1
