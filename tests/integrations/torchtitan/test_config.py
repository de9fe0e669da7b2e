"""GuardedOptim in torchtitan's configurations."""

import json
import pickle

import pytest
import torch

pytest.importorskip("torchtitan")
pytest.importorskip("torch", minversion="2.14", reason="torchtitan's Trainer needs torch 2.14")

from .trainer import GRAPH, Run, config_for  # first, as it adapts torchtitan to the CPU

# isort: split
from torchtitan.components.optim import AdamW, OptimizersContainer

from fsdp_clip import GradClipper, Sigmas, ZClip
from fsdp_clip.integrations.torchtitan import GradientClipper, GuardedOptim

from ...support.harness import run_ranks
from ...support.oracle import error_of
from ..faults import BAD_OPTIONS, listen


def _saved(_, folder):
    complaints, log = listen("torchtitan.config"), folder / "incidents.jsonl"
    guard = {"max_norm": ZClip(), "skip_above": Sigmas(), "on_skip": print, "incident_log": log}
    config = config_for(folder, guard=guard | {"track": "layers"})
    config.debug.print_config, config.debug.save_config_file = True, "config.json"
    assert Run(config).optim.clipper.skip_above == Sigmas()
    assert not any("fsdp_clip" in each or "Path" in each for each in complaints)


def test_a_configuration_prints_and_saves(tmp_path):
    run_ranks(2, _saved, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["optim"]
    assert saved["skip_above"] == "Sigmas(k=6.0, window=128, floor=None)"
    assert saved["max_norm"].startswith("ZClip(") and saved["track"] == "layers"
    assert saved["incident_log"] == str(tmp_path / "incidents.jsonl")
    assert saved["optimizer"]["optimizers"][0]["lr"] == 0.01


@pytest.mark.parametrize("option", BAD_OPTIONS, ids=str)
def test_a_bad_option_fails_at_once(option):
    (name,) = option
    assert name in error_of((TypeError, ValueError), GuardedOptim.Config, **option)


def test_a_pickle_without_the_later_options():
    config = GuardedOptim.Config(track="layers")
    del config.skip_loss_above, config.watch_loss, config.stop_on_divergence
    assert pickle.loads(pickle.dumps(config)) == GuardedOptim.Config(track="layers")


def test_a_field_that_is_assigned_later_is_checked_too():
    config = GuardedOptim.Config()
    assert "blames" in error_of(AttributeError, setattr, config, "blames", True)
    config.gradient_clipper = GradientClipper.Config()
    assert "would never run" in error_of(ValueError, config.build)


@pytest.mark.parametrize(
    "option",
    [
        {"blame": True},
        {"watch_ranks": True},
        {"watch_loss": True},
        {"stop_on_divergence": True},
        {"on_skip": print},
        {"incident_log": "incidents.jsonl"},
        {
            "optimizer": OptimizersContainer.Config(
                optimizers=[AdamW.Config(pattern="", fused=None)]
            )
        },
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_syncs_is_refused_under_its_cuda_graph(option):
    GuardedOptim.Config(**option)
    message = error_of(ValueError, GuardedOptim.Config, **option, **{GRAPH: True})
    assert f"{GRAPH} cannot capture" in message and next(iter(option)) in message


def test_torchft_is_refused():
    from torchtitan.experiments.torchft.optimizer import TorchFTOptimizersContainer

    config = TorchFTOptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
    assert "Use TorchFTOptim" in error_of(ValueError, GuardedOptim.Config, optimizer=config)
    model = torch.nn.Linear(1, 1)
    container = config.build(model_parts=[model])
    assert "vote in TorchFT" in error_of(TypeError, GradClipper(model, 1.0).step, container)
