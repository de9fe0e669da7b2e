"""Run the Python blocks of the README and the docs, and hold their claims against the source."""

import ast
import contextlib
import inspect
import itertools
import json
import math
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import fsdp_clip

from .integrations import training
from .support.harness import ROOT, run_ranks
from .support.layouts import build, mesh_of, shard, start, wrap
from .support.models import Net, batch
from .support.oracle import assert_clipped, assert_same_weights, error_of, near, snapshot
from .support.scripts import fork_script
from .support.training import bits, poison

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [
    pytest.param(setting, code, id=f"{path.stem}-{setting}")
    for path, text in PAGES.items()
    for setting, code in re.findall(r"(?:<!-- tested: (\w+) -->\n)?```python\n(.*?)```", text, re.S)
]


@contextlib.contextmanager
def _clipping(job, **names):
    """Yields the names that a block may use, and then checks the clip that it made."""
    before = snapshot(job.model.parameters())
    names["model"] = job.model
    yield names
    if "report" not in names:
        assert names["norm"].item() == near(job.true_norm()) and job.true_norm() > 0.5
        assert_clipped(before, job.true_norm(), 1.0)


def fsdp1(device, _):
    return _clipping(build("fsdp1-full_shard", device).backward())


def fsdp2(device, _):
    return _clipping(build("fsdp2", device).backward())


def pipeline(device, _):
    job = build("pipeline", device).backward()
    return _clipping(job, model_parts=[job.model], mesh={"pp": job.options["pp_mesh"]})


def experts(device, _):
    job = start(device, Net(experts=2), experts=2)
    weight = job.model.experts.weight
    weight.data = weight.data[[dist.get_rank()]]
    job.model = wrap(job.model, device, ignored_modules=[job.model.experts])
    return _clipping(job.backward(), ep_mesh=mesh_of(device, ep=2))


@contextlib.contextmanager
def loop(device, _):
    model, logged = build("fsdp2", device).model, []
    model.register_forward_hook(lambda _, args, loss: loss * (math.nan if len(logged) == 1 else 1))
    batches = [batch(step, dist.get_rank()) for step in range(3)]
    optimizer = torch.optim.AdamW(model.parameters())
    yield {"model": model, "batches": batches, "optimizer": optimizer, "log": logged.append}
    assert [entry["clip/skips"] for entry in logged] == [0, 1, 1]
    assert logged[2]["grad_norm/layers.1"] > 0


@contextlib.contextmanager
def scaler(device, _):
    job = build("fsdp2", device)
    job.twin_backward()
    names = {
        "optimizer": torch.optim.AdamW(job.model.parameters()),
        "clipper": fsdp_clip.GradClipper(job.model, 1.0),
        "scaler": torch.amp.GradScaler("cpu"),
        "loss": job.loss(),
    }
    yield names
    assert names["result"].total_norm.item() == near(job.true_norm())
    torch.nn.utils.clip_grad_norm_(job.twin.parameters(), 1.0)
    torch.optim.AdamW(job.twin.parameters()).step()
    assert_same_weights(job.model, job.twin)


compiled = fsdp2


@contextlib.contextmanager
def builds(device, _):
    job = start(device)
    job.model.head.register_parameter("lora_A", torch.nn.Parameter(torch.ones(2)))
    shard(job.model, mesh_of(device, dp=2))
    names = {"model": job.backward().model}
    yield names
    result = names["clipper"].clip_()
    assert result.total_norm.item() == near(job.true_norm())
    assert list(result.norms) == (["head"] if "label" in names else [])


@contextlib.contextmanager
def muon(device, _):
    job = build("fsdp2", device)
    names = {"model": job.model, "batch": batch(0, dist.get_rank())}
    yield names
    job.twin_backward()
    (twin,) = job.twins
    matrices = {name: p for name, p in twin.named_parameters() if "layers" in name and p.ndim == 2}
    rest = [param for name, param in twin.named_parameters() if name not in matrices]
    assert torch.nn.utils.clip_grad_norm_(rest, 0.1) > 0.1
    for ours, theirs in zip(job.model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad.float())
    assert names["muon"].state and names["adamw"].state


