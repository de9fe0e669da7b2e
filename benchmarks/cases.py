"""What is measured. Each case lists its contenders, ours first."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
import torch.distributed as dist
from models import Experts, Workload, split_mlps
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fsdp_clip
from fsdp_clip._core.triton import is_default_on

try:
    from torchtitan.distributed.utils import clip_grad_norm_ as titan_clip
except ImportError:
    titan_clip = None


@dataclass
class Contender:
    name: str
    clip: Callable  # takes max_norm, and returns the norm or None
    workload: Workload
    order: float = 2.0


@dataclass
class Case:
    contenders: list
    clips: bool = True
    stages: int = 1
    whole_step: bool = False  # the forward and the backward are timed too


def _groups():
    """One rank shards nothing, and would get out of the all-reduce that its peers make."""
    return {"process_group": dist.group.WORLD} if dist.get_world_size() == 1 else {}


def ours(workload, as_module=False, order=2.0, name="fsdp_clip", **options):
    given = workload.model if as_module else workload.parameters
    clip = functools.partial(
        fsdp_clip.clip_grad_norm_, given, norm_type=order, **options | _groups()
    )
    return Contender(name, clip, workload, order)


def clipper(workload, name="GradClipper", **options):
    guard = fsdp_clip.GradClipper(workload.model, 1.0, **options, **_groups())

    def clip(limit):
        guard.max_norm = limit
        return guard.clip_().total_norm

    return Contender(name, clip, workload)


def other_kernels(contender):
    """On a GPU, or under Triton's interpreter, the same call on the other kernel path."""
    can_run = contender.workload.batch.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if not (can_run and find_spec("triton")):
        return []
    path = "foreach" if is_default_on(contender.workload.batch.device) else "triton"

    def clip(limit):
        os.environ["FSDP_CLIP_KERNELS"] = path
        norm = contender.clip(limit)
        del os.environ["FSDP_CLIP_KERNELS"]
        return norm

    os.environ.pop("FSDP_CLIP_KERNELS", None)
    return [Contender(f"ours, in {path}", clip, contender.workload, contender.order)]


def adagc_rule(clips):
    """Every step has the same gradients, so after the first it clips all tensors, or none."""
    return fsdp_clip.AdaGC(0.25 if clips else 1.04, beta=1.0, warmup_steps=0, restart_after=None)


def adagc(workload, clips):
    guard = fsdp_clip.GradClipper(workload.model, adagc_rule(clips), **_groups())
    return Contender("AdaGC", lambda limit: guard.clip_().total_norm, workload)


def adagc_on_dtensors(workload, clips):
    """The same rule after its warm-up, as one would write it by hand."""
    rule, averages = adagc_rule(clips), {}

    def clip(limit):
        for param in workload.parameters:
            norm = torch.linalg.vector_norm(param.grad).full_tensor()
            average = averages.setdefault(param, norm)
            scale = (rule.ratio * average / norm).clamp(max=1)
            param.grad.mul_(scale)
            averages[param] = average.lerp(norm * scale, 1 - rule.beta)

    return Contender("AdaGC on DTensors", clip, workload)


def whole(norm):
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def torch_peer(workload, order=2.0):
    """It always gets a ready list, which is its fastest form."""

    def clip(limit):
        norm = torch.nn.utils.clip_grad_norm_(workload.parameters, limit, order, foreach=True)
        return whole(norm)

    return Contender("torch", clip, workload, order)


def fsdp1_peer(workload):
    return Contender("FSDP1's method", workload.model.clip_grad_norm_, workload)


def titan_peers(workload, order=2.0, **options):
    if titan_clip is None:
        return []
    options |= {"norm_type": order, "foreach": True}
    clip = functools.partial(titan_clip, workload.parameters, **options)
    return [Contender("torchtitan", clip, workload, order)]


def tiny_list(models):
    tiny = models.fsdp2()
    return Case([ours(tiny), torch_peer(tiny), fsdp1_peer(models.fsdp1()), *titan_peers(tiny)])


def tiny_module(models):
    tiny = models.fsdp2()
    first = ours(tiny, True)
    return Case([first, torch_peer(tiny), fsdp1_peer(models.fsdp1()), *other_kernels(first)])


def tiny_spellings(models):
    """The model under its other names. torch gets the generator, as in most scripts."""
    tiny = models.fsdp2()
    optimizer = torch.optim.SGD(tiny.parameters)

    def spelled(name, given, clip=fsdp_clip.clip_grad_norm_, **options):
        return Contender(name, lambda limit: whole(clip(given(), limit, **options)), tiny)

    return Case(
        [
            spelled("parameters()", tiny.model.parameters, **_groups()),
            spelled("torch", tiny.model.parameters, torch.nn.utils.clip_grad_norm_, foreach=True),
            spelled("an optimizer", lambda: optimizer, **_groups()),
        ]
    )


