"""The examples and the benchmark."""

import contextlib
import io
import json
import os
import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from .integrations.training import save_a_tiny_model
from .support.harness import GPUS, ROOT, run_ranks, torchrun
from .support.oracle import near

sys.path.append(str(ROOT / "examples"))
import tiny_transformer


def numbers(name, output):
    return [float(value) for value in re.findall(rf"^step.* {name} ([\d.]+)", output, re.MULTILINE)]


def _run_script(_, script, *args):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(GPUS + 1))  # too few GPUs: use gloo
    dist.init_process_group = lambda backend: None
    sys.argv = [script, *map(str, args)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return output.getvalue()


def on_two_ranks(script, *args):
    """Like torchrun, without importing the frameworks anew for each rank."""
    return run_ranks(2, _run_script, script, *args, deadline=300)[0]


@pytest.mark.parametrize(
    ("layout", "world"), [("fsdp1", 2), ("fsdp2", 2), ("hsdp", 4), ("fsdp2-tp", 4)]
)
def test_training_learns_and_validates(layout, world):
    output = torchrun(world, "examples/train.py", "--layout", layout, "--steps", 6)
    first, last = numbers("loss", output)
    assert last < first - 0.5 and "clipped" in output and "validate ok" in output


def test_a_real_pipeline_schedule_matches_the_unsharded_run():
    output = torchrun(4, "examples/pipeline.py", "--steps", 3)
    model, expected = tiny_transformer.Transformer().double(), []
    model.head.weight = model.embed.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in (1, 2, 3):
        tokens = torch.cat([tiny_transformer.batch(step, rank) for rank in (0, 1)])
        tiny_transformer.loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        expected.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert numbers("norm", output) == near(expected, 1e-4) and "validate ok" in output


def test_spikes_compares_the_rules_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    options = "--steps", 80, "--seed", 0, "--output", tmp_path / "plot.png"
    output = on_two_ranks("examples/spikes.py", *options)
    assert re.findall(r"skipped (\d) bad and (\d)", output) == [("0", "0")] * 5 + [("6", "0")]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("layout", "suspects"),
    [
        ("fsdp1", [[1], [0]]),
        ("fsdp2", [[1], [0]]),
        ("hsdp", [[1], [0]]),
        ("fsdp2-tp", [[2, 3], [0, 1]]),
    ],
)
def test_the_planted_incidents_are_reported(tmp_path, layout, suspects):
    pytest.importorskip("matplotlib")
    options = (
        "--layout",
        layout,
        "--incident-log",
        tmp_path / "log",
        "--plot",
        tmp_path / "plot.png",
    )
    world = 2 if layout in ("fsdp1", "fsdp2") else 4
    output = run_ranks(world, _run_script, "examples/incident.py", *options, "--steps", 60)[0]
    spike, nan = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [spike["suspect_ranks"], nan["suspect_ranks"]] == suspects
    assert (spike["step"], nan["step"], nan["origin"]) == (36, 51, "layers.0.up.bias")
    assert "Step 36 was skipped (spike)" in output and (tmp_path / "plot.png").exists()


@pytest.mark.parametrize("lora", [(), ("--lora", 2)])
def test_finetuning_resumes_where_it_stopped(tmp_path, lora):
    pytest.importorskip("peft")
    save_a_tiny_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("one two three four two " * 20)

    def finetune(folder, steps):
        options = "--model", tmp_path / "model", "--context", 8, "--lr", 0.05, *lora
        where = "--checkpoints", tmp_path / folder, "--steps", steps
        output = on_two_ranks("examples/finetune.py", tmp_path / "text.txt", *options, *where)
        return re.findall(r"^step .*", output, re.MULTILINE)

    whole = finetune("a", 4)
    assert len(whole) == 4 and finetune("b", 2) + finetune("b", 4) == whole
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["step-4"]


def test_the_benchmark_reports_each_contender(tmp_path):
    options = "--seconds", 0, "--megabytes", 1, "--backend", "gloo", "--json", tmp_path / "out.json"
    names = "tiny-list", "large-clips", "tiny-adagc", "large-blame"
    torchrun(2, "benchmarks/run.py", *names, "--tokens", 4, *options)
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    for ours, peer, *_, floor in map(cases.get, names[:3]):
        assert [row["contender"] for row in (peer, floor)] == ["torch", "floor"]
        assert ours["collectives"] == 1 and ours["error"] < 1e-5
        assert peer["cpu_milliseconds"] > 0 and peer["milliseconds"] > 0
    assert cases["tiny-adagc"][2]["collectives"] == 288
    assert [row["contender"] for row in cases["large-blame"]] == ["GradClipper", "blame=True"]
