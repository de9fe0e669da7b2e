"""The audit on scripts that are right and on scripts that are broken, as their weights tell."""

import pytest

from ..support.scripts import fork_script
from .runs import AUDITED, PATCHED, PLAIN, Output

# The ranks, the script's arguments, the verdicts, and some words of the first.
OK = "ok ok ok"
RIGHT = [
    (2, "ddp one_call", OK, ""),
    (2, "ddp one_call with-grad", OK, ""),
    (2, "ddp one_call reversed-on-rank-1", OK, ""),
    (2, "ddp one_call vectors", OK, "it leaves out 3 of the model's parameters"),
    (2, "ddp one_call all scaled unscaled", OK, ""),
    (2, "ddp two_calls", OK, ""),
    (2, "averaged-by-hand one_call trainable", OK, ""),
    (2, "fsdp1 method", OK, ""),
    (4, "fsdp1 local_norms_summed with-grad", OK, ""),
    (2, "fsdp1 measure_then_sum", "unsure unsure unsure ok ok ok", "only measures"),
    (2, "fully_shard one_call", OK, ""),
    (2, "fully_shard one_call kept forward", OK, ""),
    (2, "fully_shard private_names", OK, ""),
    (4, "hsdp one_call", OK, ""),
    (2, "mixed two_calls", OK, ""),
    (2, "mixed two_calls_with_copies_of_the_norm", OK, ""),
    (2, "mixed two_calls_beside_a_log", OK, ""),
    (2, "mixed by_hand", OK, ""),
    (4, "two-meshes two_calls", OK, ""),
    (2, "pipeline two_calls", OK, ""),
    (4, "pipeline-ddp two_calls", OK, ""),
    (4, "pipeline-uneven two_calls", OK, ""),
    (4, "pipeline-frozen two_calls", OK, "ranks [2, 3] of 4"),
    (2, "pipeline-frozen one_call filter", OK, ""),
]
WRONG, UNSURE, DRIFTING = "wrong wrong wrong", "unsure unsure unsure", "wrong unsure unsure"
BROKEN = [
    (2, "ddp-bypassed one_call", DRIFTING, "not synced"),
    (2, "ddp one_call used-up-filter", WRONG, "used up"),
    (2, "ddp one_call used-up-generator", WRONG, "used up"),
    (2, "ddp one_call used-up-chain", WRONG, "used up"),
    (2, "ddp one_call twice", WRONG, "twice"),
    (2, "ddp one_call short-on-rank-1", UNSURE, ""),
    (2, "ddp one_call none-on-rank-0", UNSURE, "its list has none"),
    (2, "ddp one_call all scaled", WRONG, "loss scale of 1024"),
    (2, "ddp two_calls all scaled", WRONG, "loss scale of 1024"),
    (2, "ddp local_norms_summed", WRONG, "counts some gradients twice"),
    (2, "ddp generator_for_both", WRONG, "used up"),
    (2, "fsdp1 one_call", WRONG, "plain shards"),
    (4, "fsdp1 one_call with-grad", WRONG, "without --audit"),
    (2, "fsdp1 one_call vectors", WRONG, "without --audit"),
    (2, "fsdp1 one_call none-on-rank-0", WRONG, "plain shards"),
    (2, "fsdp1 two_calls", WRONG, "plain shards"),
    (2, "fully_shard one_call stale", WRONG, "stale"),
    (2, "fully_shard one_call all forward", WRONG, "without --audit"),
    (2, "fully_shard one_call trainable forward", WRONG, "The true norm is"),
    (2, "fully_shard one_call with-grad forward", UNSURE, "copies"),
    (2, "fully_shard local_shards", WRONG, "leaves out"),
    (2, "mixed first_mesh_measured", WRONG, "leaves out"),
    (2, "mixed first_mesh_scaled", WRONG, "no call scales"),
    (2, "mixed two_calls stale", UNSURE, "may be stale"),
    (2, "mixed-unsynced two_calls", DRIFTING, "not synced"),
    (2, "pipeline one_call used-up-filter", WRONG, "pp_mesh"),
    (2, "pipeline one_call", UNSURE, "over all ranks that called"),
    (4, "pipeline-uneven without_the_stages", UNSURE, "pp_mesh"),
    (4, "pipeline-ddp local_norms_summed", UNSURE, "pp_mesh"),
]


def run(through, world, arguments):
    output = Output(fork_script(world, *through, "tests/audit/matrix.py", *arguments, deadline=60))
    assert len(output.ranks) == world, output
    return output


def audit(world, arguments, verdicts, words):
    audited = run(AUDITED, world, arguments)
    assert sorted(audited.verdicts) == sorted(verdicts.split()), audited
    assert words in audited.reports[0] and "tests/audit/matrix.py:" in audited.reports[0], audited
    assert len(audited.summaries) == 1, audited
    return audited


@pytest.mark.parametrize(("world", "script", "verdicts", "words"), RIGHT)
def test_a_right_script_is_not_wrong(world, script, verdicts, words):
    audited = audit(world, script.split(), verdicts, words)
    assert audited.is_right() and audited.ranks == run(PLAIN, world, script.split()).ranks


@pytest.mark.parametrize(("world", "script", "verdicts", "words"), BROKEN)
def test_a_broken_script_is_not_ok_and_its_cures_work(world, script, verdicts, words):
    layout, clip, *rest = arguments = script.split()
    audited = audit(world, arguments, verdicts, words)
    assert not audited.is_right()
    cure = audited.reports[0].partition("Cure: ")[2]
    cured = []
    if "without --audit" in cure:
        cured.append(run(PATCHED, world, arguments))
    if "scaler.unscale_(optimizer)" in cure:
        cured.append(run(PLAIN, world, [*arguments, "unscaled"]))
    if "run the forward through the wrapper" in cure:
        cured.append(run(PLAIN, world, [layout.partition("-")[0], clip]))
    if "vectors" in rest:
        cured.append(run(PLAIN, world, [layout, "the_cure_for_a_part", *rest]))
    elif "fsdp_clip.clip_grad_norm_(model, max_norm)" in cure:
        cured.append(run(PLAIN, world, [layout, "the_cure", *rest]))
    assert cured and all(each.is_right() for each in cured), audited
