"""Clipping for torchtitan."""

from __future__ import annotations

from dataclasses import dataclass
from operator import is_
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fsdp_clip import GradClipper

from ._releases import require

require("torchtitan", (0, 4), (0, 5))

from torchtitan.components.optim import optim  # noqa: E402

__all__ = ["GradientClipper"]


class GradientClipper(optim.GradientClipper):
    """Use as `Optim.Config(gradient_clipper=GradientClipper.Config())`.

    It takes one all-reduce for any parallelism. A non-finite norm is returned with the gradients
    as they were, and torchtitan decides what follows.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(optim.GradientClipper.Config):
        norm_type: float = 2.0
        """The order of the norm."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._parameters: list[nn.Parameter] = []
        self._clipper: GradClipper | None = None

    def clip_grad_norm_(
        self, parameters: list[nn.Parameter], max_norm: float, *, parallelism_context: Any
    ) -> Tensor:
        same = len(parameters) == len(self._parameters) and all(
            map(is_, parameters, self._parameters)
        )
        if self._clipper is None or not same:
            stages = parallelism_context.get_optional_mesh("pp")
            # In torchtitan's dry runs the world is fake, and only the stages' group is real.
            whole = dist.group.WORLD if stages and dist.get_backend() != "fake" else None
            self._parameters = list(parameters)
            self._clipper = GradClipper(
                parameters, max_norm, self.config.norm_type, pp_mesh=stages, process_group=whole
            )
        self._clipper.max_norm = max_norm
        return self._clipper.clip_().total_norm
