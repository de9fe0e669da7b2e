"""Simulated: a later torch has lost one private name. That costs a feature, and no sure clip.

The names are read off the source, so a new one is hidden too, and has to pass or be listed here.
"""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

import fsdp_clip
from fsdp_clip import GradClipper, clip_grad_norm_

from ...audit.auditing import audited
from ...support.harness import run_ranks
from ...support.layouts import build, mesh_of, shard, start
from ...support.oracle import (
    assert_clipped,
    assert_same_weights,
    assert_scaled,
    error_of,
    near,
    snapshot,
    true_norm,
    with_grad,
)
from ...support.training import bits, poison
from .hiding import hidden, names_in

# What is documented, or what Python and nn.Module give to every object.
PUBLIC = {"device_mesh", "to_local", "reset_iter_state", "process_group", "sharding_strategy"}
PUBLIC |= {"require_manual_backward_finalization", "finalize_backward", "placements"}
PUBLIC |= {*dir(nn.Module()), *(name for name in dir(torch.Tensor) if name[0] != "_")}
# Without one of these, nothing tells where a flat parameter's weights and padding lie.
FLAT_LAYOUT = {"params", "_params", "_param_infos", "_param_extensions", "_shard_param_infos"}
FLAT_LAYOUT |= {"module", "param_name", "offset_in_shard", "numel_in_shard"}
WRAPPERS = "fully_shard", "fsdp1", "ddp"
LOST_UNITS = [(None, "_module_state_mapping"), (FSDPModule, "_get_fsdp_state")]


def _fully_shard_records(model):
    state = model._get_fsdp_state()
    group = state._fsdp_param_group
    record = group.fsdp_params[0]
    for each in (state, state._state_ctx, group, record, record._module_info, record.mesh_info):
        yield type(each), dir(each)
    yield FSDPModule, dir(FSDPModule)
    yield dist._composable_state, ["_module_state_mapping"]


def _dtensor_fields(model):
    param = next(each for each in model.parameters() if isinstance(each, DTensor))
    yield DTensor, dir(param)
    yield type(param._spec), ["mesh", "placements"]
    yield type(param.device_mesh), [name for name in dir(param.device_mesh) if name[0] == "_"]
    yield dist.distributed_c10d, ["_world"]
    yield dist.device_mesh, ["_mesh_resources"]


def _ddp_fields(model):
    ddp = model
    if not isinstance(model, DDP):
        state = replicate.state(model)
        ddp = state._ddp
        yield type(state), set(vars(state)) - {"module"}
    yield DDP, set(dir(ddp)) - {"module"}
    yield type(ddp.reducer), dir(ddp.reducer)
    yield type(ddp._join_config), ddp._join_config._fields


def _fsdp1_fields(model):
    (flat,) = model.params
    yield FSDP, {*vars(model), *dir(FSDP)} - {"module"}
    yield type(model._handle), dir(model._handle)
    yield nn.Parameter, [*vars(flat), "_base", "_version"]
    yield type(flat._param_infos[0]), flat._param_infos[0]._fields
    yield type(flat._shard_param_infos[0]), flat._shard_param_infos[0]._fields
    yield dist.fsdp._runtime_utils, ["_post_backward_final_callback"]


def _build(layout, device):
    if layout not in ("replicate", "fsdp2-mixed"):
        return build(layout, device)
    job = start(device)
    if layout == "replicate":
        replicate(job.model)
    else:
        policy = MixedPrecisionPolicy(param_dtype=torch.float64, reduce_dtype=torch.float32)
        shard(job.model, mesh_of(device, dp=2), mp_policy=policy)
    return job


def _names(job, fields):
    read = names_in("_core/internals.py", *(f"_core/wrappers/{kind}.py" for kind in WRAPPERS))
    for owner, names in fields(job.model):
        is_spec = owner.__name__ == "DTensorSpec"
        for name in sorted(read.intersection(names) - (set() if is_spec else PUBLIC)):
            yield owner, name


def _is_refusal(error, name):
    return name in str(error) and "Upgrade fsdp_clip" in str(error) and "Until then" in str(error)


@contextlib.contextmanager
def _warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        messages = []
        yield messages
    messages += [str(each.message) for each in caught if each.filename == __file__]


