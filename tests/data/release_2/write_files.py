"""How the *.pt files in this folder were made. It needs fsdp_clip as of commit 0f65433.

python write_files.py
"""

import shutil
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from fsdp_clip import Sigmas, ZClip, validate
from fsdp_clip.integrations.accelerate import attach

HERE = Path(__file__).parent

if __name__ == "__main__":
    accelerator, models = Accelerator(cpu=True), [nn.Linear(1, 1), nn.Linear(1, 1)]
    accelerator.prepare(*models, *(torch.optim.SGD(model.parameters()) for model in models))
    attach(accelerator, skip_above=Sigmas())
    for model in models * 3:  # that release counted these as six steps of one clipper
        model.weight.grad = torch.full((1, 1), 2.0)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    with tempfile.TemporaryDirectory() as folder:
        accelerator.save_state(folder)
        for name in ("fsdp_clip.pt", "log_fsdp_clip.pt"):
            shutil.copy(Path(folder, name), HERE)
    torch.save([ZClip(2.0), Sigmas(5.0), validate(models[0])], HERE / "values.pt")
