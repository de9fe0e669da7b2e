import dataclasses
import inspect
import sys
import types

import pytest
import torch
from expecttest import assert_expected_inline

from fsdp_clip import GradClipper
from fsdp_clip.integrations._adapter import HostedClipper
from fsdp_clip.integrations._pretraining import CommonOptions, UnsyncedClipper

from ..support.oracle import error_of, with_grad


@pytest.mark.parametrize("version", ["0.3.9", "99.0.0.dev1"])
@pytest.mark.parametrize("framework", ["transformers", "lightning", "torchtitan", "accelerate"])
def test_an_unsupported_release_fails_at_import(monkeypatch, framework, version):
    monkeypatch.setitem(sys.modules, framework, types.SimpleNamespace(__version__=version))
    monkeypatch.delitem(sys.modules, f"fsdp_clip.integrations.{framework}", raising=False)
    with pytest.raises(ImportError, match=f"supports {framework}>=.* but {version} is installed"):
        __import__(f"fsdp_clip.integrations.{framework}")


def test_a_missing_framework_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    monkeypatch.delitem(sys.modules, "fsdp_clip.integrations.lightning", raising=False)
    assert_expected_inline(
        error_of(ImportError, __import__, "fsdp_clip.integrations.lightning"),
        """This adapter needs lightning: pip install "lightning>=2.6,<3.0\"""",
    )


def test_olmo_cores_release_is_checked_too(monkeypatch):
    monkeypatch.delitem(sys.modules, "fsdp_clip.integrations.olmo_core", raising=False)
    monkeypatch.setitem(sys.modules, "olmo_core", types.ModuleType("olmo_core"))
    monkeypatch.setitem(sys.modules, "olmo_core.version", types.SimpleNamespace(VERSION="2.4.0"))
    message = error_of(ImportError, __import__, "fsdp_clip.integrations.olmo_core")
    assert "supports ai2-olmo-core>=3.0,<4.0, but 2.4.0 is installed" in message

    monkeypatch.delitem(sys.modules, "olmo_core.version")
    monkeypatch.setitem(sys.modules, "olmo_core", None)
    message = error_of(ImportError, __import__, "fsdp_clip.integrations.olmo_core")
    assert 'pip install "ai2-olmo-core>=3.0,<4.0"' in message


def test_the_trainers_configurations_have_every_option_of_the_clipper():
    options = dict(inspect.signature(GradClipper).parameters)
    for name in ("parameters", "max_norm", "pp_mesh", "process_group"):  # the adapters' own part
        del options[name]
    defaults = {field.name: field.default for field in dataclasses.fields(CommonOptions)}
    assert defaults == {name: each.default for name, each in options.items()}


def test_an_adapters_log_stays_where_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host = HostedClipper(1.0, {"incident_log": "folder/log"})
    monkeypatch.chdir("folder")
    host.bind([with_grad(torch.ones(1))], is_leader=False)
    host.clipper.clip_(skip=True)
    assert [path.name for path in (tmp_path / "folder").iterdir()] == ["log"]


def test_a_configuration_makes_no_folder_until_its_trainer_is_built(tmp_path):
    options = {field.name: field.default for field in dataclasses.fields(CommonOptions)}
    host = UnsyncedClipper(1.0, options | {"incident_log": tmp_path / "folder/log"})
    assert not (tmp_path / "folder").exists()
    host.bind_to_world([], None)
    assert (tmp_path / "folder").is_dir()
