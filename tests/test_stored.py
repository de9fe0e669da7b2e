"""What users stored with an earlier release still opens. Each write.py in tests/data tells how."""

import copy
import io
import json
import math
import pickle
import pickletools
import pkgutil
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fsdp_clip
from fsdp_clip import AdaGC, GradClipper, Sigmas, ZClip

from .guard.test_zclip import transcription
from .support.harness import run_command, run_ranks
from .support.models import Net, batch
from .support.oracle import error_of, near
from .support.training import bits

FOLDER = Path(__file__).parent / "data/release_1"
NINE_KEYS = set(torch.load(FOLDER.parent / "state_format_1.pt"))
*_, THRESHOLD_AFTER_9 = transcription([1, 2, 4, 30, 9], None, warmup_steps=3)


def stored(name, release=1):
    objects = FOLDER.with_name(f"release_{release}") / "objects.pkl"
    return pickle.loads(pickle.loads(objects.read_bytes())[name])


def as_released(metrics):
    for added in ("clip/skip_limit", "clip/replays", "clip/norm_after"):
        del metrics[added]
    return metrics


def fill(params, norm):
    for param in params:
        param.grad = torch.full_like(param, norm / 2)


def test_the_value_classes():
    assert stored("zclip") == ZClip(2.0, 0.9, 3.0, 7)
    result, explanation, report = map(stored, ("result", "explanation", "report"))
    assert result.norms["1"].item() == near(math.sqrt(8)) and result.scales == {}
    assert (
        result.metrics()["grad_norm/0"] == near(math.sqrt(8)) and result.metrics()["clip/rate"] == 1
    )
    assert explanation.largest[0] == ("0.bias", near(2.0)) and "before it was" in str(explanation)
    assert (explanation.origin, explanation.suspect_ranks) == (None, [])
    assert report.ok and str(report).startswith("ok: norm")
    assert repr(result) and repr(explanation)


@pytest.mark.parametrize("name", ["clipper", "used clipper"])
def test_a_pickled_clipper_goes_on(name):
    net, clipper = stored(name)
    assert type(clipper) is GradClipper and set(clipper.state_dict()) == NINE_KEYS
    fill(net.parameters(), 9)
    metrics = clipper.clip_().metrics()
    assert metrics["clip/threshold"] == near(THRESHOLD_AFTER_9)
    assert (metrics["grad_norm/0"], metrics["clip/skips"]) == near((9 / math.sqrt(2), 1))
    fill(net.parameters(), 60)
    assert clipper.clip_().skipped == (name == "clipper")  # which has skip_above=50


def test_a_pickled_clipper_of_a_list_keeps_its_options():
    params, clipper = stored("list clipper")
    fill(params, 4)
    assert clipper.clip_().metrics()["clip/scale"] == near(3 / 8)
    fill(params, math.nan)
    assert clipper.step(torch.optim.SGD(params)).skipped and all(p.isfinite() for p in params)
    assert "2 steps in a row" in error_of(RuntimeError, clipper.clip_)


@pytest.mark.parametrize("name", ["adagc", "members", "autoclip", "list"])
def test_a_clipper_of_the_second_release_takes_the_step_that_it_took_there(name):
    pickled, state, metrics = stored(name, release=2)
    net, clipper = pickle.loads(pickled)
    torch.testing.assert_close(clipper.state_dict(), state, rtol=0, atol=0)
    assert hasattr(clipper, "note") == (name == "autoclip")
    for _ in range(2):  # from the pickle, and then from the state
        fill(net.parameters(), 9)
        assert as_released(clipper.clip_().metrics()) == near(metrics)
        clipper.load_state_dict(state)


def test_the_reports_of_the_second_release():
    result, incident = stored("result", release=2), stored("incident", release=2)
    assert result.skipped and result.scales["1"].item() == near(1 / math.sqrt(32))
    assert result.metrics()["grad_norm/0"] == near(math.sqrt(32))
    assert str(incident).startswith("Step 1 was skipped (spike): its norm of 8 is above")
    assert result.incidents == [] and len(result.rank_norms) == 0 and repr(result)
    assert incident.skipped and incident.recent_norms == incident.explanation.drifted == []
    assert incident.context == incident.suspect_contexts == {}
    found = incident.explanation
    assert {result.loss, incident.replay, found.first_module, found.phase, found.micro_batch} == {
        None
    }


