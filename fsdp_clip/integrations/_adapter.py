"""What the adapters share."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._clipper import GradClipper
from .._entry import entry_point
from .._labels import rule_for
from .._optimizers import parameters_in
from .._result import ClipResult
from .._zclip import ZClip


def require(framework: str, oldest: tuple[int, int], too_new: tuple[int, int]) -> None:
    """An adapter rests on its framework's internals, so an unknown release must not pass."""
    wanted = "{}>={}.{},<{}.{}".format(framework, *oldest, *too_new)
    try:
        version = importlib.import_module(framework).__version__
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise ImportError(f'This adapter needs {framework}: pip install "{wanted}"') from error
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < too_new:
        raise ImportError(
            f"This adapter supports {wanted}, but {version} is installed. Install one of those, "
            "or upgrade fsdp_clip."
        )


class HostedClipper:
    """A `GradClipper` in a framework that wraps the model late and steps the optimizer itself."""

    def __init__(self, max_norm: float | Tensor | ZClip, options: Mapping[str, Any]) -> None:
        self._options = options
        if options.get("track") is not None:
            rule_for(options["track"])
        # Checks the options now, and keeps a loaded state until there is a model.
        untracked = {name: value for name, value in options.items() if name != "track"}
        self.clipper = GradClipper([], max_norm, **untracked)

    def bind(self, model: nn.Module) -> None:
        state = self.clipper.state_dict()
        self.clipper = GradClipper(model, self.clipper.max_norm, **self._options)
        self.clipper.load_state_dict(state)

    @entry_point
    def before_step(self, optimizer: Optimizer, scaler: GradScaler | None) -> ClipResult:
        """Unscale and clip. To skip, drop the gradients: optimizers pass over such parameters."""
        result, skipped = self.clipper._clip([optimizer], scaler, look=True)
        for param in parameters_in([optimizer]) if skipped else ():
            param.grad = None
        return result
