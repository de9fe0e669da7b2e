"""A case for each way to call fsdp_clip, beside what users would write in its place.

A peer gets the parameters as ours does: a ready list for a list, and else `model.parameters()`.
"""

import functools
from dataclasses import replace

import torch
import torch.distributed as dist
from contenders import (
    Case,
    Contender,
    clip_by_hand,
    clip_by_torch,
    clipper,
    fsdp1_peer,
    groups,
    local_gradients,
    norm_by_hand,
    ours,
    scale_by_hand,
    whole,
)
from torch.amp import GradScaler

import fsdp_clip

LOSS_SCALE = 1024.0


class IdleOptimizer(torch.optim.Optimizer):
    """It updates nothing, as a real one would take ten times as long as what is timed."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        return closure and closure()


def given_to(name, clip, workload, given):
    """A contender that clips what `given` returns."""
    return Contender(name, lambda limit: clip(given(), limit), workload)


def case_of(workload, calls, **options):
    return Case([Contender(name, call, workload) for name, call in calls.items()], **options)


def spelled(models, spelling, lora=False, clips=True):
    workload = models.fsdp2(lora)
    model, optimizer = workload.model, IdleOptimizer(workload.parameters)
    to_us, to_peers = {
        "module": (lambda: model, model.parameters),
        "parameters": (model.parameters, model.parameters),
        "list": (lambda: workload.parameters, lambda: workload.parameters),
        "optimizer": (lambda: optimizer, lambda: optimizer.param_groups[0]["params"]),
    }[spelling]
    clip = functools.partial(fsdp_clip.clip_grad_norm_, **groups(workload))
    contenders = [
        given_to("fsdp_clip", clip, workload, to_us),
        given_to("by hand", clip_by_hand, workload, to_peers),
        given_to("torch", clip_by_torch, workload, to_peers),
    ]
    return Case(contenders, clips)


def fsdp1(models, **options):
    workload = models.fsdp1(**options)
    by_hand = given_to("by hand", clip_by_hand, workload, workload.model.parameters)
    return Case([ours(workload, True), fsdp1_peer(workload), by_hand])


def unsharded(models, with_ddp=False):
    workload = models.ddp() if with_ddp else models.plain()
    peer = given_to("torch", clip_by_torch, workload, workload.model.parameters)
    return Case([ours(workload, True), peer])


def in_two_calls(models, scales):
    """`get_total_norm`, and with `scales` then `clip_grads_with_norm_`."""
    workload = models.fsdp2()
    parameters = workload.parameters

    def by_library(library, limit, **options):
        norm = library.get_total_norm([param.grad for param in parameters], **options)
        if scales:
            library.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
        return whole(norm)

    @torch.no_grad()
    def by_hand(limit):
        norm = norm_by_hand(local_gradients(parameters))
        if scales:
            scale_by_hand(local_gradients(parameters), limit, norm)
        return norm

    calls = {
        "fsdp_clip": functools.partial(by_library, fsdp_clip, **groups(workload)),
        "by hand": by_hand,
        "torch": functools.partial(by_library, torch.nn.utils, foreach=True),
    }
    return case_of(workload, calls, clips=scales)


def by_value(models):
    workload = models.fsdp2()

    @torch.no_grad()
    def by_hand(limit):
        grads = local_gradients(workload.model.parameters())
        torch._foreach_clamp_min_(grads, -limit)
        torch._foreach_clamp_max_(grads, limit)

    our_call = functools.partial(fsdp_clip.clip_grad_value_, workload.model)
    return case_of(workload, {"fsdp_clip": our_call, "by hand": by_hand})


def multiplied(models, by_module=False):
    """Dividing by a token count, which is a tensor."""
    workload = models.fsdp2()
    model, factor = workload.model, torch.full((), 0.5, device=workload.device)
    given = {model: factor, next(model.children()): 1.0} if by_module else factor

    @torch.no_grad()
    def in_a_loop(limit):
        for param in model.parameters():
            param.grad.mul_(factor)
        return clip_by_torch(model.parameters(), limit)

    @torch.no_grad()
    def by_hand(limit):
        grads = local_gradients(model.parameters())
        norm = norm_by_hand(grads) * factor
        torch._foreach_mul_(grads, factor * (limit / (norm + 1e-6)).clamp(max=1))
        return norm

    contenders = [
        ours(workload, True, multiply_by=given),
        Contender("a loop, then torch", in_a_loop, workload),
        Contender("by hand", by_hand, workload),
    ]
    return Case([replace(each, factor=factor.item()) for each in contenders])


def clip_only(models, **options):
    """The peer has a model of its own, as `watch_ranks` puts hooks on ours."""
    other = models.fsdp2()
    peer = given_to("by hand", clip_by_hand, other, other.model.parameters)
    return Case([clipper(models.fsdp2(), **options), peer])


def step_by_hand(workload, optimizer):
    def step(limit):
        norm = clip_by_hand(workload.model.parameters(), limit)
        if torch.isfinite(norm):
            optimizer.step()
        return norm

    return Contender("by hand", step, workload)


def step(guard, optimizer, scaler=None):
    return guard.step(optimizer, scaler)


def before_step(guard, optimizer):
    result = guard.before_step(optimizer)
    optimizer.step()
    return result


def logged_step(guard, optimizer):
    result = guard.step(optimizer)
    result.metrics()
    return result


def guarded(models, call, **options):
    workload = models.fsdp2()
    optimizer = IdleOptimizer(workload.parameters)
    first = clipper(workload, call=functools.partial(call, optimizer=optimizer), **options)
    return Case([first, step_by_hand(workload, optimizer)])


def with_loss(models, **options):
    """The peer all-reduces the loss, and reads it to compare it with a limit."""
    workload = models.fsdp2()
    optimizer, loss = IdleOptimizer(workload.parameters), torch.ones((), device=workload.device)

    def by_hand(limit):
        dist.all_reduce(total := loss.clone())
        norm = clip_by_hand(workload.model.parameters(), limit)
        if torch.isfinite(norm) and total.item() / dist.get_world_size() < 2:
            optimizer.step()
        return norm

    first = clipper(workload, call=lambda guard: guard.step(optimizer, loss=loss), **options)
    return Case([first, Contender("by hand", by_hand, workload)])


def with_closure(models):
    """The forward and the backward are inside the call, so this times whole steps."""
    workload = models.fsdp2()
    optimizer = IdleOptimizer(workload.parameters)
    first = clipper(workload, call=lambda guard: guard.step(optimizer, closure=workload.backward))
    return Case(
        [replace(first, runs_backward=True), step_by_hand(workload, optimizer)], whole_step=True
    )


def scaled(models, sharded=False):
    """Each contender has a scaler of its own, as we wrap the methods of ours."""
    build = models.fsdp2 if sharded else models.plain
    scalers = [GradScaler(models.device.type, LOSS_SCALE, growth_interval=10**9) for _ in range(2)]
    own, other = (build(scaler=scaler) for scaler in scalers)
    own_step = functools.partial(step, optimizer=IdleOptimizer(own.parameters), scaler=own.scaler)
    optimizer = IdleOptimizer(other.parameters)

    def by_torch(limit):
        other.scaler.unscale_(optimizer)
        norm = clip_by_torch(other.model.parameters(), limit)
        other.scaler.step(optimizer)
        other.scaler.update()
        return norm

    contenders = [clipper(own, call=own_step), Contender("the scaler and torch", by_torch, other)]
    return Case([replace(each, factor=1 / LOSS_SCALE) for each in contenders])


INTERFACES = {
    "module": functools.partial(spelled, spelling="module"),
    "parameters": functools.partial(spelled, spelling="parameters"),
    "list": functools.partial(spelled, spelling="list"),
    "optimizer": functools.partial(spelled, spelling="optimizer"),
    "not-clipping": functools.partial(spelled, spelling="module", clips=False),
    "lora-module": functools.partial(spelled, spelling="module", lora=True),
    "lora-list": functools.partial(spelled, spelling="list", lora=True),
    "fsdp1": fsdp1,
    "fsdp1-orig": functools.partial(fsdp1, use_orig_params=True),
    "unsharded": unsharded,
    "ddp": functools.partial(unsharded, with_ddp=True),
    "total-norm": functools.partial(in_two_calls, scales=False),
    "two-calls": functools.partial(in_two_calls, scales=True),
    "value": by_value,
    "multiply-by": multiplied,
    "multiply-by-module": functools.partial(multiplied, by_module=True),
    "clip": clip_only,
    "watch-ranks": functools.partial(clip_only, watch_ranks=True),
    "step": functools.partial(guarded, call=step),
    "before-step": functools.partial(guarded, call=before_step),
    "step-tracked": functools.partial(
        guarded, call=logged_step, track="layers", skip_above=fsdp_clip.Sigmas()
    ),
    "step-watch-loss": functools.partial(with_loss, watch_loss=True),
    "step-skip-loss": functools.partial(with_loss, skip_loss_above=fsdp_clip.Sigmas()),
    "step-closure": with_closure,
    "step-scaler": scaled,
    "step-scaler-sharded": functools.partial(scaled, sharded=True),
}
# A loss scaler is for float32 gradients.
ONLY_FLOAT32 = {"step-scaler", "step-scaler-sharded"}