def _clips(job, call, name):
    """True if `call` clips to the true norm, and False if it refuses with nothing changed."""
    before = snapshot(job.shards)
    try:
        norm = call(job.true_norm() / 2)
    except RuntimeError as error:
        assert _is_refusal(error, name), error
        assert_scaled(before, 1)
        return False
    assert norm.item() == near(job.true_norm())
    assert_clipped(before, job.true_norm(), job.true_norm() / 2)
    torch.nn.utils.clip_grad_norm_(job.twin.parameters(), job.true_norm() / 2)
    return True


def _tracked(model, limit, name):
    """Where it cannot find the replicas, which must decide together, the message has a cure."""
    try:
        return GradClipper(model, limit, track="layers").clip_().total_norm
    except RuntimeError as error:
        if not (_is_refusal(error, name) and "pass process_group" in str(error)):
            raise
    whole = GradClipper(model, limit, track="layers", process_group=dist.group.WORLD)
    return whole.clip_().total_norm


def _plain_clips(job, name):
    """Those ways to clip that refuse."""
    model = job.model
    calls = {
        "module": lambda limit: clip_grad_norm_(model, limit),
        "warm": lambda limit: clip_grad_norm_(model, limit),
        "parameters": lambda limit: clip_grad_norm_(model.parameters(), limit),
        "saved": lambda limit: clip_grad_norm_(job.shards, limit),
        "fresh": lambda limit: clip_grad_norm_(list(model.parameters()), limit),
        "track": lambda limit: _tracked(model, limit, name),
    }
    with _warnings() as given:
        refused = {way for way, call in calls.items() if not _clips(job, call, name)}
    assert len(given) <= 1 and all("leaves out" in each for each in given), given
    return refused


def _after_a_forward(job, name):
    """fully_shard's root now shows its unsharded copies."""
    job.loss()
    with _warnings():
        assert _clips(job, lambda limit: clip_grad_norm_(job.shards, limit), name)
        _clips(job, lambda limit: clip_grad_norm_(list(job.model.parameters()), limit), name)
        if not _clips(job, lambda limit: clip_grad_norm_(job.model, limit), name):
            job.model.reshard()
            assert _clips(job, lambda limit: clip_grad_norm_(job.model, limit), name)


def _without_sync(job, name):
    model = job.model
    model.zero_grad()
    with contextlib.ExitStack() as stack:
        if hasattr(model, "no_sync"):
            stack.enter_context(model.no_sync())
        else:
            model.set_requires_gradient_sync(False)
        job.loss().backward()
    with _warnings() as given:
        try:
            clip_grad_norm_(model, math.inf)
        except RuntimeError as error:
            assert "has not reduced" in str(error) or _is_refusal(error, name), error
            return
    assert any("not yet synced" in each and name in each for each in given), given


def _feature(job, name, option):
    """It refuses before the first step changes a weight, or it gets through a bad step."""
    optimizer, weights = torch.optim.SGD(job.model.parameters(), 0.1), bits(job.model)
    scaler = torch.amp.GradScaler("cpu", enabled=option == "scaler")
    options = {"blame": {"blame": True}, "on_skip": {"on_skip": id}}.get(option, {})

    def step(clipper, is_bad=False):
        def closure():
            scaler.scale(job.loss()).backward()
            if is_bad:
                poison(job.model, math.nan)

        if option == "closure":
            return clipper.step(optimizer, closure=closure)
        optimizer.zero_grad()
        closure()
        return clipper.step(optimizer, scaler)

    try:
        clipper = GradClipper(job.model, 0.5, **options)
    except RuntimeError as error:
        assert _is_refusal(error, name), error
        return False
    try:
        step(clipper)
    except RuntimeError as error:
        assert _is_refusal(error, name), error
        assert bits(job.model) == weights
        # `replicate` makes its DDP in the first forward, so the constructor could not look at that.
        is_late = name in FLAT_LAYOUT or not isinstance(job.model, (FSDPModule, FSDP, DDP))
        assert is_late or not options, "it was turned on in the constructor"
        return False
    assert step(clipper, is_bad=True).skipped
    job.twin_backward()
    torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 0.5)
    torch.optim.SGD(job.twin.parameters(), 0.1).step()
    assert_same_weights(job.model, job.twin)
    return True