def _fit_with_second_callback(device):
    from .integrations.test_lightning import Task, make_trainer

    callback, task = stored("callback", release=2), Task()
    make_trainer(device, "auto", callback, max_steps=2).fit(task)
    assert task.logged[-1]["grad_norm/model.head"] > 0
    assert callback.state_dict()["skip_above.recorded"] == 2


def _fit_with_third_callback(device):
    from .integrations.test_lightning import Task, make_trainer

    callback = stored("callback", release=3)
    make_trainer(device, "auto", callback, max_steps=2).fit(Task())
    assert callback.state_dict()["accepted_steps"] == 2
    assert (callback.clipper.skip_above.floor, callback.clipper.max_consecutive_skips) == (0, None)


def _fit_with_stored_callback(device):
    from .integrations.test_lightning import Task, make_trainer

    callback, task = stored("callback"), Task()
    assert callback.state_dict()["norm_count"] == 4
    make_trainer(device, "auto", callback, max_steps=2).fit(task)
    assert task.logged[-1]["grad_norm/model.head"] > 0 and callback.clipper.skip_above == 50
    assert callback.state_dict()["norm_count"] == 6


@pytest.mark.slow
def test_a_pickled_lightning_callback():
    pytest.importorskip("lightning")
    run_ranks(1, _fit_with_stored_callback)
    run_ranks(1, _fit_with_second_callback)
    run_ranks(1, _fit_with_third_callback)


def _load_checkpoint(_):
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    clippers = {
        "fixed": GradClipper(net, 3.0),
        "zclip": GradClipper(net, ZClip(None, 0.97, 2.5, 3)),
    }
    dcp.load(clippers, checkpoint_id=FOLDER / "checkpoint")
    assert clippers["fixed"].state_dict()["clipped_steps"] == 2
    clippers["zclip"].skip_above = Sigmas()  # a rule is assigned after the load
    fill(net.parameters(), 9)
    assert clippers["zclip"].clip_().threshold.item() == near(THRESHOLD_AFTER_9)


def test_a_distributed_checkpoint_at_another_world_size():
    run_ranks(3, _load_checkpoint)


def _marked_model(_):
    model = torch.load(FOLDER / "marked_model.pt", weights_only=False)
    fill(model.parameters(), 2)
    assert fsdp_clip.clip_grad_norm_(model, math.inf, 1) == 2 * 2 + 2
    assert fsdp_clip.clip_grad_norm_(model[1], math.inf, 1, pp_mesh=dist.group.WORLD) == 1 + 2
    fsdp_clip.mark_sharded(model[0], dist.group.WORLD)
    assert b"fsdp_clip." not in (data := pickle.dumps(model))
    assert pickle.loads(data)[0]._fsdp_clip_marks == ("sharded:0,1",)


def test_a_pickled_model_keeps_its_marks():
    run_ranks(2, _marked_model)


def test_new_pickles_name_only_public_paths():
    net = Net()
    incidents = []
    clipper = GradClipper(
        net, AdaGC(), track="layers", skip_above=Sigmas(), on_skip=incidents.append
    )
    net(batch(0, 0)).backward()
    things = [
        clipper,
        clipper.clip_(skip=True),
        clipper.explain(),
        fsdp_clip.validate(net),
        ZClip(),
        fsdp_clip.Diverged("text", 3),
    ]
    data = pickle.dumps([*things, *incidents])
    named = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {name for name in named if name.startswith("fsdp_clip")} == {"fsdp_clip"}
    assert pickle.loads(data)[1].metrics() == things[1].metrics()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_clipper_is_the_same_clipper(duplicate):
    def step(net, clipper, index, poisoned=False):
        net.zero_grad()
        (net(batch(index, 0)) * (math.nan if poisoned else 1)).backward()
        return repr(clipper.step(torch.optim.SGD(net.parameters(), 0.1)).metrics()), bits(net)

    net = Net()
    net.clipper = GradClipper(net, ZClip(warmup_steps=2), clip_by="layers", skip_above=Sigmas())
    for index in range(3):
        step(net, net.clipper, index)
    twin, before = duplicate(net), bits(net)
    assert step(twin, twin.clipper, 3, poisoned=True)[1] == before
    assert twin.clipper.explain().nonfinite == [*sorted(dict(twin.named_parameters()))]
    step(net, net.clipper, 3, poisoned=True)
    assert step(twin, twin.clipper, 4) == step(net, net.clipper, 4)


