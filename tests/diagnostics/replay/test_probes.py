"""Which module a fault that repeats is traced to, in one process."""

import copy
import dataclasses
import functools
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fsdp_clip import GradClipper

from ...support.harness import run_ranks
from ...support.models import Net, batch
from ...support.old_torch import HAS_TORCHSCRIPT
from ...support.training import bits
from .jobs import TimesInBackward, place_of, traces_of

NAN = torch.tensor(math.nan)


def traced(model, closure, **options):
    """The incident of a step whose fault repeats."""
    parts = model if isinstance(model, list) else [model]
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters())
    (incident,) = GradClipper(model, 1.0, **options).step(optimizer, closure=closure).incidents
    assert incident.replay == "repeated"
    return incident


class Lambda(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def _times(factor):
    return lambda module, args, output: output * factor


def _hook_the_gradient(module, args, output):
    output.register_hook(lambda gradient: gradient * math.nan)


def _spoil_inputs_gradient(module, to_inputs, of_outputs):
    return (to_inputs[0] * math.nan,)


PLANTS = {
    "output": ("forward", lambda m: m.register_forward_hook(_times(math.nan))),
    "infinite output": ("forward", lambda m: m.register_forward_hook(_times(math.inf))),
    "input": ("forward", lambda m: m.register_forward_pre_hook(lambda _, a: a[0] * math.nan)),
    "weight": ("forward", lambda m: m.weight.detach().view(-1)[:1].fill_(math.nan)),
    "function": (
        "backward",
        lambda m: m.register_forward_hook(lambda _, a, out: TimesInBackward.apply(out, NAN)),
    ),
    "output's hook": ("backward", lambda m: m.register_forward_hook(_hook_the_gradient)),
    "module's hook": ("backward", lambda m: m.register_full_backward_hook(_spoil_inputs_gradient)),
    "weight's hook": ("backward", lambda m: m.weight.register_hook(lambda g: g * -math.inf)),
}


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize("name", ["layers.0.norm", "layers.1.up", "layers.1.down", "head"])
def test_however_a_fault_is_planted(device, name, plant):
    model, (phase, put_into) = Net().to(device), PLANTS[plant]
    put_into(model.get_submodule(name))
    incident = traced(model, lambda: model(batch(0, 0).to(device)).backward())
    assert place_of(incident) == (name, phase, 0, [0])


@pytest.mark.parametrize("name", ["0", "2"])
def test_the_first_and_the_last_layers_backward(name):
    """The first has no input with a gradient. The last one's output is the model's too."""
    model = nn.Sequential(nn.Embedding(4, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))
    model[int(name)].register_forward_hook(_hook_the_gradient)
    nn.init.ones_(model[0].weight)
    incident = traced(model, lambda: model(torch.arange(4)).sum().backward())
    assert place_of(incident)[:2] == (name, "backward")


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_of_several_readers_of_a_tensor(name):
    layers = {each: nn.Linear(2, 2) for each in ("first", "q", "k", "v")}
    model = Lambda(lambda m, x: (m.q(h := m.first(x)) * m.k(h) + m.v(h)).sum(), **layers)
    layers[name].register_full_backward_hook(_spoil_inputs_gradient)
    assert place_of(traced(model, lambda: model(torch.ones(2)).backward()))[0] == name


@pytest.mark.parametrize(
    ("phase", "code"),
    [("forward", lambda x: (x - x - 1).sqrt()), ("backward", lambda x: (x - x).sqrt())],
)
def test_a_modules_own_code_between_its_children(phase, code):
    block = Lambda(lambda m, x: m.b(code(m.a(x))), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    model = nn.Sequential(nn.Linear(2, 2), block, nn.Linear(2, 2))
    closure = lambda: model(torch.ones(2)).sum().backward()  # noqa: E731
    assert place_of(traced(model, closure))[:2] == ("1", phase)
    incident = traced(block, closure)
    assert place_of(incident)[:2] == ("", phase) and "of the model itself" in str(incident)


def test_a_nan_that_a_modules_own_backward_masks_is_no_fault():
    safe_root = Lambda(lambda m, x: (x - 9).relu().sqrt() + x)  # 0 * inf, and then dropped
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), safe_root)
    model[0].register_forward_hook(_hook_the_gradient)
    assert place_of(traced(model, lambda: model(torch.ones(2)).sum().backward()))[0] == "0"


def test_a_fault_outside_the_model_blames_no_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    def closure(data, weight):
        for index in range(3):
            loss = model(torch.full((2,), data if index == 1 else 1.0)).sum()
            (loss * (weight if index == 2 else 1)).backward()

    for data in (math.nan, -math.inf):
        incident = traced(model, functools.partial(closure, data, 1))
        assert place_of(incident) == (None, None, 1, [0])
        assert "The input of the model was already not finite" in str(incident)
    incident = traced(model, functools.partial(closure, 1.0, math.nan))
    assert place_of(incident) == (None, None, 2, [0]) and "from the loss" in str(incident)


