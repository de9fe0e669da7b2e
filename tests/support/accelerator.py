"""Count host syncs, with a stand-in for a CPU that poses as an accelerator."""

import contextlib
import inspect
import warnings

import torch
from torch.overrides import TorchFunctionMode


class _ValueReads(TorchFunctionMode):
    """Notes where the library reads a tensor's value, which on a GPU is a sync."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = inspect.currentframe().f_back
        reads = func.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__")
        # A mesh's ranks, the only int32 values that are read, lie on the CPU in a GPU job too.
        reads = reads and args[0].dtype != torch.int32
        if reads and caller.f_globals["__name__"].startswith("fsdp_clip."):
            self.places.append((caller.f_code.co_filename, caller.f_lineno))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def expect_syncs(device, count):
    if device.type == "cpu":
        with _ValueReads() as reads:
            yield
        assert len(reads.places) == count, reads.places
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert len(syncs) == count, [(w.filename, w.lineno) for w in syncs]
