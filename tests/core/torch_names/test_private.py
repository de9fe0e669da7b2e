"""Where the package uses private names of torch, and whether this torch has the optional ones.

The tests of each feature check what the names mean. test_absent.py checks what losing one costs.
"""

import ast
import operator

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_clip import _compile
from fsdp_clip._audit import patch
from fsdp_clip._core import internals

from ...support.harness import run_ranks
from ...support.layouts import build
from .hiding import PACKAGE, optional_names

# Each is the one home of the private names of one part of torch, or of one framework.
HOMES = {
    "_core/internals.py",
    *("_core/wrappers/fully_shard.py", "_core/wrappers/fsdp1.py", "_core/wrappers/ddp.py"),
    *("_compile.py", "_guard/scaler_tracker.py", "_guard/optimizers.py", "_diagnostics/probes.py"),
    *("_audit/patch.py", "_audit/call.py", "_audit/command.py"),
}


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    ours = {"_make", "_replace", "_rule", "_ranks"}  # of NamedTuple, and of our old pickles
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            ours.add(node.attr)
    found = []
    for path, tree in trees.items():
        if path.parent.name == "integrations" or path.relative_to(PACKAGE).as_posix() in HOMES:
            continue
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Attribute) and node.attr not in ours:
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            found += [f"{path.name}: {n}" for n in names if n[0] == "_" and n[:2] != "__"]
    assert found == []


def test_this_torch_has_every_name_that_we_could_do_without():
    """A default stands in for these in silence, which costs speed or a feature."""
    paths = optional_names()
    assert len(paths) > 8
    assert [path for path in paths if internals.resolve_or(None, path) is None] == []
    assert (torch.__version__ >= "2.13") == _compile.CAN_TRACE


def test_the_two_halves_of_torchs_clip():
    for public, private in (patch.MEASURE, patch.SCALE):
        assert getattr(*public) is getattr(*private)


def test_where_wrappers_keep_their_module():
    layer = torch.nn.Linear(1, 1)
    for wrapper in (torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)):
        assert set(dict(wrapper.named_children())) < internals.WRAPPER_ATTRIBUTES


def _unsharded_copies(device):
    job = build("fsdp2", device).backward()
    records = job.model._get_fsdp_state()._fsdp_param_group.fsdp_params
    copies = [record.unsharded_param for record in records]
    job.model.load_state_dict(job.model.to(device).state_dict())
    job.loss().backward()
    assert all(map(operator.is_, copies, (record.unsharded_param for record in records)))


def test_fully_shards_unsharded_copies_last_as_we_keep_them_between_calls():
    run_ranks(2, _unsharded_copies)
