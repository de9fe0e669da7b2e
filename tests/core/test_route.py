"""Random layouts against their twin, and the ranks' agreement on a route."""

import functools
import itertools
import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fsdp_clip

from ..support.harness import run_ranks
from ..support.layouts import mesh_of
from ..support.oracle import ORDERS, assert_clipped, near, snapshot, true_norm
from ..support.watch import Watch

DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _place(whole, mesh, placements):
    """A DTensor for `whole`, cut by hand so that nothing is sent and nothing rounds."""
    part = whole
    for axis, placement in enumerate(placements):
        size, index = mesh.size(axis), mesh.get_local_rank(axis)
        if placement.is_shard():
            chunks = part.chunk(size, placement.dim)
            part = chunks[index] if index < len(chunks) else part.narrow(placement.dim, 0, 0)
        elif placement.is_partial():
            part = part * (torch.arange(part.numel()).view(part.shape) % size == index)
    part = part.to(mesh.device_type, copy=True)
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


def _draw_parameter(draw, meshes, device, mine):
    """One parameter of some stage: this rank's, if `mine`, and its unsharded gradients."""
    mesh = draw.choice(meshes)
    roles = {name: draw.choice(["mesh", "mesh", "mark", None]) for name in mesh.mesh_dim_names[1:]}
    on_mesh, marked = ([n for n, role in roles.items() if role == r] for r in ("mesh", "mark"))
    own = [draw.choice([Shard(0), Shard(1), Replicate()]) for _ in on_mesh]
    moved = draw.random() < 0.2
    placed = [draw.choice([Shard(0), Replicate(), Partial()]) for _ in on_mesh] if moved else own
    shape, dtype = (draw.randint(1, 5), draw.randint(1, 5)), draw.choice(DTYPES)
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    wholes = {
        position: torch.randn(shape, generator=generator).to(dtype)
        for position in itertools.product(*(range(mesh[name].size()) for name in marked))
        if moved or draw.random() < 0.8
    }
    if not mine:
        return None, list(wholes.values())
    zeros = torch.zeros(shape, dtype=dtype)
    whole = wholes.get(tuple(mesh.get_local_rank(name) for name in marked))
    if on_mesh:
        param = nn.Parameter(_place(zeros, mesh[tuple(on_mesh)], own))
        param.grad = None if whole is None else _place(whole, mesh[tuple(on_mesh)], placed)
    else:
        param = nn.Parameter(zeros.to(device))
        param.grad = None if whole is None else whole.to(device, copy=True)
    for name in marked:
        fsdp_clip.mark_sharded(param, mesh[name])
    return param, list(wholes.values())


def _random_layouts(device, depth, cases):
    warnings.filterwarnings("ignore", "No gradient")
    shapes = {1: [(8,), (2, 4), (4, 2), (2, 2, 2)], 2: [(4,), (2, 2)], 4: [(2,)]}[depth]
    meshes = [
        mesh_of(device, pp=depth, **{f"m{m}a{a}": size for a, size in enumerate(shape)})
        for m, shape in enumerate(shapes)
    ]
    stage, stages = meshes[0].get_local_rank("pp"), meshes[0]["pp"]
    counts = set()
    for seed in range(cases):
        draw = random.Random(seed)
        params, wholes = [], []
        for index in range(depth):
            for _ in range(draw.randint(depth == 1, 4)):
                param, grads = _draw_parameter(draw, meshes, device, index == stage)
                params += [param] if index == stage else []
                wholes += grads
        if is_tied := depth > 1 and draw.random() < 0.4:
            param, grads = _draw_parameter(draw, meshes, device, True)
            fsdp_clip.mark_tied(param, stages)
            params, wholes = [*params, param], wholes + grads
        order, max_norm = draw.choice(ORDERS), draw.choice([0.3, 100.0])
        options = {"pp_mesh": stages} if depth > 1 else {}
        if draw.random() < 0.3:
            options["process_group"] = dist.group.WORLD
        expected, before = true_norm(wholes, order), snapshot(params)

        if seed % 4 == 0:
            report = fsdp_clip.validate(params, order, **options)
            assert report.ok == bool(wholes), (seed, report)  # never ok without a gradient
            assert report.reference_norm == near(expected), (seed, report)
        if seed % 4 == 1:
            # Under two names, a tied weight would count in full under each.
            own, shared = (params[:-1], params[-1:]) if is_tied else (params, [])
            parts = {f"stage{stage}": nn.ParameterList(own), "tied": nn.ParameterList(shared)}
            stage_model = nn.ModuleDict(parts)
            build = functools.partial(fsdp_clip.GradClipper, stage_model, None, order)
            try:
                result = build(track="parameters", **options).clip_()
            except ValueError as error:  # on every rank, or the cure would hang
                assert "decision to skip would reach only" in str(error), seed
                whole = options | {"process_group": dist.group.WORLD}
                result = build(track="parameters", **whole).clip_()
            parts = list(result.norms.values())
            assert true_norm(parts, order) == near(expected), seed
        with Watch() as watch:
            norm = fsdp_clip.clip_grad_norm_(params, max_norm, order, **options)
        assert norm.item() == near(expected), seed
        assert_clipped(before, expected, max_norm)
        grads = [param.grad for param in params if isinstance(param.grad, DTensor)]
        if "process_group" in options and all(Partial() not in g.placements for g in grads):
            assert len(watch.collectives) == 1, seed
        counts.add(len(watch.collectives))
    return counts


