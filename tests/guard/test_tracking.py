"""`track` and `explain`. test_layouts.py checks per-parameter norms on every layout."""

import math

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn

import fsdp_clip
from fsdp_clip import GradClipper

from ..support.layouts import build, mesh_of, shard, world_size
from ..support.models import Net, batch
from ..support.oracle import ORDERS, error_of, local, near, true_norm, with_grad
from ..support.watch import Watch


def _layers(device, name):
    job = build(name, device).backward()
    twin = job.twins[0]
    parts = {"embed": twin.embed, "head": twin.head, "layers.0": twin.layers[0]}
    parts |= {"layers.1": twin.layers[1], "gain": nn.ParameterList([twin.gain])}
    for order in ORDERS:
        expected = {k: true_norm([p.grad for p in v.parameters()], order) for k, v in parts.items()}
        clipper = GradClipper(
            torch.compile(job.model, backend="eager"), math.inf, order, track="layers"
        )
        assert {k: v.item() for k, v in clipper.clip_().norms.items()} == near(expected)

    clipper = GradClipper(job.model, 0.1, track=lambda name: "biases" if "bias" in name else None)
    metrics = clipper.clip_().metrics()
    biases = true_norm(param.grad for name, param in twin.named_parameters() if "bias" in name)
    assert (metrics["grad_norm"], metrics["grad_norm/biases"]) == near((job.true_norm(), biases))
    assert len(metrics) == 9


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1-full_shard", "ddp"])
def test_layers_and_labels_of_ones_own(ranks, name):
    ranks(2, _layers, name)


def _stages_with_their_own_layers(device):
    rank = dist.get_rank()
    layers = {str(index): nn.Linear(1, 1, device=device) for index in ([10], [], [2, 9])[rank]}
    model = nn.ModuleDict({"layers": nn.ModuleDict(layers)})
    clipper = GradClipper(model, 1.0, 1, pp_mesh=dist.group.WORLD, track="layers")
    for name, param in model.named_parameters():
        param.grad = torch.full_like(param, float(name.split(".")[1]))
    norms = [(label, norm.item()) for label, norm in clipper.clip_().norms.items()]
    if rank == 2:
        layers["9"].bias.grad.fill_(math.nan)
    unnamed = GradClipper(list(model.parameters()), 1.0, pp_mesh=dist.group.WORLD)
    return norms, clipper.explain().nonfinite, unnamed.explain().nonfinite


def test_every_stage_gets_every_label(ranks):
    norms = [("layers.2", 4), ("layers.9", 18), ("layers.10", 20)]
    expected = norms, ["layers.9.bias"], ["stage2.parameters[3]"]
    assert ranks(3, _stages_with_their_own_layers) == [expected] * 3


def _built_on_meta(device):
    with torch.device("meta"):
        net = shard(Net(), mesh_of(device, dp=2))
    clipper = GradClipper(net, 1.0, 1, track="layers")
    for param in net.to_empty(device=device).parameters():
        param.grad = torch.ones_like(param)
    assert clipper.clip_().norms["head"] == 77

    expert = nn.Linear(1, 1, device=device)
    clipper = GradClipper(expert, 1.0, track="layers")
    fsdp_clip.mark_sharded(expert, dist.group.WORLD)
    return error_of(RuntimeError, clipper.clip_)


def test_labels_survive_to_empty_but_not_new_peers(ranks):
    assert "gained a mark over ranks [0, 1]" in ranks(2, _built_on_meta)[0]


def test_a_new_parameter_is_followed_if_its_label_is_known():
    net = Net()
    net.head.requires_grad_(False)
    by_layer, by_name = (GradClipper(net, math.inf, track=t) for t in ("layers", "parameters"))
    net(batch(0, 0)).backward()
    assert by_layer.clip_().norms["head"] == 0
    net.head.adapter = with_grad(torch.tensor([3.0, 4.0]))
    assert by_layer.clip_().norms["head"] == 5
    assert_expected_inline(
        error_of(RuntimeError, by_name.clip_),
        """The model has gained 'head.adapter' since this GradClipper agreed on its labels with the other ranks. Build a new one on every rank, and carry the state over with state_dict() and load_state_dict().""",
    )


def test_orders_of_zero_and_below_can_be_tracked_unsharded():
    layer = nn.Linear(2, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0, -2.0]]), torch.tensor([5.0])
    metrics = GradClipper(layer, math.inf, -math.inf, track="parameters").clip_().metrics()
    assert [metrics[f"grad_norm{key}"] for key in ("", "/weight", "/bias")] == [2, 2, 5]


