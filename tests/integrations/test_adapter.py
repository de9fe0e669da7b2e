import dataclasses
import inspect
import sys
import types

import pytest
from expecttest import assert_expected_inline

from fsdp_clip import GradClipper
from fsdp_clip.integrations._pretraining import Options

from ..support.oracle import error_of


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
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    assert defaults == {name: each.default for name, each in options.items()}
