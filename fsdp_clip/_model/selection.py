"""The `parameters` argument."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from types import GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Parameters = Tensor | nn.Module | Optimizer | Mapping[str, Any] | Iterable["Parameters"]


class Selection:
    """What the caller passed, sorted into modules, optimizers and tensors.

    Args:
        as_modules: Let a `module.parameters()` stand for its module, which knows more and is
            faster to read. That generator is left unread. All others are read to their end.

    Attributes:
        roots: The modules, each once.
        has_groups: An optimizer, or one of its parameter groups, was passed.
        may_be_filtered: It is a list that the caller has put together, perhaps by looking at
            `.grad`. Other ranks may then have other parameters in theirs.
    """

    def __init__(self, parameters: Parameters, as_modules: bool = True) -> None:
        self.is_generator = isinstance(parameters, GeneratorType)
        self.was_used_up = isinstance(parameters, GeneratorType) and parameters.gi_frame is None
        self.roots: list[nn.Module] = []
        self.optimizers: list[Any] = []
        self.bare_tensors: list[Tensor] = []
        self.has_groups, self._as_modules = False, as_modules
        self._add(parameters)
        self.may_be_filtered = not (self.roots or self.has_groups or self.was_used_up)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that came without a module. An optimizer may have gained some since last time."""
        if self.optimizers:
            return [*self.bare_tensors, *parameters_in(self.optimizers)]
        return self.bare_tensors

    def _add(self, given: Any) -> None:
        if type(given) is GeneratorType and self._as_modules:
            module = module_behind(given)
            given = given if module is None else module
        if type(given) is list:  # the usual case, which need not meet the slow checks below
            self._add_each(given)
        elif isinstance(given, nn.Module):
            if given not in self.roots:
                self.roots.append(given)
        elif isinstance(given, Tensor):
            self.bare_tensors.append(given)
        elif hasattr(given, "param_groups"):
            self.optimizers.append(given)
            self.has_groups = True
        elif isinstance(given, Mapping) and "params" in given:
            self._add(given["params"])
            self.has_groups = True
        elif isinstance(given, Iterable) and not isinstance(given, (str, bytes, Mapping)):
            self._add_each(list(given))
        else:
            raise TypeError(
                "Expected a module, a tensor, an optimizer, a parameter group or an iterable of "
                f"them, but found {type(given).__name__}. Pass the model, or model.parameters()."
            )

    def _add_each(self, items: list[Any]) -> None:
        if all(map(issubclass, set(map(type, items)), repeat(Tensor))):
            self.bare_tensors += items
        else:
            for item in items:
                self._add(item)


def selection_of(given: Parameters | Selection) -> Selection:
    return given if isinstance(given, Selection) else Selection(given)


def parameters_in(optimizers: Iterable[Any]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def module_behind(given: Any) -> nn.Module | None:
    """The module of a `module.parameters()` that has not been started, and will yield them all."""
    if not isinstance(given, GeneratorType) or given.gi_frame is None:
        return None
    if given.gi_code is not nn.Module.parameters.__code__:
        return None
    arguments = given.gi_frame.f_locals
    module = arguments["self"]
    # A class of the user's may override `named_parameters` to leave some out.
    is_torchs = getattr(module.named_parameters, "__module__", "").startswith("torch.")
    return module if is_torchs and arguments["recurse"] and "param" not in arguments else None
