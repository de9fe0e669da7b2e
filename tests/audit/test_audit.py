"""The audit's verdicts, from Python. test_matrix.py has whole scripts."""

import copy
import gc
import math
import re
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.nn import utils
from torch.nn.parallel import DistributedDataParallel as DDP

from ..integrations.training import act_like_torchrun
from ..support.harness import run_ranks
from ..support.layouts import build, mesh_of, world_size, wrap
from ..support.models import Net, average_gradients, batch
from ..support.oracle import near, true_norm, with_grad
from .auditing import audited, be_impatient
from .matrix import by_mesh


def true_norms(output):
    return [float(re.search(r"true norm is ([\d.e+-]*\d)", each)[1]) for each in output.reports]


def trained(model=None, seed=0):
    torch.manual_seed(seed)
    model = model or nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    model(torch.randn(2, 4)).square().sum().backward()
    return model


def _against_the_twin(device, name):
    job = build(name, device)
    for order in (1.0, 2.0, math.inf):
        for error, verdict in [(1.0, "ok"), (0.97, "wrong"), (1.03, "wrong")]:
            expected = job.backward().true_norm(order)
            with audited() as output:
                utils.get_total_norm([torch.ones(1)], order)
                norm = torch.tensor(error * expected, device=device)
                for params in by_mesh(job.model.parameters()):
                    utils.clip_grads_with_norm_(params, math.inf, norm)
            if verdict == "wrong" and "pipeline" in name:  # other weights may be another model's
                assert output.verdicts in (["wrong"], ["unsure"]), output
            else:
                assert output.verdicts == [verdict], output
                assert true_norms(output) == near([expected]), output


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "hsdp",
        "fsdp2-tp-some-layers",
        "fsdp1-full_shard",
        "fsdp1-full_shard-orig",
        "fsdp1-hybrid_shard",
        "pipeline-fsdp2",
    ],
)
@pytest.mark.slow
def test_the_true_norm_is_the_twins_in_every_order(ranks, name):
    ranks(world_size(name), _against_the_twin, name)


def _terms_of_a_dtensors_norm(device):
    job = build("hsdp", device)
    for order in (1.0, 3.0, math.inf):
        job.backward()
        with audited() as output:
            utils.clip_grad_norm_(job.model.layers.parameters(), 0.1, order)
        expected = true_norm(grads_of(job.twins[0].layers), order)
        assert output.verdicts == ["ok"] and true_norms(output) == near([expected])


def test_a_norm_that_is_not_yet_reduced_is_read_whole(ranks):
    ranks(4, _terms_of_a_dtensors_norm)


def _experts_by_hand(device, depth):
    model, rank = Net(depth=depth, experts=1).to(device), dist.get_rank()
    model.experts.weight.data += rank
    model(batch(0, rank).to(device), 0).backward()
    shared = [param for param in model.parameters() if param is not model.experts.weight]

    outputs = []

    def verdict(square_of):
        experts = model.experts.weight.grad.square().sum()
        dense = utils.get_total_norm([param.grad for param in shared]) ** 2
        with audited() as output:
            utils.clip_grads_with_norm_(model.parameters(), 1e9, square_of(dense, experts).sqrt())
        outputs.append(output)
        return output.verdicts

    def summed(value):
        dist.all_reduce(value)
        return value

    assert verdict(lambda dense, experts: summed(dense + experts)) == ["ok"]
    assert "hold some equal weights with other gradients" in outputs[0].text
    average_gradients(shared)
    model.experts.weight.grad *= 10
    assert verdict(lambda dense, experts: dense + summed(experts)) == ["ok"]
    assert verdict(lambda dense, experts: dense + experts) == ["unsure"]
    assert verdict(lambda dense, experts: summed(dense + experts)) == ["unsure"]


@pytest.mark.parametrize("depth", [2, 12])  # the second has too many parameters to tell of each
def test_shared_layers_beside_experts_count_once(ranks, depth):
    ranks(2, _experts_by_hand, depth)


def _replicas(device):
    model = trained(nn.Linear(4, 64)).to(device)

    def verdicts(params):
        with audited() as output:
            utils.clip_grad_norm_(params, 1e9)
        return output.verdicts

    noise = 1 + 1e-4 * dist.get_rank() * torch.randn_like(model.weight)  # of a kernel's own order
    model.weight.grad *= noise
    assert verdicts(model.parameters()) == ["ok"]
    model.bias.grad *= 1e-3 * (-1) ** dist.get_rank()  # no norm would show that
    assert verdicts(model.parameters()) == ["wrong"]

    mesh = mesh_of(device, tp=2)
    param = nn.Parameter(distribute_tensor(torch.ones(3, device=device), mesh, [Replicate()]))
    param.grad = torch.ones_like(param)
    param.to_local().data += dist.get_rank()
    assert verdicts([param]) == ["unsure"]