def _each_name(device, layout, fields, with_features):
    """The names without which some way to clip has refused, and all that were tried."""
    refused, tried = {}, set()
    for owner, name in list(_names(_build(layout, device).backward(), fields)):
        try:
            with hidden(owner, name):
                job = _build(layout, device)
                job.shards = list(job.model.parameters())
                if ways := _plain_clips(job.backward(), name):
                    refused[name] = ways
                if isinstance(job.model, FSDPModule):
                    _after_a_forward(job, name)
                if layout != "tp" and "ignored" not in layout:
                    _without_sync(job, name)
                with _warnings():
                    for option in ("blame", "on_skip", "closure", "scaler") * with_features:
                        _feature(_build(layout, device), name, option)
        except Exception as error:
            raise AssertionError(f"without {owner.__name__}.{name}") from error
        tried.add(name)
    return refused, tried


@pytest.mark.parametrize(
    ("layout", "world", "fields", "with_features", "some_names"),
    [
        ("fsdp2", 2, _fully_shard_records, True, {"_get_fsdp_state", "fsdp_params", "is_sharded"}),
        ("fsdp2-mixed", 2, _fully_shard_records, False, {"reduce_dtype", "_module_info"}),
        ("fsdp2", 2, _dtensor_fields, True, {"_spec", "_local_tensor", "mesh", "_world"}),
        ("fsdp2-tp-some-layers", 4, _dtensor_fields, False, {"_spec", "placements"}),
        ("tp", 2, _dtensor_fields, False, {"_spec", "_local_tensor"}),
        ("ddp", 2, _ddp_fields, True, {"_join_config", "_reset_state", "_module_parameters"}),
        ("replicate", 2, _ddp_fields, True, {"_ddp", "_init_kwargs", "has_initialized"}),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_no_lost_name_stops_the_clip_of_dtensors_or_replicas(
    layout, world, fields, with_features, some_names
):
    refused, tried = run_ranks(world, _each_name, layout, fields, with_features)[0]
    assert refused == {} and some_names <= tried


@pytest.mark.parametrize(
    ("layout", "world", "with_features"),
    [
        ("fsdp1-full_shard", 2, False),
        pytest.param("fsdp1-shard_grad_op-orig", 2, True, marks=pytest.mark.slow),
        pytest.param("fsdp1-ignored-tied-frozen-orig", 3, False, marks=pytest.mark.slow),
        pytest.param("fsdp1-hybrid_shard-orig", 4, False, marks=pytest.mark.slow),
    ],
)
def test_fsdp1_refuses_only_where_its_layout_is_in_doubt(layout, world, with_features):
    refused, tried = run_ranks(world, _each_name, layout, _fsdp1_fields, with_features)[0]
    assert {"params", "_param_extensions"} <= refused.keys() <= FLAT_LAYOUT
    assert {"_fsdp_flattened", "_post_backward_called", "_tensors", "training_state"} <= tried


def _audited(device, owner, name):
    job = build("fsdp2", device).backward()
    before = snapshot(job.model.parameters())
    with hidden(owner or dist._composable_state, name), fsdp_clip.patch(audit=True):
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
    assert_clipped(before, job.true_norm(), 0.1)


@pytest.mark.parametrize(("owner", "name"), LOST_UNITS)
def test_the_audit_leaves_the_run_alone(owner, name):
    run_ranks(2, _audited, owner, name)


def _weights_of_a_flat_parameter(device):
    job = build("fsdp1-full_shard", device).backward()
    job.loss()  # the root's flat parameter now shows the gathered weights
    before, clipper = (
        snapshot(job.model.parameters()),
        GradClipper(job.model, 0.1, track_weights=True),
    )
    with hidden(nn.Parameter, "_local_shard"):
        assert _is_refusal(error_of(RuntimeError, clipper.clip_), "_local_shard")
    assert_scaled(before, 1)


def test_gathered_weights_do_not_pass_for_a_shard():
    run_ranks(2, _weights_of_a_flat_parameter)


def _inside_a_unit(device, owner, name):
    job = build("fsdp2", device).backward()
    head, norm = job.model.head, torch.nn.utils.get_total_norm
    expected = near(norm([param.grad for param in job.twins[0].head.parameters()]).item())
    with hidden(owner or dist._composable_state, name):
        with pytest.warns(UserWarning, match="not yet synced"):
            assert clip_grad_norm_(head, math.inf).item() == expected
        job.loss()
        assert "reshard()" in error_of(RuntimeError, clip_grad_norm_, head, 1.0)
        job.model.reshard()
        with _warnings():
            assert clip_grad_norm_(head, math.inf).item() == expected


@pytest.mark.parametrize(("owner", "name"), LOST_UNITS)
def test_a_module_inside_a_unit_that_cannot_be_found(owner, name):
    run_ranks(2, _inside_a_unit, owner, name)


def _each_name_inside_a_unit(device):
    for owner, name in list(_names(build("fsdp2", device).backward(), _fully_shard_records)):
        with hidden(owner, name), _warnings():
            job = build("fsdp2", device).backward()
            head = job.model.head
            expected = near(true_norm(param.grad for param in job.twins[0].head.parameters()))
            assert clip_grad_norm_(head, math.inf).item() == expected, name
            job.loss()
            try:
                assert clip_grad_norm_(head, math.inf).item() == expected, name
            except RuntimeError as error:
                assert _is_refusal(error, name) and "reshard()" in str(error), error


def test_no_lost_name_stops_the_clip_of_a_module_inside_a_unit():
    run_ranks(2, _each_name_inside_a_unit)


def _with_idle_parameters(device):
    job = start(device)
    job.model.unused = nn.Parameter(torch.ones(4))
    ignored = list(job.model.head.parameters())
    shard(job.model, mesh_of(device, dp=2), ignored_params=set(ignored))
    job.backward()
    for param in ignored:
        dist.all_reduce(param.grad)
        param.grad /= 2
    with hidden(FSDPModule, "_get_fsdp_state"), pytest.warns(UserWarning, match="leaves out"):
        assert clip_grad_norm_(job.model, math.inf).item() == near(job.true_norm())
        fsdp_clip.mark_sharded(job.model, dist.new_subgroups(1)[0])
        assert fsdp_clip.validate(job.model).ok


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its fully_shard has no ignored_params")
def test_unused_and_ignored_parameters_do_not_pass_for_copies():
    run_ranks(2, _with_idle_parameters)


def _without_the_store(device):
    job, original = build("ddp", device).backward(), torch.nn.utils.clip_grad_norm_
    with hidden(dist.distributed_c10d, "_get_default_store"):
        for _ in range(2):
            assert _is_refusal(error_of(RuntimeError, fsdp_clip.patch), "_get_default_store")
            assert torch.nn.utils.clip_grad_norm_ is original
        before = snapshot(job.model.parameters())
        with audited() as output:
            torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
    assert_clipped(before, job.true_norm(), 0.1)
    assert set(output.verdicts) == {"unsure"}


def test_the_patch_is_refused_whole_and_the_audit_leaves_the_clip_alone():
    run_ranks(2, _without_the_store)


@pytest.mark.parametrize("name", ["_scale", "_growth_tracker", "_per_optimizer_states", "_enabled"])
def test_a_loss_scaler_is_refused_before_it_unscales(name):
    param, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(param.sum()).backward()
    with hidden(torch.amp.GradScaler, name):
        message = error_of(
            RuntimeError, GradClipper(param, 1.0).step, torch.optim.SGD([param]), scaler
        )
    assert _is_refusal(message, name) and "a loss scaler" in message and param.grad == 4


def test_the_callers_own_attribute_error_passes_through():
    param = with_grad(torch.ones(1))
    optimizer = torch.optim.SGD([param])
    optimizer.register_step_pre_hook(lambda *_: param.no_such_name)
    step = GradClipper(param, 1.0).step
    assert "no_such_name" in error_of(AttributeError, step, optimizer, torch.amp.GradScaler("cpu"))
    layer = nn.Linear(1, 1)
    assert "no_such_name" in error_of(
        AttributeError, GradClipper, layer, 1.0, track=lambda name: name.no_such_name
    )
