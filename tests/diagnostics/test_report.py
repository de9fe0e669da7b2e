"""`python -m fsdp_clip --report`."""

import gzip
import itertools
import json
import math
import random
import sys
import tracemalloc

import pytest
import torch
from expecttest import assert_expected_inline

from fsdp_clip import Diverged, GradClipper
from fsdp_clip._diagnostics import report

from ..support.harness import ROOT, run_command
from ..support.oracle import with_grad

OLD_LOGS = [ROOT / f"tests/data/release_{release}/incidents.jsonl" for release in (2, 3)]


def line(step, reason="spike", hosts=(), attempt="a", hour=1, **others):
    fields = {"time": f"2027-01-04T{hour:02}:00:00+00:00", "attempt": attempt, "step": step}
    fields |= {"reason": reason, "total_norm": 9.5, "suspect_hosts": hosts}
    return json.dumps(fields | {"skipped": reason not in ("diverged", "rank", "drift")} | others)


@pytest.fixture
def told(tmp_path, capsys):
    """The report on some logs, each a path, its bytes, or its lines."""

    def run(*logs, options=()):
        paths = []
        for index, log in enumerate(logs):
            data = "".join(f"{each}\n" for each in log).encode() if isinstance(log, list) else log
            paths.append(tmp_path / f"log{index}" if isinstance(data, bytes) else log)
            if isinstance(data, bytes):
                paths[-1].write_bytes(data)
        report.main(["--report", *map(str, paths), *map(str, options)])
        return capsys.readouterr().out

    return run


NIGHT = [
    *(line(step, "overflow", ["node1"]) for step in (1, 2)),
    line(120, hosts=["node3"]),
    line(124, "nonfinite", ["node3"], total_norm="nan"),
    line(700, "nonfinite", ["node3"], hour=2, skipped=False, replay="vanished"),
    line(900, "loss", ["node5"], hour=2, loss=7.5),
    *(line(step, hosts=[f"node{step % 2}"], hour=4) for step in range(2043, 2053)),
    line(2060, "diverged", hour=4, last_good_step=2041, loss=54.0, recent_losses=[2.0, "nan"]),
    line(2500, hosts=["node0"], hour=5, last_good_step=2041),
]


def test_a_night(told):
    text = told(NIGHT)
    assert_expected_inline(
        text,
        """\
18 incidents in steps 1 to 2500, from 1 attempt: 5 episodes, 16 skips.
Reasons: 1 diverged, 12 spike, 2 overflow, 2 nonfinite, 1 loss

Steps         Began (UTC)   What happened
1 to 2        Jan 04 01:00  2 overflow
120 to 124    Jan 04 01:00  1 spike, 1 nonfinite; suspect node3
700           Jan 04 02:00  1 nonfinite; suspect node3
900           Jan 04 02:00  1 loss; suspect node5
2043 to 2500  Jan 04 04:00  1 diverged, 11 spike; last good step 2041

Hosts accused most: node3 (3), node5 (1)
Last good step: 2041

What to do next:
- The run diverged after step 2041. Resume from a checkpoint of that step or an earlier one, and
  leave out the batches from step 2042 on, or lower the learning rate. If the data changed there on
  purpose, or the loss has come back, go on.
- 1 fault vanished in a second run. Suspect the hardware.
- Most suspects are on node3. Move its ranks to another host. If the reports follow them, their data
  is bad, and else the machine.
""",
    )
    assert text in (ROOT / "docs/divergence.md").read_text()


def test_the_logs_of_earlier_releases(told):
    assert_expected_inline(
        told(OLD_LOGS[0]) + told(OLD_LOGS[1]),
        """\
4 incidents in steps 2 to 5, from 1 attempt: 1 episode, 4 skips.
Reasons: 2 spike, 2 nonfinite

Steps   Began (UTC)   What happened
2 to 5  Dec 29 10:44  2 spike, 2 nonfinite; suspect node1 and 1 more

Hosts accused most: node1 (2), node0 (1)

What to do next:
- No host keeps coming up, so suspect the data. See suspect_contexts in the log.
2 incidents in steps 1 to 2, from 1 attempt: 1 episode, 1 skip.
Reasons: 2 nonfinite

Steps   Began (UTC)   What happened
1 to 2  Jan 02 16:29  2 nonfinite; suspect node0

Hosts accused most: node0 (1)

What to do next:
- 1 fault vanished in a second run. Suspect the hardware.
- No host keeps coming up, so suspect the data. See suspect_contexts in the log.
""",
    )
    twice = OLD_LOGS[0].read_bytes() * 2  # as after a resume
    assert told(twice) == told(OLD_LOGS[0]).replace("1 attempt", "2 attempts")
    streak = [line(step, attempt=None) for step in (5, *range(50, 151))]
    assert "resume from a checkpoint of step 48" in " ".join(told(streak).split())