def _explained(device):
    job = build("fsdp2", device).backward()
    clipper = GradClipper(job.model, 1.0)
    for index, param in enumerate(job.model.parameters()):
        param.grad.fill_(index / 16)
    local(job.model.layers[1].up.weight.grad).mul_(40)
    unclipped = clipper.explain(3)
    assert clipper.clip_().clipped
    spike = clipper.explain(3)
    assert dict(spike.largest) == near(dict(unclipped.largest)) and spike.nonfinite == []

    job.backward(1)
    largest = max(true_norm([param.grad]) for param in job.twin.parameters())
    assert clipper.explain(1).largest[0][1] == near(largest)  # not the last step's gradients
    for index, param in enumerate(job.model.parameters()):
        param.grad.fill_(index / 16)
    if dist.get_rank() == 1:
        local(job.model.embed.weight.grad)[0, 0] = math.nan
        local(job.model.head.bias.grad)[0] = math.inf
    assert clipper.clip_().skipped
    broken = clipper.explain(2)
    assert broken.nonfinite == ["embed.weight", "head.bias"]
    return f"{spike}\n\n{broken}"


def test_explain_names_the_source(ranks):
    (tables,) = set(ranks(2, _explained))
    assert_expected_inline(
        tables,
        """\
Gradient norm 173.5, before it was clipped to 1
parameter                   norm   share
layers.1.up.weight         173.2   99.6%
head.weight                7.109    0.2%
layers.1.down.weight       5.196    0.1%
(13 more)                           0.1%

Gradient norm nan: 2 of 16 parameters not finite
parameter                   norm   share
head.bias                    inf  <- probably began here
embed.weight                 nan
head.weight                7.109   42.3%
layers.1.down.weight       5.196   22.6%
(12 more)                          35.1%""",
    )


def test_explain_keeps_the_parameters_of_two_modules_apart():
    a, b = (nn.Sequential(nn.Linear(1, 1, bias=False)) for _ in range(2))
    a[0].weight.grad, b[0].weight.grad = torch.tensor([[3.0]]), torch.tensor([[4.0]])
    clipper = GradClipper([a, b], math.inf, track="parameters")
    assert clipper.explain().largest == [
        ("parameters[1].0.weight", 4),
        ("parameters[0].0.weight", 3),
    ]
    assert clipper.clip_().norms["0.weight"] == 5


def _tied_under_two_names(device):
    name, stages = ("embed", "head")[dist.get_rank()], dist.group.WORLD
    model = nn.ParameterDict({name: with_grad(torch.tensor([3.0, 4.0], device=device))})
    fsdp_clip.mark_tied(model, stages)
    clipper = GradClipper(model, math.inf, pp_mesh=stages, track="parameters")
    result = clipper.clip_()
    assert [result.total_norm, result.norms["embed"], result.norms["head"]] == [5, 5, 5]
    assert dict(clipper.explain().largest) == near({"embed": 5, "head": 5})


def test_a_weight_tied_under_two_names_has_its_whole_norm_under_each(ranks):
    ranks(2, _tied_under_two_names)


@pytest.mark.parametrize("in_place", [False, True])
def test_explain_does_not_take_new_gradients_for_the_clipped_ones(in_place):
    param = with_grad(torch.tensor([100.0], dtype=torch.bfloat16))
    clipper = GradClipper(param, 1.0)
    clipper.clip_()
    assert clipper.explain().largest[0][1] == near(100, 1e-2)
    new = torch.tensor([1.008], dtype=torch.bfloat16)
    param.grad = param.grad.copy_(new) if in_place else new
    assert clipper.explain().largest[0][1] == near(1.008, 1e-2)


def _weights(device, name):
    job = build(name, device).backward()
    clipper = GradClipper(job.model, 0.1, track="layers", track_weights=True, **job.options)
    untracked = GradClipper(job.model, None, **job.options)
    with Watch() as plain:
        untracked.clip_()
    if name != "ddp":
        with torch.no_grad():
            job.loss(1)  # after which FSDP shows the gathered weights
    with Watch() as watch:
        metrics = clipper.clip_().metrics()
    assert watch.collectives == plain.collectives
    assert metrics["weight_norm"] == near(true_norm(job.twin.parameters()))
    heads = [param for twin in job.twins for param in twin.head.parameters()]
    assert metrics["weight_norm/head"] == near(true_norm(heads))
    assert metrics["grad_norm"] == near(job.true_norm())


@pytest.mark.parametrize(
    "name",
    ["fsdp2-tp", "fsdp1-shard_grad_op", "fsdp1-full_shard-orig", "ddp", "pipeline-fsdp2-tied"],
)
def test_the_weights_norms_come_in_the_same_all_reduce(ranks, name):
    ranks(world_size(name), _weights, name)