def test_replicas_may_differ_by_noise_and_by_nothing_else(ranks):
    ranks(2, _replicas)


def _different_lists(device):
    job = build("fsdp2", device).backward()
    params, bias = list(job.model.parameters()), job.model.head.bias
    bias.grad.zero_()  # so that the norm is right with it and without it
    job.twins[0].head.bias.grad.zero_()
    given = [param for param in params if param is not bias or dist.get_rank() == 0]
    norm = torch.tensor(job.true_norm(), device=device)
    with audited() as output:
        utils.clip_grads_with_norm_(given, 1e9, norm)
    assert output.verdicts == ["unsure"] and "other gradients on one mesh" in output.text


def test_a_right_norm_is_not_ok_if_the_ranks_of_a_mesh_pass_different_lists(ranks):
    ranks(2, _different_lists)


def _stages_that_start_alike(device):
    model = nn.Linear(4, 8).to(device)
    model(torch.full((1, 4), 1.0 + dist.get_rank(), device=device)).sum().backward()
    with audited() as output:
        for _ in range(2):  # at first, the gradients of the biases are equal
            norm = utils.get_total_norm([param.grad for param in model.parameters()]) ** 2
            dist.all_reduce(norm)
            utils.clip_grads_with_norm_(model.parameters(), 1e9, norm.sqrt())
            model.bias.grad += dist.get_rank()
    assert output.verdicts == ["unsure"] * 2 and "start alike" in output.reports[1]


def test_equal_weights_that_the_norm_counts_twice_are_neither_ok_nor_wrong(ranks):
    ranks(2, _stages_that_start_alike)


def _partial(device):
    be_impatient()
    mesh, rank = mesh_of(device, tp=2), dist.get_rank()
    param = nn.Parameter(distribute_tensor(torch.ones(2, device=device), mesh, [Replicate()]))
    term = torch.tensor([[4.0, 1.0], [-1.0, 3.0]], device=device)[rank]
    param.grad = DTensor.from_local(term, mesh, [Partial()])
    with audited() as output:
        utils.clip_grads_with_norm_([param], 1e9, torch.tensor(5.0, device=device))
    assert output.verdicts == ["ok"] and true_norms(output) == [5]
    if torch.__version__ < "2.13":  # torch 2.6 sums them itself, so one rank alone would hang there
        return
    with audited() as output:
        utils.clip_grads_with_norm_([param][:rank], 1e9, torch.tensor(5.0, device=device))
    assert set(output.verdicts) == {"unsure"}


def test_partial_gradients_are_summed_only_if_all_their_ranks_pass_them(ranks):
    ranks(2, _partial)


def clip(parameters):
    utils.clip_grad_norm_(parameters, 1.0)


def test_each_model_has_three_verdicts_at_each_site():
    critic, actor = trained(), trained(seed=1)
    with audited() as output:
        for _ in range(5):
            clip(critic.parameters())
        for _ in range(5):
            clip([*actor.parameters(), *actor.parameters()])
            utils.clip_grad_norm_(critic.parameters(), 1.0)
    assert output.verdicts == ["ok"] * 3 + ["wrong", "ok"] * 3
    sites = [re.search(r" at (\S+) ", report)[1] for report in output.reports]
    assert sites[0] == sites[3] == f"tests/audit/test_audit.py:{clip.__code__.co_firstlineno + 1}"
    assert sites[4] != sites[0]


def test_a_parameter_that_is_scaled_twice_is_not_ok_however_small():
    model = trained()
    model[0].bias.grad *= 1e-3
    with audited() as output:
        clip([*model.parameters(), model[0].bias])
    assert output.verdicts == ["unsure"] and "scaled twice" in output.text


def test_a_model_that_takes_the_place_of_a_freed_one_is_judged():
    with audited() as output:
        for _ in range(4):
            model = trained()
            for _ in range(4):
                clip(model.parameters())
            del model
    assert output.verdicts == ["ok"] * 12