@contextlib.contextmanager
def tokens(device, _):
    job = build("fsdp2", device)
    by_rank = [[batch(0, 0), batch(1, 0)[:1]], [batch(0, 1)[:2], batch(1, 1)]]
    names = {"model": job.model, "device": device, "micro_batches": by_rank[dist.get_rank()]}
    names["summed_loss"] = lambda rows: job.model(rows) * rows[:, 1:].numel()
    names |= {"optimizer": torch.optim.SGD(job.model.parameters()), "dp_group": dist.group.WORLD}
    yield names
    job.twins[0](torch.cat(by_rank[0] + by_rank[1])).backward()
    assert names["norm"].item() == near(job.true_norm())


@contextlib.contextmanager
def own_rule(device, _):
    job = build("fsdp2", device).backward()
    names = {"model": job.model}
    yield names
    assert not names["clipper"].clip_().clipped
    for param in job.model.head.parameters():
        param.grad.mul_(8)
    scales = {name: scale.item() for name, scale in names["clipper"].clip_().scales.items()}
    assert scales.pop("head") == near(0.25) and set(scales.values()) == {1}


@contextlib.contextmanager
def incident(device, folder):
    job = build("fsdp2", device)
    names = {"model": job.model, "folder": folder}
    yield names
    (job.loss() * (math.nan if dist.get_rank() else 1)).backward()
    names["clipper"].clip_()
    dist.barrier()
    assert json.loads((folder / "incidents.jsonl").read_text())["suspect_ranks"] == [1]


@contextlib.contextmanager
def watch(device, folder):
    model = build("fsdp2", device).model
    model.register_forward_hook(lambda _, args, loss: loss * (math.nan if dist.get_rank() else 1))
    ids = torch.arange(3) + 3 * dist.get_rank()
    names = {"model": model, "batches": [(ids, batch(0, dist.get_rank()))], "folder": folder}
    names["optimizer"] = torch.optim.SGD(model.parameters())
    yield names
    (incident,) = names["result"].incidents
    assert incident.suspect_contexts == {1: {"samples": [3, 4, 5], "loss": "nan"}}


@contextlib.contextmanager
def closure(device, _):
    """The first step's fault vanishes, and the second's repeats."""
    model, logged, printed = build("fsdp2", device).model, [], []
    factors = [1, math.nan, 1, 1, 1, math.nan, 1, math.nan] if dist.get_rank() else [1] * 8
    model.head.register_forward_hook(lambda _, args, output: output * factors.pop(0))
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    names["steps"] = [[batch(0, dist.get_rank()), batch(1, dist.get_rank())]] * 2
    yield names | {"log": logged.append, "print": printed.append}
    assert [(each.replay, each.explanation.suspect_ranks) for each in printed] == [
        ("vanished", [1]),
        ("repeated", [1]),
    ]
    assert logged[0] > 0 and printed[1].explanation.first_module == "head"


@contextlib.contextmanager
def divergence(device, folder):
    model, steps = build("fsdp2", device).model, itertools.count(1)
    model.register_forward_hook(lambda _, args, loss: loss * (9 if next(steps) >= 45 else 1))
    names = {"model": model, "batches": [batch(step, dist.get_rank()) for step in range(70)]}
    names |= {"optimizer": torch.optim.SGD(model.parameters()), "folder": folder}
    with pytest.raises(fsdp_clip.Diverged, match="The last good step is 43"):
        yield names
    dist.barrier()
    assert json.loads((folder / "incidents.jsonl").read_text())["step"] == 60


@contextlib.contextmanager
def noise(device, _):
    """A sample is its own gradient: 50 values with the mean 0.5 and the variance 4."""
    model = fully_shard(torch.nn.Linear(50, 2, bias=False), mesh=mesh_of(device, dp=2))
    model.register_forward_hook(lambda _, args, output: output[:, 0].mean())
    torch.manual_seed(dist.get_rank())
    names = {"model": model, "batches": 0.5 + 2 * torch.randn(400, 8, 50), "batch_size": 8}
    names["optimizer"] = torch.optim.SGD(model.parameters())
    names["clipper"] = fsdp_clip.GradClipper(model, 1.0, watch_ranks=True)
    yield names
    assert names["noise_scale"] == near(4 / 0.5**2, 0.05)


