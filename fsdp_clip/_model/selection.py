"""The `parameters` argument."""

from __future__ import annotations

from collections.abc import Iterable
from types import GeneratorType
from typing import Any

from torch import Tensor, nn

Parameters = Tensor | nn.Module | Iterable[Tensor | nn.Module]


class Selection:
    """What the caller passed, sorted into modules and tensors, with a generator read to its end.

    Attributes:
        roots: The modules, each once.
        tensors: The tensors that came without a module.
        source: The module whose `parameters()` was passed. It may have weights that this lacks.
        may_omit_frozen: The caller sees to it that all ranks pass what an FSDP1 root trains.
    """

    may_omit_frozen = False

    def __init__(self, parameters: Parameters) -> None:
        self.is_generator = self.was_used_up = False
        self.source: nn.Module | None = None
        if isinstance(parameters, GeneratorType):
            self.is_generator, self.was_used_up = True, parameters.gi_frame is None
            self.source = module_behind(parameters)

        self.roots: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        if isinstance(parameters, nn.Module):
            self.roots = [parameters]
        elif isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
            self._sort([parameters])
        else:
            self._sort(list(parameters))

    def _sort(self, items: list[Any]) -> None:
        self.tensors = items
        for kind in set(map(type, items)):
            if issubclass(kind, nn.Module):
                self.tensors = [item for item in items if isinstance(item, Tensor)]
                self.roots = [*dict.fromkeys(item for item in items if isinstance(item, nn.Module))]
            elif not issubclass(kind, Tensor):
                raise TypeError(
                    "Expected a tensor, a module or an iterable of them, but found "
                    f"{kind.__name__}. Pass the model, or model.parameters()."
                )


def selection_of(given: Parameters | Selection) -> Selection:
    return given if isinstance(given, Selection) else Selection(given)


def module_behind(generator: Any) -> nn.Module | None:
    """The module of a `module.parameters()` that has not been started."""
    if generator.gi_frame is None or generator.gi_code is not nn.Module.parameters.__code__:
        return None
    arguments = generator.gi_frame.f_locals
    return arguments["self"] if arguments["recurse"] and "param" not in arguments else None
