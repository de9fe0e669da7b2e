"""Each launcher, for real. Without us, the script clips FSDP1's shards by their local norms."""

import socket
import sys

import pytest

from ..support.harness import run_command, torchrun
from .runs import PATCHED, STRICT, Output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(launcher, through, setup, status=0):
    environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "status": status}
    if launcher == "accelerate":
        pytest.importorskip("accelerate")
        options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
        command = ["-m", "accelerate.commands.launch", *options, *through, "tests/audit/unaware.py"]
    elif launcher == "torchrun-as-a-child":
        options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [*through, "-m", "torch.distributed.run", *options, "tests/audit/unaware.py"]
    else:
        if launcher == "fabric":
            pytest.importorskip("lightning")
        command = [*through, "tests/audit/unaware_launchers.py", launcher]
    output = Output(run_command(sys.executable, *command, setup, **environment))
    assert len(output.ranks) == 2 and len(output.summaries) == 1, output
    return output


def test_every_rank_that_accelerate_launches_is_audited():
    audited = launch("accelerate", STRICT, "fsdp1", status=1)  # its own code for a failed rank
    assert audited.verdicts == ["wrong"] * 3 and "ranks [0, 1] of 2" in audited.reports[0]
    assert audited.summaries[0].endswith(": 3 wrong.") and not audited.is_right()


def test_every_rank_that_a_script_spawns_is_audited():
    audited = launch("spawn", STRICT, "fsdp1", status=3)
    assert audited.verdicts == ["wrong"] * 3 and "ranks [0, 1] of 2" in audited.reports[0]


def test_every_rank_that_fabric_starts_is_patched():
    patched = launch("fabric", PATCHED, "fsdp1")
    assert patched.is_right() and "It replaced the clip at" in patched.summaries[0]


@pytest.mark.parametrize("launcher", ["fork", "torchrun-as-a-child"])
def test_the_command_hears_of_a_verdict_that_a_child_gives_at_its_exit(launcher):
    audited = launch(launcher, STRICT, "ddp-two-calls")
    assert audited.verdicts == ["ok"] * 4 and audited.summaries[0].endswith(": 4 ok."), audited


ENDS_UNEVENLY = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, weight = dist.get_rank(), torch.nn.Parameter(torch.ones(2))
weight.grad = torch.ones(2)
if sys.argv[1] == "frozen-stage":
    params = [weight][:rank]
    weight.grad = weight.grad if rank else None
    norm = torch.nn.utils.get_total_norm([p.grad for p in params])
    dist.all_reduce(norm)
    if rank:
        torch.nn.utils.clip_grads_with_norm_(params, 1.0, norm)
elif sys.argv[1] == "unsynced":
    weight.grad += rank
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
dist.barrier()
dist.destroy_process_group()
time.sleep(3 if rank else 0.1)
print(f"rank {rank} has saved", flush=True)
"""


@pytest.mark.parametrize(
    ("case", "status", "summary"),
    [("frozen-stage", 0, ": 1 ok."), ("unsynced", 1, ": 1 wrong.")],
)
def test_under_torchrun_strict_judges_the_job_and_kills_no_rank(case, status, summary, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(ENDS_UNEVENLY)
    output = Output(torchrun(2, script, case, through=STRICT, status=status))
    assert "rank 0 has saved" in output.text and "rank 1 has saved" in output.text
    assert len(output.summaries) == 1 and summary in output.summaries[0], output
    assert ("exitcode: 3" in output.text) == bool(status)