def _copied_with_its_marks(device):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    fsdp_clip.mark_sharded(model[0], dist.group.WORLD)
    clipper = GradClipper(model, math.inf, 1, track="layers", process_group=dist.group.WORLD)
    fill(model.parameters(), 2)
    assert clipper.clip_().total_norm == 6
    model, clipper = copy.deepcopy((model, clipper))
    fill(model.parameters(), 4)
    assert clipper.clip_().total_norm == 12 and clipper.explain(1).largest == [("0.bias", 4)]


def test_a_deep_copy_keeps_the_marks_and_shares_the_groups():
    run_ranks(2, _copied_with_its_marks)


def test_torch_loads_old_and_new_values_with_weights_only(tmp_path):
    with torch.serialization.safe_globals([ZClip, Sigmas, fsdp_clip.ValidationReport]):
        old = torch.load(FOLDER.with_name("release_2") / "values.pt", weights_only=True)
        torch.save(old, tmp_path / "again")
        assert torch.load(tmp_path / "again", weights_only=True) == old
    assert old[:2] == [ZClip(2.0), Sigmas(5.0, floor=0.0)] and str(old[2]).startswith("ok: norm")


# A pickled class or function names the module that defined it. If one moves, add its new home.
HOMES = {
    "_api.functions": "clip_grad_norm_ clip_grad_value_ clip_grads_with_norm_ get_total_norm",
    "_api.marks": "mark_sharded mark_tied",
    "_patch.patch": "patch",
    "_guard.clipper": "GradClipper",
    "_guard.result": "ClipResult",
    "_diagnose.explain": "Explanation",
    "_diagnose.incidents": "Incident",
    "_diagnose.validate": "validate ValidationReport",
    **{f"_rules.{name.lower()}": name for name in ("Rule", "AdaGC", "AutoClip", "Sigmas", "ZClip")},
    "_clip": "clip_grad_norm_ clip_grad_value_ clip_grads_with_norm_ get_total_norm",
    "_marks": "mark_sharded mark_tied",
    "_audit.patch": "patch",
    "_guard.step": "ClipResult",
    "_guard.rules": "Rule AdaGC AutoClip Sigmas ZClip",
    "_reports": "Diverged Explanation Incident ValidationReport",
    "_diagnostics.validate": "validate",
}
PICKLED_NAMES = [(f"fsdp_clip.{home}", name) for home in HOMES for name in HOMES[home].split()]


def test_a_class_or_function_that_was_pickled_by_its_name():
    for home, name in PICKLED_NAMES:
        assert pickle.loads(f"c{home}\n{name}\n.".encode()) is getattr(fsdp_clip, name)
    present = {(getattr(fsdp_clip, name).__module__, name) for name in fsdp_clip.__all__}
    assert present <= set(PICKLED_NAMES)


@pytest.mark.slow
def test_an_old_name_loads_in_a_process_that_has_not_imported_us():
    script = r"import pickle; print(pickle.loads(b'cfsdp_clip._rules.zclip\nZClip\n.')())"
    assert "ZClip(max_norm=1.0" in run_command(sys.executable, "-c", script)


def test_the_classes_that_trainers_store_by_their_own_files():
    """torchtitan's earlier checkpoints name the first, and OLMo-core's configurations the others."""
    count = pkgutil.resolve_name("fsdp_clip.integrations._stored_count:StoredCount")(7)
    count.clipper = b"state"
    loaded = pickle.loads(pickle.dumps(count))
    assert (loaded + 1, loaded.clipper) == (8, b"state")
    for name in ("AdaGC", "AutoClip", "Sigmas", "ZClip"):
        stored_as = f"fsdp_clip._rules.{name.lower()}:{name}"
        assert pkgutil.resolve_name(stored_as) is getattr(fsdp_clip, name)


def _marks_of_the_third_release(device):
    def count(params):
        for param in params:
            param.grad = torch.ones_like(param)
        return fsdp_clip.clip_grad_norm_(params, None, 1)

    loaded = torch.load(FOLDER.with_name("release_3") / "marks.pt", weights_only=False)
    assert count(loaded["shards"]) == 8  # FSDP1's, whose unit was not stored
    model = loaded["model"]
    assert count(list(model.parameters())) == 2 + 2 * 10 + 2 * 3 + 1
    fsdp_clip.mark_sharded(model.one.weight, dist.group.WORLD)  # its module knew nothing of it
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert count(list(model.parameters())) == 2 + 2 * 10 + 2 * 3 + 1


