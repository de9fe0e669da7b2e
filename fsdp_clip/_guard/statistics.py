"""Restore BatchNorm's running statistics after a bad batch.

The forward updates them before anybody knows that the batch is bad. So each step keeps a copy of
them for the next.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._core import devices, search
from .._core.arguments import Selection
from .._core.internals import (
    RUNNING_STATISTICS,
    ScriptModule,
    buffers_of,
    fake_mode,
    foreach_copy_,
    local_of,
)
from .._core.memory import is_freed, is_ordinary
from .._core.model import Model

_NAMES = (*RUNNING_STATISTICS, "num_batches_tracked")
_BufferKey = tuple[nn.Module, str]


class _Flat(NamedTuple):
    """The buffers of one device and dtype, and one vector with the earlier values of them all."""

    buffers: list[Tensor]
    earlier: Tensor
    parts: list[Tensor]  # of `earlier`, one for each buffer


class RunningStatistics:
    """The copy of one model's statistics. It lasts as long as its clipper.

    Attributes:
        earlier: Each buffer's values after the last step, or as they have been loaded since.
    """

    def __init__(self) -> None:
        self.earlier: dict[_BufferKey, Tensor] = {}
        self._keys: list[_BufferKey] = []
        self._holders: list[nn.Module] = []  # of parameters that were given without a module
        self._trees: list[int] | None = None  # for which `_keys` was made
        self._memory: object = None  # for which `_flats` was made
        self._flats: list[_Flat] = []
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    def start(self, selection: Selection) -> None:
        # A normalisation layer has a weight and a bias of one length. Without those, no search.
        pairs = itertools.pairwise(selection.tensors)
        scales = [weight for weight, bias in pairs if 0 < _length(weight) == _length(bias)]
        self._holders = _with_statistics(key.module for key in search.registrations_of(scales))
        self._follow(selection)
        self.save()

    def _follow(self, selection: Selection) -> None:
        modules = _with_statistics([*search.modules_in(selection.roots), *self._holders])
        self._keys = [(m, name) for m in modules for name in _NAMES if name in buffers_of(m)]
        _remove(self._hooks)
        for module in modules:
            if not isinstance(module, ScriptModule):
                self._hooks.append(module.register_load_state_dict_pre_hook(_OnLoad(self)))

    def _shown(self) -> list[Any]:
        """The buffers as they are now, with None for one that is gone."""
        tables = ((buffers_of(module), name) for module, name in self._keys)
        return [table[name] if name in table else None for table, name in tables]  # noqa: SIM401

    def _buffers(self) -> dict[_BufferKey, Tensor]:
        found = zip(self._keys, self._shown(), strict=True)
        return {key: local_of(buffer) for key, buffer in found if _can_be_repaired(buffer)}

    def save(self) -> None:
        """Take the present values as those to go back to."""
        self.take(self._buffers())

    def take(self, values: Mapping[_BufferKey, Tensor]) -> None:
        self.earlier |= {key: value.detach().clone() for key, value in values.items()}
        self._memory = None

    def after_step(self, model: Model, skipped: Tensor) -> None:
        """If the step is skipped and has made any statistic non-finite, restore them all.

        A NaN is repaired in any case, as it may come from a batch that the loop itself has dropped.
        """
        if (trees := [tree.serial for tree in model.trees]) != self._trees:
            self._follow(model.selection)
            self._trees, self._memory = trees, None
        if not self._keys or fake_mode():
            return
        memory = [(id(each), each.data_ptr()) for each in self._shown() if each is not None]
        if memory != self._memory:
            self._pack()
            self._memory = memory
        if self._flats:
            devices.outlive_capture(self._flats, skipped.device)
            _repair(self._flats, skipped)

    def _pack(self) -> None:
        by_kind: dict[object, dict[_BufferKey, Tensor]] = defaultdict(dict)
        for key, buffer in self._buffers().items():
            # Through `.data`, a write does not fail a backward that is still to come.
            by_kind[buffer.device, buffer.dtype][key] = buffer.data.view(-1)
        known, self.earlier, self._flats = self.earlier, {}, []
        for buffers in by_kind.values():
            with torch.inference_mode(False):
                earlier = torch.cat([_or_initial(known, *item) for item in buffers.items()])
                parts = list(earlier.split(list(map(len, buffers.values()))))
            self.earlier.update(zip(buffers, parts, strict=True))
            self._flats.append(_Flat(list(buffers.values()), earlier, parts))


def _repair(flats: list[_Flat], skipped: Tensor) -> None:
    pairs = [(flat, torch.cat(flat.buffers)) for flat in flats]
    corrupted = torch.zeros_like(skipped)
    for flat, now in pairs:
        if now.is_floating_point():
            corrupted |= devices.move(
                (flat.earlier.isfinite() & ~now.isfinite()).any(), corrupted.device
            )
    if devices.is_host(corrupted.device) and not corrupted:
        for flat, now in pairs:
            flat.earlier.copy_(now)
        return
    restores_all = corrupted & skipped
    for flat, now in pairs:
        restores = now.isnan() | devices.move(restores_all, now.device)
        torch.where(restores, flat.earlier, now, out=flat.earlier)
        foreach_copy_(flat.buffers, flat.parts)


def _or_initial(known: Mapping[_BufferKey, Tensor], key: _BufferKey, buffer: Tensor) -> Tensor:
    """The earlier values of a buffer, or else those of a new layer, whose variance is 1."""
    values = known.get(key)
    if values is None or values.is_meta or values.numel() != len(buffer):
        return torch.full_like(buffer, key[1] == "running_var")
    return devices.move(values, buffer.device).to(buffer.dtype).reshape(-1)


def _with_statistics(modules: Iterable[nn.Module]) -> list[nn.Module]:
    def has_some(module: nn.Module) -> bool:
        table = buffers_of(module)
        return any(
            name in table and not nn.parameter.is_lazy(table[name]) for name in RUNNING_STATISTICS
        )

    return list(filter(has_some, dict.fromkeys(modules)))


def _length(param: Tensor) -> int:
    """The length of a vector, or 0 for any other tensor."""
    return len(param) if not nn.parameter.is_lazy(param) and param.ndim == 1 else 0


def _can_be_repaired(buffer: Any) -> bool:
    if not isinstance(buffer, Tensor) or not is_ordinary(shard := local_of(buffer)):
        return False
    return shard.is_contiguous() and not (shard.is_meta or shard.is_inference() or is_freed(shard))


class _OnLoad:
    """A hook that makes loaded statistics the ones to go back to."""

    def __init__(self, statistics: RunningStatistics) -> None:
        self._statistics = weakref.ref(statistics)

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        found = {(module, name): state.get(prefix + name) for name in _NAMES}
        if statistics := self._statistics():
            statistics.take({at: local_of(v) for at, v in found.items() if isinstance(v, Tensor)})

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of the model get a function that does nothing with its arguments."""
        return functools.partial, (itertools.chain,)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