@pytest.mark.parametrize(("depth", "cases"), [(1, 30), (2, 16), (4, 8)])
@pytest.mark.slow
def test_random_layouts_on_eight_ranks(ranks, depth, cases):
    assert {1, 2} <= ranks(8, _random_layouts, depth, cases, deadline=240)[0]


def _ones_on(mesh):
    param = nn.Parameter(_place(torch.ones(12, 12), mesh, [Shard(i) for i in range(mesh.ndim)]))
    param.grad = param.detach()
    return param


def _no_common_group(device):
    mesh = mesh_of(device, a=2, b=2, c=2)
    summaries = []
    for axes in (["a", "b"], [("a", "b"), "b"], [("a", "b"), ("a", "c")]):
        # Slices name only their own ranks, so no one group holds these.
        params = [_ones_on(mesh[names]) for names in axes]
        for order, expected in ((1, 288), (math.inf, 1)):
            with Watch() as watch:
                given = params[::-1] if dist.get_rank() % 3 else params
                assert fsdp_clip.clip_grad_norm_(given, math.inf, order) == expected
        summaries.append(watch.summary())
    return "\n".join(summaries)


def test_axes_that_no_group_covers_take_one_all_reduce_each():
    assert_expected_inline(
        run_ranks(8, _no_common_group)[0],
        """\
allreduce[0, 4], allreduce[0, 2]
allreduce[0, 4], allreduce[0, 2]
allreduce[0, 4], allreduce[0, 2], allreduce[0, 1]""",
    )


def _misaligned_meshes(device):
    lines = [mesh_of(device, a=3, b=2, c=2)["b"], mesh_of(device, d=2, e=6)["e"]]
    return fsdp_clip.clip_grad_norm_([_ones_on(line) for line in lines], math.inf, 1).item()


def test_an_axis_that_nests_on_some_ranks_only():
    assert run_ranks(12, _misaligned_meshes, deadline=60) == [288] * 12


def _permuted_mesh(device):
    mesh = DeviceMesh("cpu", [[0, 3], [1, 2]], mesh_dim_names=("a", "b"))
    params = [_ones_on(mesh["a"]), _ones_on(mesh["b"])]
    return [
        fsdp_clip.clip_grad_norm_(given, math.inf, 1).item()
        for given in (params, [*params, _ones_on(mesh)])
    ]


def test_a_mesh_whose_ranks_are_out_of_order():
    assert run_ranks(4, _permuted_mesh) == [[288, 432]] * 4


def _beside_a_fake_group(device):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    mesh = mesh_of(device, job=2, a=2, b=2)
    mesh["a", "b"]._flatten("batch", backend_override="fake")
    return fsdp_clip.clip_grad_norm_(_ones_on(mesh["a", "b"]), math.inf, 1).item()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="meshes cannot override their backend")
def test_a_group_that_only_pretends_to_reduce_is_passed_over():
    assert run_ranks(8, _beside_a_fake_group) == [144] * 8
