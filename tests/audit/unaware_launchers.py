"""Like unaware.py, but it starts its own ranks:  unaware_launchers.py LAUNCHER SETUP"""

import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp
from unaware import train


def worker(rank, meeting, setup):
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    train(setup)


if __name__ == "__main__":
    launcher, setup = sys.argv[1:]
    if launcher == "fabric":
        from lightning.fabric import Fabric

        Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
        train(setup)
    else:
        with tempfile.TemporaryDirectory() as folder:
            arguments = Path(folder, "meeting").as_uri(), setup
            mp.start_processes(worker, arguments, nprocs=2, start_method=launcher)