def multiplied(models, size):
    """Dividing by a token count. The limit and the norm are converted, for the checks."""
    workload = models.fsdp2() if size == "tiny" else models.large()
    factor = torch.full((), 0.5, device=workload.batch.device)
    layer = next(workload.model.children())

    def folded(limit, multiply_by=factor):
        options = {"multiply_by": multiply_by, **_groups()}
        return fsdp_clip.clip_grad_norm_(workload.parameters, limit / 2, **options) * 2

    def by_hand(limit):
        grads = [param.grad for param in workload.parameters]
        norm = whole(torch.nn.utils.get_total_norm(grads, foreach=True))
        scale = factor * (limit / 2 / (norm * factor + 1e-6)).clamp(max=1)
        torch._foreach_mul_([grad.to_local() for grad in grads], scale)
        return norm

    plain = ours(workload, name="without a factor")

    def in_a_loop(limit):
        for param in workload.parameters:
            param.grad.mul_(factor)
        return plain.clip(limit / 2) * 2

    named = {
        "multiply_by": folded,
        "folded in by hand": torch.no_grad()(by_hand),
        "a loop, then ours": in_a_loop,
        "a mapping": functools.partial(folded, multiply_by={workload.model: factor, layer: 1.0}),
    }
    return Case([*(Contender(name, call, workload) for name, call in named.items()), plain])


def tiny_clipper(models):
    tiny = models.fsdp2()
    tracking = clipper(tiny, 'track="layers"', track="layers")
    function = ours(tiny, True, name="the function")
    return Case([clipper(tiny), torch_peer(tiny), function, tracking])


def tiny_fsdp1(models, **options):
    tiny = models.fsdp1(**options)
    return Case([ours(tiny, True), fsdp1_peer(tiny)])


def tiny_plain(models, as_module):
    tiny = models.plain()
    return Case([ours(tiny, as_module), torch_peer(tiny)])


def real(models):
    workload = models.language_model()
    tracking = clipper(workload, 'track="layers"', track="layers")
    others = [ours(workload, name="as a list"), tracking]
    return Case([ours(workload, True), torch_peer(workload), *others])


def real_fsdp1(models):
    workload = models.padded_fsdp1()
    tracking = clipper(workload, 'track="layers"', track="layers")
    return Case([ours(workload, True), fsdp1_peer(workload), tracking])


def tiny_idle(models):
    """A quarter of the gradients are missing, and which ones changes on every step."""
    tiny = models.fsdp2()
    tiny.idle_share = 0.25

    def filtered(limit):
        params = [param for param in tiny.parameters if param.grad is not None]
        return fsdp_clip.clip_grad_norm_(params, limit, **_groups())

    others = [ours(tiny, name="as a list"), Contender("as a filtered list", filtered, tiny)]
    return Case([ours(tiny, True), torch_peer(tiny), *others])


def large(models, order=2.0, clips=False, dtype=None):
    workload = models.large(dtype)
    peers = [torch_peer(workload, order=order), *titan_peers(workload, order)]
    first = ours(workload, order=order)
    return Case([first, *peers, *other_kernels(first)], clips)


def tiny_adagc(models):
    tiny = models.fsdp2()
    first, peers = adagc(tiny, True), [torch_peer(tiny), adagc_on_dtensors(tiny, True)]
    return Case([first, *peers, *other_kernels(first)])


def large_adagc(models, clips=False):
    workload = models.large()
    by_tensor = adagc(workload, clips)
    return Case([ours(workload, True), by_tensor, *other_kernels(by_tensor)], clips)


def then_step(contender, optimizer):
    def step(limit):
        norm = contender.clip(limit)
        optimizer.step()
        return norm

    return Contender(contender.name, step, contender.workload)


def still_optimizer(workload):
    """It does all of AdamW's work, and leaves the weights, and so the norm, as they are."""
    return torch.optim.AdamW(workload.parameters, lr=0.0, fused=True)


def whole_step(models, size):
    """Forward, backward, clip and fused AdamW."""
    workload = models.fsdp2() if size == "tiny" else models.large(tokens=models.tokens)
    contenders = [ours(workload, True), torch_peer(workload), clipper(workload)]
    contenders += [*titan_peers(workload), Contender("no clip", lambda limit: None, workload)]
    optimizer = still_optimizer(workload)
    return Case([then_step(each, optimizer) for each in contenders], whole_step=True)