def test_a_list_that_changes_a_little_is_one_model():
    params = list(trained().parameters())
    with audited() as output:
        for left_out in [None, 0, 1, 2, 3, 0]:
            clip([param for index, param in enumerate(params) if index != left_out])
    assert output.verdicts == ["ok"] * 3


def test_it_stops_looking_and_says_so():
    models = [trained() for _ in range(20)]
    with audited() as output:
        for model in models:
            clip(model.parameters())
    assert output.verdicts == ["ok"] * 16 + ["unsure"]
    with audited() as output:
        for _ in range(40):
            clip(with_grad(torch.tensor([math.nan])))
    assert output.verdicts == ["unsure"] and "not finite" in output.text


def grads_of(model):
    return [param.grad for param in model.parameters()]


def norm_by_hand(model, order):
    return torch.cat([grad.flatten() for grad in grads_of(model)]).double().norm(order)


def test_twin_models_with_equal_norms_are_two_clips():
    models = trained(), trained()
    with audited() as output:
        norms = [utils.get_total_norm(grads_of(model)) for model in models]
        for model, norm in zip(models, norms, strict=True):
            utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    assert output.verdicts == ["ok"] * 2


def test_calls_that_share_a_norm_are_judged_as_they_were_before_any_scaling():
    model, norm = trained(), torch.zeros(())  # one buffer for all steps
    expected = []
    with audited() as output:
        for step in range(5):
            expected.append(norm_by_hand(trained(model, seed=step), 3.0).item())
            norm.copy_(utils.get_total_norm(grads_of(model), 3.0))
            utils.clip_grads_with_norm_(model[0].parameters(), 0.01, norm)
            utils.clip_grads_with_norm_(model[2].parameters(), 0.01, norm)
    assert output.verdicts == ["ok"] * 3 and true_norms(output) == near(expected[:3])


def test_a_norm_of_unknown_order_is_never_wrong():
    model = trained()
    with audited() as output:
        for order in (2.0, 1.0):
            utils.clip_grads_with_norm_(model.parameters(), 1e9, norm_by_hand(model, order))
    assert output.verdicts == ["ok", "unsure"]


@pytest.mark.parametrize("order", [0.0, -1.0, -math.inf, "inf"])
def test_odd_orders_mean_what_they_do_in_torch(order):
    with audited() as output:
        utils.clip_grad_norm_(trained().parameters(), 1.0, order)
    assert output.verdicts == ["ok"]


def test_what_misses_gradients_and_what_does_not():
    def verdicts(parameters):
        with audited() as output:
            clip(parameters)
        return output.verdicts

    model, idle, frozen = trained(), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    assert verdicts([*model[2].parameters(), *idle.parameters()]) == ["ok"]
    assert verdicts([*model.parameters(), nn.Parameter(torch.ones(9))]) == ["ok"]
    assert verdicts(idle.parameters()) == []
    assert verdicts(filter(lambda param: param.requires_grad, frozen.parameters())) == []
    started = model.parameters()
    next(started)
    assert verdicts(started) == ["unsure"]

    before = list(model.parameters())
    model[0] = nn.Linear(4, 4)
    before[0].grad = before[1].grad = None
    trained(model)
    assert verdicts(before) == ["wrong"]
    stale_optimizer = torch.optim.SGD(before)
    assert verdicts(stale_optimizer.param_groups[0]["params"]) == ["wrong"]

    old = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters())
    assert verdicts(old.parameters()) == ["wrong"] and optimizer.param_groups


def _stale(device, how):
    with torch.device("meta" if how == "to_empty" else device):
        model = nn.Linear(4, 4)
    before = list(model.parameters())
    if how == "to_empty":
        model.to_empty(device=device).reset_parameters()
    elif how == "assign":
        model.load_state_dict(nn.Linear(4, 4).to(device).state_dict(), assign=True)
    else:
        model = wrap(model, device, use_orig_params=False)
    model(torch.ones(4, device=device)).sum().backward()
    with audited() as output:
        clip(before)
    assert output.verdicts == ["wrong"] and "stale" in output.text, output


@pytest.mark.parametrize("how", ["to_empty", "assign", "fsdp1"])
def test_a_list_from_before_the_parameters_were_replaced(ranks, how):
    ranks(2, _stale, how)


def test_odd_objects_elsewhere_in_the_process_do_not_matter():
    odd = [nn.UninitializedParameter(), nn.LazyLinear(2), nn.Module.__new__(nn.Linear)]
    odd += [torch.optim.SGD.__new__(torch.optim.SGD), weakref.proxy(nn.Linear(1, 1))]
    with audited() as output:
        clip([*trained().parameters(), nn.Parameter(torch.ones(9))])
    assert output.verdicts == ["ok"], output.reports