def _masking_model():
    def forward(m, x):
        mask = m.mask(x)
        scores = m.attend(m.embed(x), mask=mask)
        return m.loss(m.hide(m.head(scores)), torch.zeros(3, dtype=torch.int64))

    return Lambda(
        forward,
        mask=Lambda(lambda m, x: torch.full((3, 3), -math.inf).triu(1)),
        embed=nn.Linear(3, 3),
        attend=Lambda(lambda m, x, mask: m.softmax(x + mask), softmax=nn.Softmax(-1)),
        head=nn.Linear(3, 3),
        hide=Lambda(lambda m, x: x.masked_fill(torch.arange(3) == 2, -math.inf)),
        loss=nn.CrossEntropyLoss(torch.ones(3)),
    )


@pytest.mark.parametrize("plant", ["output", "function"])
@pytest.mark.parametrize("name", ["attend.softmax", "attend", "head", "loss"])
def test_masks_are_no_fault(name, plant):
    model, (phase, put_into) = _masking_model(), PLANTS[plant]
    put_into(model.get_submodule(name))
    incident = traced(model, lambda: model(torch.ones(3, 3)).backward())
    assert place_of(incident)[:2] == (name, phase)


def test_a_minus_inf_that_is_no_mask():
    logarithm = Lambda(lambda m, x: (x * 0).abs().log())
    model = nn.Sequential(nn.Linear(2, 2), logarithm, nn.Dropout(0.0), nn.LayerNorm(2))
    closure = lambda: model(torch.ones(2)).sum().backward()  # noqa: E731
    assert place_of(traced(model, closure))[:2] == ("1", "forward")

    model = nn.Sequential(nn.Linear(2, 2), nn.SiLU())
    model[0].bias.detach().fill_(-math.inf)
    assert place_of(traced(model, closure))[:2] == ("0", "forward")


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    "form",
    [
        lambda x: Box({"nested": [x]}),
        lambda x: (None, torch.empty(0), torch.arange(2), x.bfloat16()),
        lambda x: torch.complex(x.detach(), x).conj(),
        lambda x: x.to_sparse(),
    ],
)
def test_tensors_in_any_form(form):
    inner = Lambda(lambda m, x: form(x * math.nan))
    model = Lambda(lambda m, x: m.inner(h := m.layer(x)) is None or h * NAN, layer=nn.Linear(2, 2))
    model.inner = inner
    assert place_of(traced(model, lambda: model(torch.ones(2)).sum().backward()))[0] == "inner"


def test_modules_that_take_no_hooks_or_run_under_vmap():
    mapped = Lambda(lambda m, x: torch.vmap(m.layer)(x), layer=nn.Linear(2, 2))
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(
        mapped, torch.jit.trace(norm, torch.ones(3, 2)) if HAS_TORCHSCRIPT else norm
    )
    closure = lambda: model(torch.ones(3, 2)).sum().backward()  # noqa: E731
    for name, layer in (("1", model[1]), ("0", mapped.layer)):
        layer.bias.detach().fill_(math.nan)
        layer.weight.detach().fill_(math.nan)
        assert place_of(traced(model, closure))[0] == name


def _model_then_parts(model, x):
    hidden = model(x)
    return sum(model.head(chunk).sum() for chunk in hidden.chunk(2))


LOOPS = {
    "the model": lambda model, x: model(x).sum(),
    "its forward": lambda model, x: model.forward(x).sum(),
    "then its parts": _model_then_parts,
    "checkpointed": lambda model, x: checkpoint(model, x, use_reentrant=False).sum(),
    "reentrant": lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True).sum(),
}


@pytest.mark.parametrize("plant", ["output", "function"])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("one_backward", [False, True])
def test_micro_batches_count_the_models_forwards(loop, plant, one_backward):
    def third_only(module, args, output):
        factor = NAN if args[0].flatten()[0] == 2 else torch.tensor(1.0)
        return output * factor if plant == "output" else TimesInBackward.apply(output, factor)

    model = Lambda(lambda m, x: m.body(x), body=nn.Linear(2, 2), head=nn.Linear(2, 1))
    model.body.register_forward_hook(third_only)

    def closure():
        losses = (LOOPS[loop](model, torch.full((4, 2), float(index))) for index in range(4))
        for loss in [sum(losses)] if one_backward and loop != "reentrant" else losses:
            loss.backward()

    # All micro-batches share the weights' casts. An older torch loses a reentrant one's gradient.
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=loop != "reentrant"):
        assert place_of(traced(model, closure))[:3] == ("body", PLANTS[plant][0], 2)


def test_several_modules_with_the_same_names():
    first, second = (nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2))
    PLANTS["output"][1](second[0])
    incident = traced([first, second], lambda: second(first(torch.ones(2))).sum().backward())
    assert place_of(incident)[:3] == ("parameters[1].0", "forward", 0)


def test_a_models_parameters_lead_to_it_and_a_bare_list_says_what_it_lacks():
    model = Net()
    PLANTS["output"][1](model.head)
    optimizer, closure = torch.optim.SGD(model.parameters()), lambda: model(batch(0, 0)).backward()
    for given, name in ((model.parameters(), "head"), (list(model.parameters()), None)):
        (incident,) = GradClipper(given, 1.0).step(optimizer, closure=closure).incidents
        assert (incident.replay, incident.explanation.first_module) == ("repeated", name)
        assert ("bare tensors" in str(incident)) == (name is None)


