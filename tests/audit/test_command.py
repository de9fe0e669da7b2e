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
    ],
)
def test_it_behaves_as_python_does(tmp_path, arguments, ending, status):
    (tmp_path / "package").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "package" / name).write_text(CLIP + SURROUNDINGS + ending)
    expected = run_command(sys.executable, *arguments, cwd=tmp_path, status=status)
    *lines, summary = ours(tmp_path, *arguments, status=status).splitlines(keepends=True)
    assert "".join(lines) == expected
    assert summary.startswith("fsdp_clip summary: It replaced the clip at package/")


def test_a_syntax_error_and_a_missing_module(tmp_path):
    (tmp_path / "train.py").write_text("x = (\n")
    for arguments in (["train.py"], ["-m", "nowhere"]):
        expected = run_command(sys.executable, *arguments, cwd=tmp_path, status=1)
        assert ours(tmp_path, *arguments, status=1) == expected


def test_one_process_is_patched_or_audited(tmp_path):
    (tmp_path / "train.py").write_text(CLIP + "print(norm)")
    site = f"{tmp_path / 'train.py'}:6"
    expected = f"tensor(5.)\nfsdp_clip summary: It replaced the clip at {site}.\n"
    assert forked(tmp_path / "train.py") == expected
    verdict, *_, norm, summary = forked("--audit", tmp_path / "train.py").splitlines()
    assert summary == f"fsdp_clip summary: It judged the clip at {site}: 1 ok."
    assert verdict.startswith("fsdp_clip audit: ok") and norm == "tensor(5., dtype=torch.bfloat16)"


def test_it_says_when_it_saw_no_clip(tmp_path):
    (tmp_path / "train.py").write_text("")
    assert ours(tmp_path, "train.py").startswith("fsdp_clip saw no clip")


def test_help_and_wrong_arguments():
    assert "torchrun --nproc-per-node 8 -m fsdp_clip" in forked("--help")
    assert "name the script" in forked("--audit", status=2)
    assert "--adit is no option of ours" in forked("--adit", "train.py", status=2)
    assert "--strict needs --audit" in forked("--strict", "train.py", status=2)
    assert "there is no such file" in forked("train.py", status=2)


@pytest.mark.parametrize(
    ("script", "status", "summary"),
    [
        (CLIP, 0, "1 ok."),
        (CLIP + "raise SystemExit", 0, "1 ok."),
        (CLIP + "clip_grad_norm_(filter(None, iter([])), 1.0)", 0, "it saw no gradient."),
        (CLIP.replace("3.0", "torch.nan"), 3, "where the gradients were not finite."),
        (CLIP.replace("3.0, 4.0", "0, 0"), 3, "where the gradients were 0."),
        (CLIP.replace("bfloat16", "half").replace("3.0, 4.0", "6e4, 6e4"), 3, "1 wrong."),
        (CLIP.replace("3.0", "torch.nan") + "raise SystemExit(7)", 7, "were not finite."),
        ("", 3, "that the patch does not reach."),
    ],
    ids=["ok", "exit", "an idle site", "nan", "zero", "wrong", "failure", "no clip"],
)
def test_strict_and_the_summary(tmp_path, script, status, summary):
    (tmp_path / "train.py").write_text(script)
    output = forked("--audit", "--strict", tmp_path / "train.py", status=status)
    assert output.splitlines()[-1].endswith(summary)


def test_the_patch_leaves_two_calls_alone_and_says_so_once(tmp_path):
    script = CLIP.replace("norm = clip_grad_norm_(weight, 1.0)", "for _ in range(3):")
    script += "    torch.nn.utils.clip_grads_with_norm_(weight, 1.0, torch.tensor(2.0))\n"
    (tmp_path / "train.py").write_text(script + "print(weight.grad.tolist())")
    notice, grad, summary = forked(tmp_path / "train.py").splitlines()
    assert "leaves the clip in two calls at" in notice and grad == "[0.375, 0.5]"
    assert "It did not replace clip_grads_with_norm_ at" in summary


def test_the_cure_for_a_compiled_clip_lets_the_audit_see_it(tmp_path):
    compiled = "torch.compile(lambda: clip_grad_norm_(weight, 1.0), fullgraph=True)()"
    (tmp_path / "train.py").write_text(CLIP.replace("clip_grad_norm_(weight, 1.0)", compiled))
    command = sys.executable, "-m", "fsdp_clip", "--audit", "--strict", tmp_path / "train.py"
    assert run_command(*command, TORCHDYNAMO_DISABLE="1").endswith(": 1 ok.\n")


PARENT = """
import subprocess, sys
for child in sys.argv[1:]:
    print("code", subprocess.run([sys.executable, child]).returncode, flush=True)
"""
WITHOUT_TORCH = """
import sys
loaded = {name for name in sys.modules if not name.startswith("__") and "import_hook" not in name}
import importlib.util, os
assert importlib.util.find_spec("torch").origin
print(sys.path[1:], sorted(loaded), getattr(sys.modules.get("sitecustomize"), "OWNER", None))
"""


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_child_without_torch_loads_nothing_but_the_users_sitecustomize(tmp_path, has_its_own):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "child.py").write_text(WITHOUT_TORCH)
    if has_its_own:
        (tmp_path / "sitecustomize.py").write_text("OWNER = 'the user'")
    script, options = ("parent.py", "child.py"), {"cwd": tmp_path, "PYTHONPATH": str(tmp_path)}
    expected = run_command(sys.executable, *script, **options)
    assert ("the user" in expected) == has_its_own
    output = run_command(sys.executable, "-m", "fsdp_clip", *script, **options)
    assert output.partition("fsdp_clip saw no clip")[0] == expected


def test_children_keep_their_exit_codes_and_their_verdicts_count(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "right.py").write_text("import fsdp_clip" + CLIP + "raise SystemExit(5)")
    overflow = CLIP.replace("bfloat16", "half").replace("3.0, 4.0", "6e4, 6e4")
    (tmp_path / "broken.py").write_text("import torch.distributed.fsdp" + overflow)
    output = ours(tmp_path, "--audit", "--strict", "parent.py", "right.py", "broken.py", status=3)
    assert [line for line in output.splitlines() if line.startswith("code")] == ["code 5", "code 0"]
    assert output.count("fsdp_clip summary") == 1
    assert output.endswith("It judged the clip at broken.py:6 and right.py:6: 1 wrong, 1 ok.\n")