@contextlib.contextmanager
def checkpoint(device, folder):
    model = build("fsdp2", device).backward().model
    clipper = fsdp_clip.GradClipper(model, 1.0)
    clipper.clip_()
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "without")
    dcp.save({"model": model.state_dict(), "clipper": clipper}, checkpoint_id=folder / "with")
    clipper.clip_()
    names = {"model": model, "clipper": clipper, "folder": folder / "without", "dcp": dcp}
    yield names
    assert clipper.state_dict()["accepted_steps"] == 2
    clipper.skip_above = None
    exec(names["code"], names | {"folder": folder / "with"})
    assert clipper.state_dict()["accepted_steps"] == (1 if "state" in names else 2)


@contextlib.contextmanager
def transformers(device, folder):
    from .integrations.test_transformers import make_trainer

    trainer = make_trainer(device, folder, version=2)
    yield {"trainer": trainer}
    training.assert_matches(trainer.model_wrapped, training.logged(trainer, "grad_norm"))


@contextlib.contextmanager
def lightning(device, folder):
    import lightning

    from .integrations.test_lightning import Task

    settings = {"accelerator": "cpu", "devices": 1, "max_steps": 2, "default_root_dir": folder}
    names = {
        "lightning": lightning,
        "settings": settings | {"enable_checkpointing": False, "logger": False},
    }
    yield names
    names["trainer"].fit(Task())
    assert names["trainer"].callback_metrics["grad_norm/model.head"] > 0


@contextlib.contextmanager
def torchtitan(device, folder):
    from .integrations.torchtitan.trainer import Run, config_for

    names = {"config": config_for(folder, steps=1)}
    yield names
    ours, theirs = Run(names["config"]).train(), Run(config_for(folder, steps=1)).train()
    # Its own float32 norm is 3e-5 off the true one.
    assert ours.logged("grad_norm") == near(theirs.logged("grad_norm"), 1e-4)
    if "GuardedOptim" in names:
        assert ours.logs[1]["grad_norm/layers.1"] > 0
    else:
        assert isinstance(ours.optim.gradient_clipper, names["GradientClipper"])


@contextlib.contextmanager
def olmo_core(device, folder):
    from .integrations.olmo_core import trainer

    os.environ["OLMO_SHARED_FS"] = "1"
    names = {"trainer_config": trainer.trainer_config(folder, steps=1)}
    yield names
    module = trainer.tiny_module(trainer.module_config("fsdp"), device)
    assert trainer.Run(module, names["trainer_config"]).train().logs[1]["grad_norm/blocks.1"] > 0


def _own_batches(size):
    rows = training.samples(2)[dist.get_rank() :: 2]
    groups = (rows[index : index + size] for index in range(0, len(rows), size))
    return [torch.utils.data.default_collate(group) for group in groups]


@contextlib.contextmanager
def accelerate(device, _, version):
    from accelerate import Accelerator

    training.act_like_torchrun(device)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=training.ACCUMULATION)
    training.shard_under_accelerate(accelerator, version, device)
    model = training.Regression()
    model, optimizer = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), **training.ADAMW)
    )
    batches = _own_batches(1)
    names = {"accelerator": accelerator, "model": model, "optimizer": optimizer, "batches": batches}
    yield names
    training.assert_sharded(model)
    training.assert_matches(model, [names["norm"].item()])


@contextlib.contextmanager
def fabric(device, _, version):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy

    class FSDPOnCPU(FSDPStrategy):
        def setup_module(self, module):
            return torch.distributed.fsdp.FullyShardedDataParallel(
                module, device_id=device, use_orig_params=True
            )

    def parallelize(model, mesh):
        return torch.distributed.fsdp.fully_shard(model, mesh=mesh["data_parallel"])

    training.act_like_torchrun(device)
    strategy = FSDPOnCPU() if version == 1 else ModelParallelStrategy(parallelize, 2, 1)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(training.Regression())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), **training.ADAMW))
    names = {"fabric": fabric, "model": model, "optimizer": optimizer, "batches": _own_batches(2)}
    yield names
    training.assert_sharded(model)
    training.assert_matches(model._forward_module, [names["norm"].item()])


def _run_block(device, setting, code, *args):
    with globals()[setting](device, *args) as names:
        names.update(fsdp_clip=fsdp_clip, dist=dist, torch=torch, code=code)
        exec(code, names)