def test_marks_of_the_third_release_hold_and_last():
    run_ranks(2, _marks_of_the_third_release)


def test_a_clipper_of_an_optimizer_follows_it_also_after_pickling():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([first])
    optimizer, clipper = pickle.loads(pickle.dumps((optimizer, GradClipper(optimizer, None))))
    optimizer.add_param_group({"params": [second]})
    fill([param for group in optimizer.param_groups for param in group["params"]], 6)
    assert clipper.step(optimizer).total_norm == 6


@pytest.mark.parametrize("name", ["sigmas", "two models", "flags", "log"])
def test_a_clipper_of_the_third_release_takes_the_step_that_it_took_there(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pickled, state, metrics = stored(name, release=3)
    nets, clipper = pickle.loads(pickled)
    torch.testing.assert_close(clipper.state_dict(), state, rtol=0, atol=0)
    assert clipper.max_consecutive_skips == (1 if name == "flags" else None)
    fill(nn.ModuleList(nets).parameters(), 0.5)
    result = clipper.clip_()
    assert as_released(result.metrics()) == near(metrics)
    assert result.skipped == (name == "sigmas")  # whose floor stays 0
    if name == "log":
        clipper.clip_(skip=True)
        assert json.loads(Path("no such folder/log").read_text())["step"] == 23


def test_a_state_with_the_merged_groups_of_two_models_goes_to_each_models_own():
    pickled, state, _ = stored("two models", release=3)
    nets, _ = pickle.loads(pickled)
    clipper = GradClipper(nets, AdaGC(warmup_steps=2))
    clipper.load_state_dict(state)
    loaded = clipper.state_dict()
    assert torch.equal(loaded["max_norm.average"], state["max_norm.average"].repeat(2))
    assert (loaded["accepted_steps"], loaded["max_norm.steps"]) == (20, 20)
    other = GradClipper(nets, AdaGC(warmup_steps=2), clip_by="layers")
    assert "other groups" in error_of(ValueError, other.load_state_dict, state)


def test_the_reports_of_the_third_release(tmp_path):
    incident = stored("incident", release=3)
    assert (incident.replay, incident.context) == ("repeated", {"sample": 7})
    assert "It repeated in a second run" in str(incident)

    old = (FOLDER.with_name("release_3") / "incidents.jsonl").read_text()
    (log := tmp_path / "log").write_text(old)
    net = nn.Linear(1, 1)
    fill(net.parameters(), math.nan)
    GradClipper(net, 1.0, incident_log=log).clip_()
    first, _, new = map(json.loads, log.read_text().splitlines())
    added = {"attempt", "loss", "loss_limit", "recent_losses", "last_good_step"}
    assert log.read_text().startswith(old) and first.keys() | added == new.keys()
    assert (incident.loss, incident.recent_losses, incident.last_good_step) == (None, [], None)


WITHOUT_US = """
import pickle, sys, torch, torch.distributed.checkpoint as dcp
sys.modules["fsdp_clip"] = None
state = {"last_epoch": 0}
dcp.load(state, checkpoint_id=sys.argv[1])
print("loaded", state["last_epoch"] + 1, repr(pickle.loads(pickle.dumps(state["last_epoch"]))))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchtitans_count_of_the_third_release_loads_and_is_saved_to_open_without_us(tmp_path):
    old = torch.load(FOLDER.with_name("release_3") / "count.pt", weights_only=False)
    copied = pickle.loads(ForkingPickler.dumps(copy.deepcopy(old)))  # as in an asynchronous save
    dcp.save({"last_epoch": copied}, checkpoint_id=tmp_path)
    dcp.load(state := {"last_epoch": 0}, checkpoint_id=tmp_path)
    assert (state["last_epoch"], state["last_epoch"].clipper) == (3, old.clipper)
    clipper = GradClipper([], 1.0, skip_above=Sigmas())
    clipper.load_state_dict(torch.load(io.BytesIO(old.clipper))["clipper"])
    assert clipper.state_dict()["skip_above.recorded"] == 2
    assert "loaded 4 3" in run_command(sys.executable, "-c", WITHOUT_US, str(tmp_path))
