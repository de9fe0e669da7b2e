import sys
import types

import pytest
from expecttest import assert_expected_inline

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
