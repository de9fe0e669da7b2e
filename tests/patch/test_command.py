"""`python -m fsdp_clip SCRIPT` beside `python SCRIPT`, in one process."""

import sys

import pytest

from ..support.harness import run_command
from ..support.scripts import fork_script

CLIP = """
import torch
from torch.nn.utils import clip_grad_norm_
weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
weight.grad = torch.tensor([3.0, 4.0], dtype=torch.bfloat16)
norm = clip_grad_norm_(weight, 1.0)
"""
SURROUNDINGS = """
import atexit, os, pickle, sys
path = [p for p in sys.path if not os.path.basename(p).startswith("tmp")]  # an old FSDP adds one
class Own: pass
print(sys.argv, path, __name__, __file__, __spec__ and __spec__.name, __package__)
print(type(pickle.loads(pickle.dumps(Own()))) is Own, vars(sys.modules["__main__"]) is globals())
atexit.register(lambda: print(hasattr(sys.modules["__main__"], "Own")))
"""


def ours(folder, *arguments, status=0):
    return run_command(sys.executable, "-m", "fsdp_clip", *arguments, cwd=folder, status=status)


def forked(*arguments, status=0):
    return fork_script(1, "-m", "fsdp_clip", *arguments, status=status)


@pytest.mark.parametrize(
    ("arguments", "ending", "status"),
    [
        (["package/train.py", "--audit", "-m", "a b"], "", 0),
        (["-m", "package.train", "--help"], "sys.exit(7)", 7),
        (["-m", "package"], "1 / 0", 1),
        (["package"], "sys.exit('a message')", 1),
        (["package/train.py"], "def fail():\n    {}[0]\nfail()", 1),
    ],
)
def test_it_behaves_as_python_does(tmp_path, arguments, ending, status):
    (tmp_path / "package").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "package" / name).write_text(CLIP + SURROUNDINGS + ending)
    expected = run_command(sys.executable, *arguments, cwd=tmp_path, status=status)
    assert ours(tmp_path, *arguments, status=status) == expected


def test_a_syntax_error_and_a_missing_module(tmp_path):
    (tmp_path / "train.py").write_text("x = (\n")
    for arguments in (["train.py"], ["-m", "nowhere"]):
        expected = run_command(sys.executable, *arguments, cwd=tmp_path, status=1)
        assert ours(tmp_path, *arguments, status=1) == expected


def test_one_process_is_patched_or_audited(tmp_path):
    (tmp_path / "train.py").write_text(CLIP + "print(norm)")
    assert forked(tmp_path / "train.py") == "tensor(5.)\n"
    verdict, *_, norm = forked("--audit", tmp_path / "train.py").splitlines()
    assert verdict.startswith("fsdp_clip audit: ok") and norm == "tensor(5., dtype=torch.bfloat16)"


def test_it_says_when_it_saw_no_clip(tmp_path):
    (tmp_path / "train.py").write_text("")
    assert ours(tmp_path, "train.py").startswith("fsdp_clip saw no clip")


def test_help_and_wrong_arguments():
    assert "torchrun --nproc-per-node 8 -m fsdp_clip" in forked("--help")
    assert "name the script" in forked("--audit", status=2)
    assert "--adit is no option of ours" in forked("--adit", "train.py", status=2)
    assert "there is no such file" in forked("train.py", status=2)
