"""Run a plain function on N real processes."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from . import old_torch

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each rank would start a pool of workers

ROOT = Path(__file__).parents[2]
GPUS = torch.cuda.device_count()
# Imported once, and not in every rank. Ours are what fsdp_clip loads on first use.
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
PRELOAD += ["fsdp_clip._guard.closure", "fsdp_clip._guard.reporter", "fsdp_clip._audit.command"]
PRELOAD += ["fsdp_clip._diagnostics.validate"]

# A fork starts at once and keeps pytest's assertion messages. CUDA does not survive one, so
# with a GPU the ranks come from a server that has imported torch and nothing more.
_context = multiprocessing.get_context("forkserver" if GPUS else "fork")
if GPUS:
    _context.set_forkserver_preload([*PRELOAD, "pytest", "fsdp_clip"])
else:
    # Autograd starts a thread for each device that it sees in its first backward, and a fork can
    # then run none. A CUDA build sees one as soon as a test has used fake tensors.
    torch.ones((), requires_grad=True).backward()
for _module in PRELOAD:
    __import__(_module)


class RankFailure(AssertionError):
    pass


def run_ranks(world, function, *args, backend="gloo", deadline=120, timeout=None, may_die=()):
    """Call `function(device, *args)` on each rank, and return their results in order.

    `backend=None` starts no process group. `timeout` is the group's, in seconds.
    """
    with tempfile.TemporaryDirectory() as folder:
        setup = world, backend, timeout or deadline, folder
        processes = [
            _context.Process(target=_rank_main, args=(rank, *setup, function, args))
            for rank in range(world)
        ]
        try:
            for process in processes:
                process.start()
            late = _wait(processes, time.monotonic() + deadline, may_die)
            codes = [process.exitcode for process in processes]
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()
        reports = [path.read_text() for path in sorted(Path(folder).glob("error*"))]
        reports = reports[:2]  # the others mostly repeat these
        if late:
            reports.append(f"ranks {late} were still running after {deadline} s")
        reports += [
            f"rank {rank} exited with code {code}"
            for rank, code in enumerate(codes)
            if code and rank not in may_die
        ]
        if reports:
            raise RankFailure("\n".join(reports))
        results = [Path(folder, f"result{rank}") for rank in range(world)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _wait(processes, end, may_die):
    """Wait for all to end or one to fail. Returns the ranks that missed the deadline."""
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = wait(running, max(0, end - time.monotonic()))
        if not ended:
            return sorted(running.values())
        for rank in map(running.pop, ended):
            processes[rank].join()
            if processes[rank].exitcode and rank not in may_die:
                return []
    return []


def _rank_main(rank, world, backend, timeout, folder, function, args):
    try:
        gc.freeze()  # a collection would copy every page of the parent's heap
        torch.set_num_threads(1)
        torch.manual_seed(0)
        counters.clear()  # of what earlier tests have compiled in the parent
        # Our warnings point at the calling test, and one that it does not expect fails it.
        warnings.filterwarnings("error", category=UserWarning, module=r"tests\.")
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), RENDEZVOUS_FOLDER=folder)
        if sys.platform == "linux":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        device = torch.device("cpu")
        if backend and "nccl" in backend:
            device = torch.device("cuda", rank % GPUS)
            torch.cuda.set_device(device)
            if world > GPUS:  # --share-gpu: nccl allows one rank a GPU on each "host"
                os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        elif backend:  # frameworks would take a GPU that they can see
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if backend:
            start_group(backend, "first", timeout)
        result = function(device, *args)
        if device.type == "cuda":  # its peers leave once they see the result
            torch.cuda.synchronize()
        Path(folder, f"result{rank}").write_bytes(pickle.dumps(result))
        _stay_for_peers(folder, rank, world)
    except BaseException:
        Path(folder, f"error{rank}").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def _stay_for_peers(folder, rank, world):
    """A rank that left early would break connections that its peers are still setting up."""
    while not all(Path(folder, f"result{peer}").exists() for peer in range(world)):
        time.sleep(0.01)


def die():
    """End this rank without a word to its peers."""
    Path(os.environ["RENDEZVOUS_FOLDER"], f"result{os.environ['RANK']}").write_bytes(
        pickle.dumps(None)
    )
    os.kill(os.getpid(), signal.SIGKILL)


def start_group(backend, name, timeout=60):
    dist.init_process_group(
        backend,
        init_method=Path(os.environ["RENDEZVOUS_FOLDER"], name).as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=timeout),
    )


def restart_group(name):
    backend = dist.get_backend()
    dist.barrier()
    time.sleep(0.1)  # lets gloo's threads drop their last tensors before they are joined
    dist.destroy_process_group()
    start_group(backend, name)


def run_command(*command, deadline=240, cwd=ROOT, status=0, **environment):
    """The output of a command that must exit with `status`. Nothing that it started outlives it."""
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=deadline)[0]
        finally:
            # torchrun gives its workers sessions of their own, and ends them when asked to stop.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                process.terminate()
                process.wait(40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, output
    return output


def torchrun(world, script, *args, through=(), **options):
    """`through` goes before the script, as in: torchrun -m fsdp_clip SCRIPT"""
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone"
    job = "--local-addr=127.0.0.1", f"--nproc-per-node={world}"
    patches = [old_torch.__file__] if old_torch.NEEDS_PATCHES else []
    return run_command(*launcher, *job, *through, *patches, script, *args, **options)
