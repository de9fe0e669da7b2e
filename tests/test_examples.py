"""The examples and the benchmark."""

import json
import re
import sys

import pytest
import torch

from .integrations.training import save_a_tiny_model
from .support.harness import ROOT, run_command
from .support.oracle import near, true_norm
from .support.scripts import fork_script

sys.path.append(str(ROOT / "examples"))
import tiny_transformer


def numbers(name, output):
    return [float(value) for value in re.findall(rf"^step.* {name} ([\d.]+)", output, re.MULTILINE)]


@pytest.mark.parametrize(("layout", "world"), [("fsdp1", 2), ("hsdp", 4), ("fsdp2-tp", 4)])
def test_training_learns_and_validates(layout, world):
    output = fork_script(world, "examples/train.py", "--layout", layout, "--steps", 6)
    first, last = numbers("loss", output)
    assert last < first - 0.5 and "clipped" in output and "validate ok" in output


def test_a_real_pipeline_schedule_matches_the_unsharded_run():
    output = fork_script(4, "examples/pipeline.py", "--steps", 3)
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
    output = fork_script(1, "examples/spikes.py", *options)
    assert re.findall(r"skipped (\d) bad and (\d)", output) == [("0", "0")] * 5 + [("6", "0")]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("layout", "world", "suspects"),
    [
        ("fsdp1", 2, {"spike": [1], "nonfinite": [0]}),
        ("fsdp2", 4, {"spike": [1], "rank": [3], "nonfinite": [0]}),
    ],
)
def test_the_planted_incidents_are_reported(tmp_path, layout, world, suspects):
    pytest.importorskip("matplotlib")
    files = "--incident-log", tmp_path / "log", "--plot", tmp_path / "plot.png"
    output = fork_script(world, "examples/incident.py", "--layout", layout, *files, "--steps", 60)
    *lines, vanished, repeated = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (vanished["replay"], vanished["skipped"]) == ("vanished", False)
    assert (repeated["replay"], repeated["skipped"]) == ("repeated", True)
    assert "It vanished in a second run" in output
    shown = re.search(r"^Step 102( .*\n.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert f"Step 62{shown[1]}" in output
    assert len(lines) == len(suspects)
    assert {line["reason"]: line["suspect_ranks"] for line in lines} == suspects
    spike, nan = (line for line in lines if line["skipped"])
    assert (spike["step"], nan["step"], nan["origin"]) == (36, 51, "layers.0.up.bias")
    assert all(each["first tokens"] == [0xFF] * 8 for each in spike["suspect_contexts"].values())
    assert "Step 36 was skipped (spike)" in output and (tmp_path / "plot.png").exists()
    assert ("showed a fault (rank)" in output) == (world > 2) != ("none goes bad" in output)


def test_a_run_recovers_from_a_divergence(tmp_path):
    options = "--steps", 100, "--incident-log", tmp_path / "log"
    output = fork_script(2, "examples/recover.py", *options)
    clean, spoilt, recovered = map(float, re.findall(r"final loss is ([\d.]+)\.", output))
    assert recovered == near(clean, 0.05) and spoilt > 1.5 * clean
    assert "Batches 66 to 70" in output and "The last good step is 65." in output
    assert output.count("Going back") == output.count("to the checkpoint of step 50.") == 1
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["reason"] == "diverged"


@pytest.mark.parametrize("lora", [(), ("--lora", 2)])
def test_finetuning_resumes_where_it_stopped(tmp_path, lora):
    pytest.importorskip("peft")
    save_a_tiny_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("one two three four two " * 20)

    def finetune(folder, steps):
        options = "--model", tmp_path / "model", "--context", 8, "--lr", 0.05, *lora
        where = "--checkpoints", tmp_path / folder, "--steps", steps
        output = fork_script(2, "examples/finetune.py", tmp_path / "text.txt", *options, *where)
        return re.findall(r"^step .*", output, re.MULTILINE)

    whole = finetune("a", 4)
    assert len(whole) == 4 and finetune("b", 2) + finetune("b", 4) == whole
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["step-4"]


def test_finetuning_has_the_norms_of_an_unsharded_run(tmp_path):
    transformers = pytest.importorskip("transformers")
    save_a_tiny_model(name := tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    (tmp_path / "text.txt").write_text(text := "one two three four two ? one one four " * 9)
    options = "--model", name, "--context", 8, "--steps", 3, "--checkpoints", tmp_path / "saved"
    output = fork_script(2, "examples/finetune.py", tmp_path / "text.txt", *options)

    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    optimizer, expected = torch.optim.AdamW(model.parameters(), 5e-5), []
    for step in (1, 2, 3):
        for rank in (0, 1):
            torch.manual_seed(2 * step + rank)  # for the same batches and dropout
            for _ in range(2):
                rows = tokens[torch.randint(len(tokens) - 8, (2, 1)) + torch.arange(9)]
                logits = model(input_ids=rows[:, :-1], use_cache=False).logits
                (tiny_transformer.loss_of(logits, rows[:, 1:]) / 4).backward()
        # torch's own float32 norm is too inexact on a large embedding.
        expected.append(true_norm(param.grad for param in model.parameters()))
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(expected[-1]))
        optimizer.step()
        optimizer.zero_grad()
    assert numbers("norm", output) == near(expected, 1e-4)


def _benchmark(folder, *arguments):
    options = "--seconds", 0, "--backend", "gloo", "--json", folder / "out.json"
    output = fork_script(2, "benchmarks/run.py", *arguments, *options)
    return json.loads((folder / "out.json").read_text())["cases"], output


def test_the_benchmark_times_every_interface_beside_a_peer(tmp_path):
    small = "--sizes", "small", "--dtypes", "float32", "--layers", 1
    cases, output = _benchmark(tmp_path, "--architecture", "built-in", *small)
    assert len(cases) == 26
    for title, (ours, peer, *_) in cases.items():
        is_local = title.split()[0] in ("unsharded", "ddp", "value", "step-scaler")
        assert ours["collectives"] == (not is_local) or title.startswith("step-closure"), title
        assert all(row["error"] < 1e-5 for row in cases[title]), title
        assert peer["cpu_milliseconds"] > 0 and peer["milliseconds"] > 0
        assert re.search(rf"^{title} +[\d.]+  {peer['contender']} +[\d.]+", output, re.MULTILINE)
    names = [row["contender"] for row in cases["module small float32"]]
    assert names == ["fsdp_clip", "by hand", "torch", "floor"]


def test_the_benchmark_times_a_model_of_transformers(tmp_path):
    pytest.importorskip("peft")
    cases, _ = _benchmark(tmp_path, "module", "lora-list", "--sizes", "small", "--layers", 1)
    assert len(cases) == 4 and all(ours["error"] < 1e-5 for ours, *_ in cases.values())


def test_the_benchmark_times_unusual_models_and_rules(tmp_path):
    names = ["tiny-adagc", "real-fsdp1", *(["real"] if torch.__version__ >= "2.7" else [])]
    sizes = "--megabytes", 1, "--layers", 2, "--tokens", 4
    cases, _ = _benchmark(tmp_path, *names, "large-blame", *sizes)
    for name in names:
        ours, peer, *_, floor = cases[name]
        assert peer["contender"] == ("FSDP1's method" if "fsdp1" in name else "torch")
        assert floor["contender"] == "floor"
        assert ours["collectives"] == 1 and ours["error"] < 1e-5
    assert cases["tiny-adagc"][2]["collectives"] == 2 * 9
    assert [row["contender"] for row in cases["large-blame"]] == ["GradClipper", "blame=True"]


@pytest.mark.slow
def test_the_benchmark_times_the_adapters_beside_their_stock_trainers():
    for package in ("transformers", "accelerate", "lightning"):
        pytest.importorskip(package)
    options = "--sizes", "small", "--layers", 1, "--rounds", 1, "--steps", 1
    output = fork_script(2, "benchmarks/adapters.py", *options)
    rows = re.findall(r"^(\w+) small +[\d.]+ +[\d.]+ +[\d.]+ \[", output, re.MULTILINE)
    assert rows == ["transformers", "accelerate", "lightning", "fabric"]


def test_the_benchmark_times_a_closure():
    options = "--backend", "gloo", "--rounds", 2, "--layers", 1, "--megabytes", 1, "--tokens", 4
    output = fork_script(2, "benchmarks/closure.py", *options)
    assert len(re.findall(r"^(tiny|large)\S* +[\d.]+ +[\d.]+ \[", output, re.MULTILINE)) == 5


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot fake a collective")
def test_the_benchmark_times_a_skip_in_a_large_job():
    output = run_command(sys.executable, "benchmarks/scale.py", 4096, "--layers", 1, "--rounds", 1)
    assert re.search(r"4096  skip with blame +\d", output)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot fake a collective")
def test_the_benchmark_times_the_watch_in_a_large_job():
    options = "--layers", 1, "--steps", 100, "--megabytes", 1
    output = run_command(sys.executable, "benchmarks/watch.py", 4096, *options)
    assert re.findall(r"4096  (\w+(?: \w+)?)  ", output) == ["most", "every 20th", "every 100th"]
    assert "times a plain read" in output
