"""The audit from Python, with what it prints."""

import contextlib
import io

import torch.distributed as dist

import fsdp_clip

from .runs import Output


@contextlib.contextmanager
def audited():
    """Yields an Output that is filled in at the end, with what all ranks have printed."""
    output = Output("")
    with contextlib.redirect_stderr(io.StringIO()) as stream, fsdp_clip.patch(audit=True):
        yield output
    texts = [stream.getvalue()]
    if dist.is_initialized() and dist.get_backend() != "fake":
        texts = [None] * dist.get_world_size()
        dist.all_gather_object(texts, stream.getvalue())
    output.__init__("".join(texts))


def be_impatient():
    """For a forked rank, whose peers are meant to stay away."""
    fsdp_clip._audit.via_store.PATIENCE = 2.0
