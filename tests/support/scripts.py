"""Run a script on forked ranks, which saves each of them the seconds that importing torch takes."""

import atexit
import functools
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

from .harness import GPUS, ROOT, run_ranks


def fork_script(world, *command, status=0, deadline=240):
    """What `torchrun` would print for `command`: a script or `-m MODULE`, and its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        codes = run_ranks(world, _main, [*map(str, command)], log, backend=None, deadline=deadline)
        output = log.read_text()
    assert codes == [status] * world, output
    return output


def _main(_, command, log):
    _join_as_under_torchrun()
    os.chdir(ROOT)
    atexit._clear()  # those are pytest's
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    try:
        _run(command)
        code = 0
    except SystemExit as stop:
        code = int(stop.code or 0)
    except Exception:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    return code


def _join_as_under_torchrun():
    """The ranks meet in a file, and not at a port that another test might take."""
    rank, world = os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(LOCAL_RANK=rank, LOCAL_WORLD_SIZE=world, MASTER_ADDR="127.0.0.1")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    if GPUS:  # so that the examples find too few GPUs, and use gloo
        os.environ["LOCAL_WORLD_SIZE"] = str(max(int(world), GPUS + 1))
    meeting = Path(os.environ["RENDEZVOUS_FOLDER"], "script").as_uri()
    dist.init_process_group = functools.partial(
        dist.init_process_group, init_method=meeting, rank=int(rank), world_size=int(world)
    )


def _run(command):
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(ROOT))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, str((ROOT / command[0]).parent))
        runpy.run_path(command[0], run_name="__main__")