def _glitching(function):
    """A closure whose loss is NaN in its first call."""
    calls = []

    def closure():
        calls.append(None)
        loss = function()
        (loss * (math.nan if len(calls) == 1 else 1)).backward()
        return loss

    return closure


def _beside_plain_torch(model, loss_of, twin=None):
    twin = twin or copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, twin))
    torch.manual_seed(1)
    loss_of(twin).backward()
    theirs.step()
    torch.manual_seed(1)
    result = GradClipper(model, math.inf).step(ours, closure=_glitching(lambda: loss_of(model)))
    assert [each.replay for each in result.incidents] == ["vanished"]
    assert bits(model, ours) == bits(twin, theirs)


def test_selective_checkpointing_does_not_notice_the_probes():
    def save_everything():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def loss_of(model):
        options = {"use_reentrant": False, "context_fn": save_everything}
        return checkpoint(model, torch.ones(3, 2), **options).sum()

    stacking = Lambda(lambda m, x: torch.stack([x, x.sin()]).cos())
    _beside_plain_torch(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), stacking), loss_of)


def test_a_forward_in_inference_mode_before_the_real_one():
    def loss_of(model):
        with torch.inference_mode():
            model(batch(1, 0))
        return model(batch(0, 0))

    _beside_plain_torch(Net(), loss_of)


def test_a_view_that_is_written_to_without_autograd():
    def loss_of(model):
        hidden = model[0](torch.ones(3, 2))
        with torch.no_grad():
            model[1](hidden[0])
        return hidden.sum()

    _beside_plain_torch(nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True)), loss_of)


def test_the_probes_keep_no_activation_alive():
    model, outputs, alive = Net(), [], []
    for layer in model.layers:
        layer.register_forward_hook(
            lambda _, a, x: outputs.append(weakref.ref(x.untyped_storage()))
        )
    PLANTS["output"][1](model.head)

    def closure():
        model(batch(1, 0))  # whose graph is dropped without a backward
        loss = model(batch(0, 0))
        loss.backward()
        alive.append(sum(ref() is not None for ref in outputs))
        return loss

    gc.disable()
    try:
        traced(model, closure)
    finally:
        gc.enable()
    assert alive == [0, 0] and len(outputs) == 8


def test_no_probe_stays_on_the_graph_of_the_loss():
    model = Net()
    result = GradClipper(model, 1.0).step([], closure=_glitching(lambda: model(batch(0, 0))))
    nodes = [result.loss.grad_fn]
    for node in nodes:
        assert not node.metadata
        nodes += [following for following, _ in node.next_functions if following]
    assert len(nodes) > 20 and not result.loss._backward_hooks


def _compiled(_, how):
    """`up` has a hook, as under tensor parallelism, so compiled code would notice a probe on it."""
    model, runs = Net(), []
    model.layers[0].up.register_forward_hook(_times(1.0))

    def backend(graph, inputs):
        return lambda *args: runs.append(None) or graph(*args)

    call = model
    if how == "model":
        call = model = torch.compile(model, backend=backend, fullgraph=True)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    elif how == "in place":
        model.compile(backend=backend, fullgraph=True)
    elif how == "function":
        call = torch.compile(lambda tokens: model(tokens), backend=backend, fullgraph=True)
    tokens = batch(0, 0)

    def closure():
        call(tokens).backward()

    closure = torch.compile(closure, backend=backend) if how == "closure" else closure
    closure()
    graphs, traces = counters["stats"]["unique_graphs"], traces_of(model)
    next(model.parameters()).detach().fill_(math.nan)
    incident = traced(model, closure)
    compiled_runs = len(runs)
    closure()
    assert (counters["stats"]["unique_graphs"], traces_of(model)) == (graphs, traces)
    assert len(runs) == compiled_runs + 1
    return incident.explanation.first_module, compiled_runs


@pytest.mark.slow
@pytest.mark.parametrize("how", ["model", "forward", "in place", "closure", "function"])
def test_nothing_is_compiled_anew(how):
    ((name, compiled_runs),) = run_ranks(1, _compiled, how, backend=None)
    if how == "function":  # nothing marks its modules, and the compiler may notice their probes
        assert (name, compiled_runs) in (("", 2), (None, 3))
    else:
        assert (name, compiled_runs) == (None if how == "closure" else "", 3)


def _inductor(device):
    """Its dropout draws other numbers than the eager one, so the second run must stay compiled."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        block = Lambda(lambda m, x: m.drop(m.layer(x)), layer=nn.Linear(8, 8), drop=nn.Dropout())
        models.append(nn.Sequential(torch.compile(block), nn.Linear(8, 1)).to(device))
    data = torch.ones(4, 8, device=device)
    _beside_plain_torch(models[0], lambda model: model(data).sum(), models[1])


@pytest.mark.slow
def test_dropout_under_inductor(ranks):
    ranks(1, _inductor, deadline=300)