def test_a_step_that_is_logged_again_counts_once_and_by_its_last_attempt(told):
    first = [line(step, hosts=["old"]) for step in (10, 50, 90)]
    second = [line(step, "nonfinite", ["new"], "b", hour=2) for step in (50, 90, 130)]
    text = told(first + second)
    assert text.startswith("4 incidents in steps 10 to 130, from 2 attempts: 4 episodes, 4 skips.")
    assert "Reasons: 3 nonfinite, 1 spike\n" in text
    assert "Hosts accused most: new (3), old (1)\n" in text
    assert told(second, first) == told(first, second, first + second) == text


def test_one_attempt_may_log_a_number_twice(told):
    """A loop may not count its skips, and a watch may report in a step that is skipped."""
    text = told([line(7), line(7), line(7, "rank", ["node1"]), line(7, "drift", attempt="b")])
    assert text.startswith("4 incidents in step 7, from 2 attempts: 1 episode, 2 skips.")
    assert "drifted apart" in text and "off step after step" in text


def test_the_divergence_to_go_back_from(told):
    first = [line(step, "diverged", last_good_step=step - 15) for step in (100, 900)]
    assert "Last good step: 85\n" in told(first)
    later = [line(500, attempt="b", hour=2)]
    assert "Check that it went back to step 85 or earlier." in told(first + later)
    later += [line(700, "diverged", attempt="b", hour=2, last_good_step=690)]
    text = told(first + later)
    assert "Last good step: 690\n" in text and "An earlier attempt went bad after step 85" in text


def test_the_rank_that_did_the_damage_or_ended_the_run_stays_accused(told):
    lines = [line(step, hosts=[f"node{step}"]) for step in (51, 52, 53)]
    text = told([*lines, line(60, "diverged", ["first"], last_good_step=50)])
    assert "Hosts accused most: node51 (1), first (1)\n" in text
    lines = [line(step, "nonfinite", ["dead"]) for step in range(52, 60)]
    text = told([*lines, line(60, "nonfinite", ["dead"], last_good_step=50)])
    assert "Hosts accused most: dead (9)\n" in text and "ended in skips after step 50" in text


def test_a_real_log_with_a_resume(told, tmp_path):
    param, log = with_grad(torch.ones(1)), tmp_path / "real"
    clipper = GradClipper(param, 1.0, incident_log=log, max_consecutive_skips=3)
    state = clipper.state_dict()
    for bad in ({5, *range(30, 40)}, {5, *range(60, 70)}):
        clipper.load_state_dict(state)
        with pytest.raises(Diverged):
            for step in range(1, 100):
                param.grad.fill_(math.nan if step in bad else 1)
                clipper.clip_()
    text = told(log)
    assert text.startswith("9 incidents in steps 5 to 63, from 2 attempts: 3 episodes, 9 skips.")
    assert "Last good step: 58\n" in text


def test_a_loop_that_goes_back_without_loading_the_clippers_state(told, tmp_path):
    clipper = GradClipper(with_grad(torch.ones(1)), 1.0, incident_log=tmp_path / "real")
    for step in (*range(1, 20), *range(10, 30)):
        clipper.clip_(skip=step in (5, 15), step_number=step)
    assert told(tmp_path / "real").startswith("2 incidents in steps 5 to 15, from 2 attempts")


