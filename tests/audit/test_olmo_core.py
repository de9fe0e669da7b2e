"""The audit in OLMo-core's own Trainer, under a real torchrun. Run scripts/test-olmo-core."""

import re
from importlib.util import find_spec

import pytest

from ..support.harness import ROOT, torchrun
from ..support.oracle import near
from .runs import PLAIN, STRICT, Output

pytestmark = pytest.mark.skipif(not find_spec("olmo_core"), reason="needs OLMo-core")


def without_numbers(report):
    return re.sub(r"\d+", "0", report)


@pytest.mark.parametrize(("layout", "world"), [("fsdp", 2), ("ddp", 2), ("hsdp", 4), ("tp", 4)])
def test_its_clip_is_ok_and_the_run_does_not_change(layout, world, tmp_path):
    script = "tests/audit/unaware_olmo_core.py", layout
    audited = Output(torchrun(world, *script, tmp_path / "audited", through=STRICT))
    plain = Output(torchrun(world, *script, tmp_path / "plain", through=PLAIN))
    assert len(plain.ranks) == world and audited.ranks == plain.ranks
    assert audited.verdicts == ["ok"] * 3, audited
    true_norms = [float(re.search(r"true norm is (\S+)\.", each)[1]) for each in audited.reports]
    assert true_norms == near(plain.ranks[0]["norms"][:3], 1e-4)
    if layout == "fsdp":
        page = without_numbers((ROOT / "docs/audit.md").read_text())
        assert without_numbers(audited.reports[0]) in page, audited.reports[0]
        assert without_numbers(audited.summaries[0]) in page