def large_blame(models):
    """A whole step. Each contender has a model of its own, as `blame` puts hooks on it."""
    contenders = []
    for name, blame in (("GradClipper", False), ("blame=True", True)):
        workload = models.large(tokens=models.tokens)
        contenders.append(
            then_step(clipper(workload, name, blame=blame), still_optimizer(workload))
        )
    return Case(contenders, whole_step=True)


def large_step(models):
    """`GradClipper.step`, beside handing the coefficient to fused AdamW as `grad_scale`."""
    workload = models.large()
    optimizer = still_optimizer(workload)
    guard = fsdp_clip.GradClipper(workload.model, 1.0, **_groups())

    def step(limit):
        guard.max_norm = limit
        return guard.step(optimizer).total_norm

    def folded(limit):
        guard.max_norm = math.inf
        result = guard.clip_()
        optimizer.grad_scale = (result.total_norm / limit).clamp(min=1)
        optimizer.found_inf = result.skipped.float()
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf
        return result.total_norm

    named = {"GradClipper.step": step, "folded": folded}
    return Case([Contender(name, call, workload) for name, call in named.items()])


def many(models, as_module=False):
    sizes = {"2,000 tensors": 20, "20,000 tensors": 200}
    workloads = {name: models.scales(units, 100, 8) for name, units in sizes.items()}
    return Case([ours(each, as_module, name=name) for name, each in workloads.items()])


def one_shard(models):
    workload = models.scales(1, 1, 2**26 * models.world, torch.bfloat16)
    return Case([ours(workload, True, order, f"order {order}") for order in (2, 1, 3, math.inf)])


def with_tp(models, stages=1):
    mesh = models.mesh(pp=stages, dp=models.world // stages // 2, tp=2)
    model = models.layers(4)
    split_mlps(model, mesh["tp"])
    workload = models.fsdp2(model, mesh=mesh["dp"])
    if stages == 1:
        return Case([ours(workload), *titan_peers(workload)])
    contenders = [
        ours(workload, pp_mesh=mesh["pp"], process_group=dist.group.WORLD),
        ours(workload, name="without process_group", pp_mesh=mesh["pp"]),
        *titan_peers(workload, pp_mesh=mesh["pp"]),
    ]
    return Case(contenders, stages=stages)


def with_experts(models):
    mesh = models.mesh(edp=models.world // 2, ep=2)
    experts = fully_shard(
        Experts(mesh["ep"]), mesh=mesh["edp"], shard_placement_fn=lambda _: Shard(1)
    )
    model = models.layers(4)
    model[0].mlp.up = nn.Sequential(model[0].mlp.up, experts)
    workload = models.fsdp2(model)
    return Case([ours(workload), *titan_peers(workload)])


SPEED = {
    "tiny-list": tiny_list,
    "tiny-module": tiny_module,
    "tiny-spellings": tiny_spellings,
    "tiny-multiplied": functools.partial(multiplied, size="tiny"),
    "tiny-clipper": tiny_clipper,
    "tiny-fsdp1": tiny_fsdp1,
    "tiny-fsdp1-orig": functools.partial(tiny_fsdp1, use_orig_params=True),
    "plain-list": functools.partial(tiny_plain, as_module=False),
    "plain-module": functools.partial(tiny_plain, as_module=True),
    "real": real,
    "real-fsdp1": real_fsdp1,
    "tiny-idle": tiny_idle,
    "tiny-adagc": tiny_adagc,
    "tiny-training": functools.partial(whole_step, size="tiny"),
    "large": large,
    "large-clips": functools.partial(large, clips=True),
    "large-multiplied": functools.partial(multiplied, size="large"),
    "large-inf": functools.partial(large, order=math.inf),
    "large-bf16": functools.partial(large, dtype=torch.bfloat16),
    "large-adagc": large_adagc,
    "large-adagc-clips": functools.partial(large_adagc, clips=True),
    "large-step": large_step,
    "large-training": functools.partial(whole_step, size="large"),
    "large-blame": large_blame,
    "many": many,
    "many-module": functools.partial(many, as_module=True),
    "bf16-shard": one_shard,
}
if torch.__version__ < "2.7":  # its fully_shard cannot leave parameters alone
    del SPEED["real"]
# These need a multiple of four ranks.
LAYOUTS = {"tp": with_tp, "experts": with_experts, "pipeline": functools.partial(with_tp, stages=2)}