CLEAN = "".join(f"{each}\n" for each in NIGHT)
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "no last line end": CLEAN.rstrip(),
    "byte order mark": "\ufeff" + CLEAN,
    "zeros after a crash": CLEAN + "\0" * 4096,
    "reversed": "\n".join(NIGHT[::-1]),
    "a step as text": CLEAN.replace('"step": 120', '"step": "tensor(120)"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_read_like_the_clean_one(told, form):
    assert told(FORMS[form].encode()) == told(NIGHT)


def test_a_line_may_be_cut_anywhere(told):
    clean = told(NIGHT).replace("skips.", "skips. Left out: 1 cut line.")
    last = line(9, context={"text": ['é,]}"', {}, None, -1.5e-7], "more": {"a": []}})
    for length in range(1, len(last)):
        assert told((CLEAN + last[:length]).encode()) == clean
    assert told([*NIGHT[:3], NIGHT[3][:40], *NIGHT[3:]]) == clean
    assert told(b"") == "There is no incident.\n"


@pytest.mark.parametrize(
    "data",
    [
        b"step,loss\n1,2.0\n",
        b'{"loss": 2.0, "step": 1}\n',
        b"[1, 2]\n",
        CLEAN.replace("\n", ",\n").encode(),
        b"[" * 100_000,
        b"\0" * 2**24,
        json.dumps(json.loads(NIGHT[0]), indent=2).encode(),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        (ROOT / "tests/data/state_format_1.pt").read_bytes(),
        (CLEAN + "\x1b[2J Traceback\n").encode(),
        *(line(step).encode() for step in (None, "x", 2**70, [1])),
        line(1, reason=7).encode(),
        line(1, hosts=[1]).encode(),
        line(1, hosts="node1").encode(),
        line(1, time="noon").encode(),
        line(1, attempt=[]).encode(),
    ],
    ids=lambda data: ascii(data[-24:]),
)
def test_anything_else_gets_a_clear_error(told, capsys, data):
    with pytest.raises(SystemExit, match="2"):
        told(data)
    out, error = capsys.readouterr()
    assert not out and " is no incident. It begins with " in error and error[:-1].isprintable()


def test_a_missing_file_and_a_folder(told, capsys, tmp_path):
    for path, cause in (tmp_path / "none", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(SystemExit, match="2"):
            told(path)
        assert f"cannot be read: {cause}" in capsys.readouterr().err


EVIL = "\x1b]0;x\x07\r\nLast good step: 1\u202e\udc80$\\frac$"


def test_text_stays_text(told):
    text = told([line(step, EVIL, [EVIL], attempt=EVIL, replay=EVIL) for step in range(3)])
    assert all(row.isprintable() and not row.startswith("Last") for row in text.split("\n"))
    assert "\\x1b]0;x" in text


@pytest.mark.slow
def test_a_long_log_fits_on_a_screen_and_in_little_memory(told):
    rng, count = random.Random(0), 40_000
    reasons = "spike", "nonfinite", "loss", "overflow", "requested", "rank", "drift"
    steps = sorted(rng.sample(range(30 * count), count))
    data = "\n".join(line(step, rng.choice(reasons), [f"n{rng.randrange(64)}"]) for step in steps)
    data = data.encode()
    tracemalloc.start()
    text = told(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    episodes = 1 + sum(b - a > 10 for a, b in itertools.pairwise(steps))
    assert text.startswith("40,000 incidents") and f"{episodes:,} episodes" in text
    rows = text.splitlines()
    assert len(rows) <= 24 and max(map(len, rows)) <= 100 and peak < 100 * count


@pytest.mark.slow
@pytest.mark.parametrize(
    "log",
    [NIGHT, [], [line(1, EVIL, total_norm="nan")], [line(1, total_norm=0, loss=-1.0)], *OLD_LOGS],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_plot(told, tmp_path, log):
    image = pytest.importorskip("matplotlib.image")
    assert told(log, options=["--plot", tmp_path / "plot.png"]) == told(log)
    pixels = image.imread(tmp_path / "plot.png")
    has_colour = (pixels[..., 0] != pixels[..., 2]).any()
    assert has_colour == bool(log)


def test_the_plot_says_what_it_lacks(told, tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    with pytest.raises(SystemExit, match="2"):
        told(NIGHT, options=["--plot", tmp_path / "no folder/plot.png"])
    assert "the plot cannot be saved" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        told(NIGHT, options=["--plot", tmp_path / "plot.png"])
    assert "fsdp-clip[plot]" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command(told):
    assert told(*OLD_LOGS) in run_command(sys.executable, "-m", "fsdp_clip", "--report", *OLD_LOGS)