def _frozen_heap(_):
    model, spare = trained(), nn.Parameter(torch.ones(1))
    gc.freeze()
    frozen = gc.get_freeze_count()
    with audited() as output:
        clip(model.parameters())
        utils.clip_grad_norm_([*model.parameters(), spare], 1.0)
    assert output.verdicts == ["ok", "unsure"] and "without gc.freeze()" in output.text
    assert gc.get_freeze_count() > 0.9 * frozen


def test_a_frozen_heap_stays_frozen():
    run_ranks(1, _frozen_heap, backend=None)


def test_loss_scalers():
    first, second = nn.Linear(4, 2), nn.Linear(4, 2)

    def verdicts(unscaled, clip):
        optimizers = [torch.optim.SGD(model.parameters()) for model in (first, second)]
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        with audited() as output:
            scaler.scale((first(torch.ones(4)) * second(torch.ones(4))).sum()).backward()
            for optimizer in optimizers[:unscaled]:
                scaler.unscale_(optimizer)
            clip([*first.parameters(), *second.parameters()])
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            utils.clip_grad_norm_(first.parameters(), 1.0)  # the scale is gone by now
        assert output.verdicts[1] == "ok"
        return output.verdicts[0]

    def with_an_unscaled_norm(params):
        norm = utils.get_total_norm([param.grad for param in params])
        utils.clip_grads_with_norm_(params, 1.0, norm / 1024)

    assert [verdicts(unscaled, clip) for unscaled in (0, 1, 2)] == ["wrong", "unsure", "ok"]
    assert verdicts(0, lambda params: utils.clip_grad_norm_(params, 1024.0)) == "unsure"
    assert verdicts(0, with_an_unscaled_norm) == "ok"


def _accelerates_scaler(device):
    from accelerate import Accelerator

    act_like_torchrun(device)
    accelerator, model = Accelerator(cpu=True), nn.Linear(4, 2)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    # On the CPU, Accelerate would not make one.
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    accelerator.scaler = torch.amp.GradScaler("cpu")
    with audited() as output:
        accelerator.backward(model(torch.ones(4)).sum())
        utils.clip_grad_norm_(model.parameters(), math.inf)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    assert output.verdicts == ["unsure", "ok"] and true_norms(output) == near([10**0.5] * 2)


@pytest.mark.slow
def test_accelerate_removes_its_loss_scale_by_itself():
    pytest.importorskip("accelerate")
    run_ranks(2, _accelerates_scaler)


def _an_empty_stage_and_two_models(device):
    be_impatient()
    models = [trained(seed=seed) if dist.get_rank() else nn.Identity() for seed in (0, 1)]
    with audited() as output:
        for _ in range(4):
            for model in models:
                clip(list(model.parameters()))
    assert output.verdicts == ["ok"] * 6


@pytest.mark.slow
def test_an_empty_stage_is_not_waited_for_once_its_own_verdicts_are_spent():
    run_ranks(2, _an_empty_stage_and_two_models)


def _an_extra_model_on_rank_0(device):
    be_impatient()
    model, extra = DDP(nn.Linear(4, 2)), trained()
    with audited() as output:
        for _ in range(4):
            model(torch.randn(4)).sum().backward()
            utils.clip_grad_norm_(model.parameters(), 1.0)
            if dist.get_rank() == 0:
                utils.clip_grad_norm_(extra.parameters(), 1.0)
    assert output.verdicts == ["ok", "unsure"] * 3


@pytest.mark.slow
def test_a_line_that_one_rank_runs_alone_does_not_spoil_the_others():
    run_ranks(2, _an_extra_model_on_rank_0)


def _more_calls_on_one_stage(device):
    be_impatient()
    model = trained(seed=dist.get_rank())
    with audited() as output:
        for _ in range(4):
            norm = norm_by_hand(model, 2.0) ** 2
            dist.all_reduce(norm)
            norm.sqrt_()
            for params in model.parameters() if dist.get_rank() else [model.parameters()]:
                utils.clip_grads_with_norm_(params, 1e9, norm)
    assert output.verdicts == ["ok"] * 3


@pytest.mark.slow
def test_a_stage_may_make_more_calls_than_anything_has_foretold():
    run_ranks(2, _more_calls_on_one_stage)
