"""What `import fsdp_clip` needs. scripts/check-package tests the built package."""

import inspect
import re
import sys
import typing

import pytest

import fsdp_clip

from .support.harness import ROOT, run_command

_USE = """
import fsdp_clip
model = torch.nn.Linear(1, 2, bias=False)
model.weight.grad = torch.tensor([[3.0], [4.0]])
assert fsdp_clip.validate(model).ok
clipper = fsdp_clip.GradClipper(model, 10.0, track="layers")
assert clipper.clip_().total_norm == fsdp_clip.clip_grad_norm_(model, 1.0) == 5
"""


def test_importing_pulls_in_no_framework():
    script = f"""
import sys, torch
{_USE}
import fsdp_clip.integrations
print(*{{"transformers", "accelerate", "lightning", "torchtitan", "olmo_core", "matplotlib"}} & set(sys.modules), "done")
"""
    assert run_command(sys.executable, "-c", script).splitlines()[-1] == "done"


def test_diagnostics_and_the_audit_load_on_first_use():
    script = """
import sys, torch, fsdp_clip
def loaded():
    names = {name.split(".")[1] for name in sys.modules if name.startswith("fsdp_clip.")}
    print(sorted(names & {"_audit", "_diagnostics"}))
model = torch.nn.Linear(1, 1)
model(torch.ones(1)).backward()
fsdp_clip.clip_grad_norm_(model, 1.0)
clipper = fsdp_clip.GradClipper(model, 1.0, track="layers", skip_above=fsdp_clip.Sigmas())
clipper.step(torch.optim.SGD(model.parameters())).metrics()
loaded()
from fsdp_clip import validate
loaded()
from fsdp_clip import *
loaded()
"""
    lines = run_command(sys.executable, "-c", script).splitlines()[-3:]
    assert lines == ["[]", "['_diagnostics']", "['_audit', '_diagnostics']"]
    assert not hasattr(fsdp_clip, "validates")


@pytest.mark.parametrize("name", fsdp_clip.__all__)
def test_docstrings_describe_every_argument(name):
    public = getattr(fsdp_clip, name)
    own = vars(public).items() if inspect.isclass(public) else []
    methods = [getattr(public, key) for key, value in own if callable(value) and key[0] != "_"]
    is_a_report = name in ("ClipResult", "Explanation", "Incident", "ValidationReport", "Diverged")
    for each in methods if is_a_report else [public, *methods]:
        described = re.findall(r"^    ([\w, ]+):", inspect.getdoc(each), re.MULTILINE)
        arguments = set(inspect.signature(each).parameters) - {"self"}
        assert arguments == set(re.findall(r"\w+", " ".join(described))), each


def test_a_torch_built_without_distributed_support():
    """Simulated: torch.distributed is imported anew, as it would be without its C++ half."""
    script = f"""
import sys, torch, torch._dynamo
del torch._C._c10d_init
for name in [name for name in sys.modules if name.startswith("torch.distributed")]:
    del sys.modules[name]
for name in ("fsdp", "tensor", "distributed_c10d", "_functional_collectives"):
    sys.modules[f"torch.distributed.{{name}}"] = None
import torch.distributed
assert not torch.distributed.is_available() and not hasattr(torch.distributed, "all_reduce")
{_USE}
print("done")
"""
    assert run_command(sys.executable, "-c", script).splitlines()[-1] == "done"


def test_the_version_is_the_packages():
    assert f'\nversion = "{fsdp_clip.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("name", fsdp_clip.__all__)
def test_tools_can_read_the_source_and_the_annotations(name):
    public = getattr(fsdp_clip, name)
    assert re.search(rf"^(class|def) {name}\b", inspect.getsource(public), re.M)
    methods = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else []
    for each in (public, *(method for _, method in methods)):
        assert set(getattr(each, "__annotations__", ())) <= set(typing.get_type_hints(each))
