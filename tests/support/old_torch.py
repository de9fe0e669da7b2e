"""Let an old torch's fully_shard, which was written for GPUs, run on the CPU for the tests.

As a script, it runs the script that is its first argument under the same patches.
"""

import contextlib
import runpy
import sys
from pathlib import Path

import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # until torch 2.16
NEEDS_PATCHES = not hasattr(torch.cpu.Stream, "record_event")

if NEEDS_PATCHES:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda self, event: None
    # gloo has no AVG. For float16, fully_shard sums and divides instead.
    _factors = _fsdp_collectives._get_gradient_divide_factors
    _fsdp_collectives._get_gradient_divide_factors = lambda shard, replicate, *_: _factors(
        shard, replicate, torch.float16
    )

    def _copy_out(result, params, group):
        """On the CPU, gathering a weight again for backward would count as changing it."""
        with contextlib.ExitStack() as stack:
            for output in (output for param in params for output in param.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            _fsdp_collectives.foreach_all_gather_copy_out(result, params, group)

    _fsdp_param_group.foreach_all_gather_copy_out = _copy_out


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
