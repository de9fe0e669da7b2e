"""One call of somebody else's clipper."""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from torch import Tensor, nn

from ..._model.selection import module_behind


class Use(enum.Enum):
    """How much of `parameters` had been read before the call."""

    NONE = enum.auto()
    SOME = enum.auto()
    ALL = enum.auto()
    UNKNOWN = enum.auto()  # an iterator that does not tell


@dataclass(slots=True)
class Call:
    """Every step makes one, so this checks nothing. It must not outlive the call."""

    name: str
    site: str
    items: list[Any]  # the parameters, or FSDP1's module
    max_norm: Any
    norm_type: Any = None
    source: nn.Module | None = None  # the module whose `parameters()` was passed
    use: Use = Use.NONE
    is_generator: bool = False
    is_lone: bool = False  # one tensor, and no list
    accelerator: Any = None  # if this is its call
    norm: Any = None  # if this is the second half of a clip in two calls

    def read(self, parameters: Any) -> None:
        if isinstance(parameters, Iterator):
            self.use = _use_of(parameters)
        if isinstance(parameters, GeneratorType):
            self.is_generator, self.source = True, module_behind(parameters)
        self.items, self.is_lone = listed(parameters), isinstance(parameters, Tensor)

    @property
    def parameters(self) -> Any:
        """What means the same to the original, which warns of an empty generator."""
        if self.is_generator and not self.items:
            return (item for item in self.items)
        return self.items


def listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _use_of(iterator: Any) -> Use:
    while type(iterator) is filter:  # pickling is the one way to ask for what it reads from
        iterator = iterator.__reduce__()[1][1]
    if not isinstance(iterator, GeneratorType):
        return Use.NONE if operator.length_hint(iterator) else Use.UNKNOWN
    states = {inspect.GEN_CREATED: Use.NONE, inspect.GEN_CLOSED: Use.ALL}
    return states.get(inspect.getgeneratorstate(iterator), Use.SOME)
