"""The command on scripts that know nothing of us. The first test has a real torchrun."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

from ..support.harness import ROOT, torchrun
from ..support.oracle import near
from ..support.scripts import fork_script
from .runs import AUDITED, PATCHED, PLAIN, Output


class Run(Output):
    def __init__(self, through, *arguments, world=2, real=False, **options):
        script = "unaware_frameworks.py" if len(arguments) > 1 else "unaware.py"
        command = f"tests/audit/{script}", *arguments
        if real:
            super().__init__(torchrun(world, *command, through=through, CUDA_VISIBLE_DEVICES=""))
        else:
            super().__init__(fork_script(world, *through, *command, **options))
        self.modules = [name for result in self.ranks for name in result.pop("modules")]
        assert len(self.ranks) == (0 if options.get("status") else world), self.text

    def is_right(self):
        return all(
            result["norms"] == near(result["true_norms"]) and result["distance"] < 1e-6
            for result in self.ranks
        )


def test_torchs_function_under_fsdp1_is_found_wrong_and_cured():
    plain = Run(PLAIN, "fsdp1")
    audited, patched = (Run(through, "fsdp1", real=True) for through in (AUDITED, PATCHED))
    assert patched.is_right() and not plain.is_right() and not patched.reports
    assert audited.ranks == plain.ranks and audited.verdicts == ["wrong"] * 3
    assert not patched.modules + audited.modules
    assert f"The true norm is {plain.ranks[0]['true_norms'][0]:.6g}" in audited.reports[0]
    report = re.sub(r"tests/audit/unaware.py:\d+", "train.py:57", audited.reports[0])
    assert_expected_inline(
        report,
        """\
fsdp_clip audit: wrong. torch.nn.utils.clip_grad_norm_ at train.py:57 gave 0.58382 on rank 0. The true norm is 1.24317.
  Likely cause: FSDP1's parameters are plain shards, so each rank measured only its own.
  Cure: Run the same command without --audit, or call fsdp_clip.clip_grad_norm_(model, max_norm).
  Covered: ranks [0, 1] of 2.""",
    )
    assert report in (ROOT / "README.md").read_text()


def test_mixed_meshes_crash_torch_and_the_audit_says_why_first():
    audited = Run(AUDITED, "mixed", status=1)
    assert audited.verdicts == ["wrong"] and "only some are DTensors" in audited.reports[0]
    assert "is about to raise" in audited.reports[0]
    assert audited.text.index("fsdp_clip audit") < audited.text.index("Traceback")
    assert Run(PATCHED, "mixed").is_right()


@pytest.mark.parametrize("setup", ["fully_shard", "fsdp1-method", "ddp", "bf16"])
def test_a_normal_run_raises_no_alarm_and_keeps_its_weights(setup):
    audited = Run(AUDITED, setup)
    assert audited.ranks == Run(PLAIN, setup).ranks
    assert audited.verdicts == ["ok"] * 3
    assert setup == "bf16" or Run(PATCHED, setup).is_right()


@pytest.mark.parametrize("setup", ["rank-0", "rank-0-of-fsdp1"])
def test_a_clip_on_rank_0_alone_does_not_hang(setup, monkeypatch):
    monkeypatch.setattr("fsdp_clip._audit.via_store.PATIENCE", 2.0)
    audited = Run(AUDITED, setup, deadline=90)
    assert set(audited.verdicts) == {"unsure"} and audited.ranks == Run(PLAIN, setup).ranks


@pytest.mark.parametrize(
    ("framework", "version", "verdict"),
    [
        ("accelerate", 1, "wrong"),
        ("accelerate", 2, "ok"),
        ("trainer", 1, "ok"),
        ("trainer", 2, "ok"),
    ],
)
def test_frameworks(framework, version, verdict):
    pytest.importorskip("transformers")
    audited = Run(AUDITED, framework, version)
    assert audited.verdicts == [verdict] * 3 and audited.is_right() == (verdict == "ok")
    assert audited.ranks == Run(PLAIN, framework, version).ranks
    patched = Run(PATCHED, framework, version)
    assert patched.is_right() and "saw no clip" not in patched.text


def test_trainer_under_ddp_and_in_two_calls_on_mixed_meshes():
    transformers = pytest.importorskip("transformers")
    audited = Run(AUDITED, "trainer", "ddp")
    assert audited.verdicts == ["ok"] * 3 and audited.is_right()
    assert "accelerator.clip_grad_norm_ at transformers/trainer.py:" in audited.reports[0]
    can_mix = torch.__version__ >= "2.7"  # before, fully_shard could leave no parameter alone
    if can_mix and hasattr(transformers.Trainer, "_mixed_mesh_grad_norm"):
        audited = Run(AUDITED, "trainer", "mixed")
        assert audited.verdicts == ["ok"] * 3 and audited.is_right()
        assert "clip_grads_with_norm_ at transformers/trainer.py:" in audited.reports[0]
        assert audited.ranks == Run(PLAIN, "trainer", "mixed").ranks


def test_a_used_up_filter_under_accelerate_as_in_lora_examples():
    pytest.importorskip("accelerate")
    audited = Run(AUDITED, "lora", "ddp")
    assert audited.verdicts == ["wrong"] * 3 and not audited.is_right()
    assert "used up" in audited.reports[0] and "without --audit" not in audited.reports[0]