@pytest.mark.parametrize(("setting", "code"), BLOCKS)
@pytest.mark.slow
def test_block(setting, code, tmp_path):
    assert setting, "put <!-- tested: SETTING --> on the line before each Python block"
    if setting == "script":
        (tmp_path / "train.py").write_text(code)
        lines = re.findall(r"^step \d+ norm (.*)", fork_script(2, tmp_path / "train.py"), re.M)
        assert len(lines) == 40 and len(set(lines)) == 20  # both ranks print the same norms
        assert max(map(float, lines)) > 2 * min(map(float, lines)) > 2
        return
    if setting in ("transformers", "lightning", "torchtitan", "olmo_core", "accelerate", "fabric"):
        pytest.importorskip(setting.replace("fabric", "lightning"))
    if torch.__version__ < {"compiled": "2.13", "muon": "2.9", "torchtitan": "2.14"}.get(
        setting, "2"
    ):
        pytest.skip("this torch is too old")
    for versions in [(1,), (2,)] if setting in ("accelerate", "fabric") else [()]:
        run_ranks(
            1 if setting == "lightning" else 2, _run_block, setting, code, tmp_path, *versions
        )


def _beside_torch(device):
    """The rows of the README's table, in their order."""

    def torchs(job):
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1e9)
        return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).item()

    for name in ("fsdp1-full_shard", "fsdp2-tp-some-layers", "fsdp2", "pipeline-fsdp2"):
        job = build(name, device).backward()
        if name == "fsdp2":
            job.loss()
        if name == "fsdp2-tp-some-layers":
            assert "mesh" in error_of(Exception, torchs, job).lower()
        else:
            assert torchs(job) < 0.95 * job.true_norm()
        given = job.model.parameters() if name == "fsdp1-full_shard" else job.model
        assert fsdp_clip.clip_grad_norm_(given, 1e9, **job.options).item() == near(job.true_norm())

    job = build("fsdp2", device).backward()
    weights = bits(job.model)
    if dist.get_rank() == 0:
        poison(job.model, math.nan)
    assert (
        fsdp_clip.GradClipper(job.model, 1.0).step(torch.optim.SGD(job.model.parameters())).skipped
    )
    assert bits(job.model) == weights and math.isnan(torchs(job))
    assert all(param.grad.full_tensor().isnan().all() for param in job.model.parameters())


def test_the_readmes_table_is_true():
    run_ranks(4, _beside_torch)


def test_every_public_signature_is_in_the_docs():
    text = re.sub(r",\s+", ", ", "\n".join(PAGES.values()))
    not_called = {"ClipResult", "Explanation", "Incident", "Rule", "ValidationReport", "Diverged"}
    for name in set(fsdp_clip.__all__) - not_called:
        given = inspect.signature(getattr(fsdp_clip, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
        assert f"{name}{bare}" in text


def test_the_errors_page_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("fsdp_clip/**/*.py")]
    source = [str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    cells = re.findall(r"^\| (`.*?`) \|", PAGES[ROOT / "docs/errors.md"], re.M)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) >= len(cells) > 0
    assert [quote for quote in quotes if not any(quote in text for text in source)] == []


def _files_on_the_way(device):
    """Those in which a warm call runs code, and then those of a warm step."""
    job, package = build("fsdp2", device), f"{ROOT / 'fsdp_clip'}{os.sep}"
    clipper = fsdp_clip.GradClipper(job.model, 0.01)
    optimizer = torch.optim.SGD(job.model.parameters())

    def files_of(call):
        files = set()
        job.backward()
        call()
        job.backward()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        call()
        sys.setprofile(None)
        return {file.removeprefix(package) for file in files if file.startswith(package)}

    of_a_call = files_of(lambda: fsdp_clip.clip_grad_norm_(job.model, 0.01))
    return of_a_call, files_of(lambda: clipper.step(optimizer))


def test_the_reading_order_has_the_files_that_a_call_and_a_step_run_through():
    page = PAGES[ROOT / "docs/contributing.md"]
    call, step = (
        set(re.findall(r"^\| `([\w/]+\.py)`", page.split(title)[1].split("\n#")[0], re.M))
        for title in ("### A call", "### A step")
    )
    of_a_call, of_a_step = run_ranks(2, _files_on_the_way)[0]
    assert (call, step) == (of_a_call, of_a_step - of_a_call)
    named = re.findall(r"`(_[\w/]+\.py)`", page)
    assert [path for path in named if not (ROOT / "fsdp_clip" / path).exists()] == []


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            target = (path.parent / target).resolve() if target else path
            assert target.exists(), f"{path.name}: {target}"
            assert not anchor or anchor in anchors_of(PAGES[target]), f"{path.name}: #{anchor}"
