"""GradClipCallback in OLMo-core's configurations, and beside its other train modules."""

import json
import math

import pytest
import torch

pytest.importorskip("olmo_core")

from olmo_core.exceptions import OLMoConfigurationError
from olmo_core.optim import SkipStepAdamWConfig
from olmo_core.train import TrainerConfig
from olmo_core.train.train_module import BasicTrainModule, OLMoDDPTrainModule

from fsdp_clip import AdaGC, AutoClip, Sigmas, ZClip
from fsdp_clip.integrations.olmo_core import GradClipCallback

from ...support.harness import run_ranks
from ...support.oracle import error_of, near
from ..faults import BAD_OPTIONS
from .trainer import LENGTH, MAX_NORM, VOCABULARY, Run, module_config, tiny_module, trainer_config


@pytest.mark.parametrize("max_norm", [None, 2.0, ZClip(), AutoClip(), AdaGC(ratio=1.1)])
def test_a_configuration_prints_saves_and_loads(max_norm):
    clip = GradClipCallback(max_norm, skip_above=Sigmas(5, floor=1), track="layers", blame=True)
    config = TrainerConfig("folder").with_callback("clip", clip)
    assert "skip_above=Sigmas(k=5, window=128, floor=1)" in str(config)
    loaded = TrainerConfig.from_dict(json.loads(json.dumps(config.as_config_dict())))
    assert loaded.callbacks["clip"] == clip == config.copy().callbacks["clip"]


def test_overrides_from_the_command_line(tmp_path):
    clip = GradClipCallback(on_skip=print, incident_log=tmp_path, skip_above=Sigmas(), track=str)
    config = TrainerConfig("folder").with_callback("clip", clip)
    assert json.loads(json.dumps(config.as_config_dict()))["callbacks"]["clip"]["incident_log"]
    merged = config.merge(["callbacks.clip.max_norm=3", "callbacks.clip.skip_above.k=4"])
    clip = merged.callbacks["clip"]
    assert (clip.clipper.max_norm, clip.skip_above, clip.on_skip) == (3, Sigmas(4), print)
    assert "max_norm" in error_of(
        OLMoConfigurationError, config.merge, ["callbacks.clip.max_norm=-1"]
    )


@pytest.mark.parametrize("option", BAD_OPTIONS, ids=str)
def test_a_bad_option_fails_at_once(option):
    (name,) = option
    assert name in error_of((TypeError, ValueError), GradClipCallback, **option)


def _alone(device, folder):
    """Without a process group, and without a limit anywhere."""
    optimizer = SkipStepAdamWConfig()
    runs = [
        Run(tiny_module(module_config(None, optimizer, None), device), trainer_config(folder), clip)
        for clip in (GradClipCallback(), None)
    ]
    ours, theirs = (run.train() for run in runs)
    assert torch.equal(ours.weights(), theirs.weights())
    assert ours.logs[6]["clip/threshold"] == math.inf and ours.logs[6]["optim/total grad norm"] > 0
    assert ours.module.optim.latest_grad_norm is None


def test_one_process_that_only_measures(tmp_path):
    run_ranks(1, _alone, tmp_path, backend=None)


def _basic(device, folder):
    def run(clip):
        torch.manual_seed(0)
        model = torch.nn.Embedding(VOCABULARY, VOCABULARY)
        model.register_forward_pre_hook(lambda _, a, k: ((k["input_ids"],), {}), with_kwargs=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        module = BasicTrainModule(model, optimizer, LENGTH, max_grad_norm=0.1)
        module.global_num_flops_in_batch = lambda _: None  # which it leaves to its subclasses
        return Run(module, trainer_config(folder), clip).train()

    ours, theirs = run(GradClipCallback()), run(None)
    torch.testing.assert_close(ours.weights(), theirs.weights())
    assert ours.logs[6]["clip/scale"] == near(0.1 / theirs.logs[6]["optim/total grad norm"])


def test_the_basic_train_module(tmp_path):
    run_ranks(1, _basic, tmp_path, backend=None)


def _changed_early(device, folder):
    clip = GradClipCallback(skip_above=5.0)
    clip.track, clip.clipper.max_norm = "layers", 0.25
    run = Run(tiny_module(module_config(None), device), trainer_config(folder, steps=1), clip)
    row = run.train().logs[1]
    assert (row["clip/threshold"], clip.clipper.skip_above) == (0.25, 5)
    assert row["grad_norm/blocks.0"] > 0


def test_what_is_assigned_before_the_trainer_is_built_counts(tmp_path):
    run_ranks(1, _changed_early, tmp_path, backend=None)


def _refused(device, folder):
    module = tiny_module(module_config(None), device)
    trainer = Run(module, trainer_config(folder), GradClipCallback()).trainer
    module.optim_step = lambda: None
    assert "could not clip" in error_of(RuntimeError, trainer.fit)
    assert module.max_grad_norm == MAX_NORM and "step" not in vars(module.optim)
    assert "both clip" in error_of(ValueError, trainer.add_callback, "again", GradClipCallback())
    trainer.train_module = object.__new__(OLMoDDPTrainModule)  # only a GPU can build one
    assert "its own clip" in error_of(ValueError, trainer.add_callback, "third", GradClipCallback())


def test_what_cannot_be_guarded_is_refused(tmp_path):
    run_ranks(1, _refused, tmp_path, backend=None)
