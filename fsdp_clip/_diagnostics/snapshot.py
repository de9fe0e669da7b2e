"""Save the modules' buffers and the random states before a step, so that it can be run again.

Note [Constant buffers]
  Small buffers are copied in every step. A large one, such as a rotary table, is mostly constant,
  and is copied again only when its version counter has moved. But a write through `.data`, or by
  BatchNorm's kernel, moves no counter. So a large buffer is compared with its copy after its first
  step, and if it has changed unseen, it is treated like a small one from then on.

  A forward may also update a frozen parameter, such as a codebook. So the smallest of those count
  as buffers, up to a limit: a frozen backbone is too large to copy.
"""

from __future__ import annotations

import random
import sys
import weakref
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import devices
from .._core.internals import (
    FLATTENED,
    RUNNING_STATISTICS,
    buffers_of,
    foreach_copy_,
    local_of,
    version_of,
)
from .._core.memory import is_freed, is_ordinary
from .._core.warn import warn_once

_LARGE, _MOST_FROZEN = 2**16, 2**26  # bytes

# A storage, an address and a shape, which change when `.data` is assigned to or an observer is
# resized. The address alone would not tell, as new memory often lies where the old one did.
_Memory = tuple[object, int, torch.Size]


class SavedBuffers:
    """Copies of a model's buffers from before the step. It lasts as long as its clipper."""

    def __init__(self) -> None:
        self._owners: list[_ModuleBuffers] = []
        self._frozen: list[Tensor] = []
        self._sorted: list[Tensor | None] = []  # the buffers that the next two are made for
        self._small: list[_SmallBuffers] = []
        self._kept: dict[int, _LargeBuffer] = {}  # by the id of the buffer, which each holds

    def save(self, modules: list[nn.Module], parameters: list[Tensor]) -> None:
        self._frozen = _smallest_frozen(parameters)
        self._owners = list(map(_ModuleBuffers.of, filter(buffers_of, modules)))
        buffers = [buffer for owner in self._owners for buffer in owner.buffers.values()]
        buffers += self._frozen
        are_the_same = len(buffers) == len(self._sorted) and all(map(is_, buffers, self._sorted))
        if not (are_the_same and all(small.fits() for small in self._small)):
            self._sort()
            self._sorted = [] if any(map(_may_get_values, buffers)) else buffers
        for small in self._small:
            small.refresh()
        for kept in self._kept.values():
            kept.refresh()

    def _sort(self) -> None:
        """Sort the buffers into small and large ones."""
        named = {id(b): (name, b) for owner in self._owners for name, b in owner.buffers.items()}
        named |= {id(param): ("a frozen parameter", param) for param in self._frozen}
        earlier, self._kept = self._kept, {}
        by_kind: dict[object, list[Tensor]] = defaultdict(list)
        for key, (name, buffer) in named.items():
            if buffer is None or _may_get_values(buffer) or buffer.is_nested:
                continue
            shard = local_of(buffer)
            # Running statistics are constant only while their module is in eval mode.
            if not _is_plain(shard) or (shard.nbytes > _LARGE and name not in RUNNING_STATISTICS):
                self._kept[key] = earlier.get(key) or _LargeBuffer(name, buffer)
            else:
                by_kind[shard.device, shard.dtype].append(shard)
        self._small = list(map(_SmallBuffers, by_kind.values()))

    def check_new_ones(self) -> None:
        """After the closure, see if new large buffers are constant, with a host sync each."""
        if unchecked := [kept for kept in self._kept.values() if not kept.is_checked]:
            present = {id(b) for owner in self._owners for b in buffers_of(owner.module).values()}
            present.update(map(id, self._frozen))
            for kept in unchecked:
                if id(kept.buffer) in present:  # and not one that every step replaces
                    kept.check()

    def restore(self) -> None:
        """Write back only what has changed, as constants may be expanded or read-only."""
        for owner in self._owners:
            owner.restore()
        for small in self._small:
            small.restore()
        for kept in self._kept.values():
            kept.restore()

    def release(self) -> None:
        """Let go of the modules' attributes, which may hold the last step's activations."""
        self._owners = []


class _ModuleBuffers(NamedTuple):
    """Which buffers a module had, as its forward may replace them by assigning to them."""

    module: nn.Module
    buffers: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> _ModuleBuffers:
        return cls(module, dict(buffers_of(module).items()), dict(vars(module)))

    def restore(self) -> None:
        table = buffers_of(self.module)
        replaced = [n for n, old in self.buffers.items() if n not in table or table[n] is not old]
        for name in replaced:
            table[name] = self.buffers[name]
        if replaced:  # a table that grows on demand has its length noted beside it
            numbers = {name: old for name, old in self.attributes.items() if _is_number(old)}
            numbers.pop("training", None)
            vars(self.module).update(numbers)


class _SmallBuffers:
    """Buffers of one device and dtype, which one kernel copies in every step."""

    def __init__(self, shards: list[Tensor]) -> None:
        self._shards, self._places = shards, _memory_of_each(shards)
        with torch.inference_mode(False):
            self._copies = list(map(torch.empty_like, shards))

    def fits(self) -> bool:
        return _memory_of_each(self._shards) == self._places

    def refresh(self) -> None:
        foreach_copy_(self._copies, self._shards)

    def restore(self) -> None:
        for shard, copy, place in zip(self._shards, self._copies, self._places, strict=True):
            if not _is_alike(shard, copy):
                _write(shard, copy, place)


class _LargeBuffer:
    """A large or unusual buffer, whose copy outlasts the step. See Note [Constant buffers]."""

    def __init__(self, name: str, buffer: Tensor) -> None:
        self._name, self.buffer = name, buffer
        self._changes_unseen = False
        self.is_checked = not _is_plain(local_of(buffer))  # others cannot be compared
        self._take_copy()

    def _take_copy(self) -> None:
        shard = local_of(self.buffer)
        self._copy, self._place = shard.clone(), _memory_of(shard)
        self._versions = _versions_of(self.buffer)

    def _looks_changed(self) -> bool:
        has_moved = self._place != _memory_of(local_of(self.buffer))
        return self._changes_unseen or has_moved or self._versions != _versions_of(self.buffer)

    def refresh(self) -> None:
        if self._looks_changed():
            self._take_copy()

    def check(self) -> None:
        if not self._looks_changed():
            self.is_checked = True
            self._changes_unseen = not _is_alike(local_of(self.buffer), self._copy)
            if not self._changes_unseen:
                self._copy = self._copy.cpu()

    def restore(self) -> None:
        shard = local_of(self.buffer)
        if self._looks_changed():
            _write(shard, self._copy, self._place)
        elif _is_plain(shard) and not _is_alike(shard, self._copy):
            self._changes_unseen = True
            self._take_copy()  # the old one may be from many steps ago
            warn_once(
                f"The buffer {self._name!r} was taken for a constant, but has been written to "
                "through `.data` or a kernel, so it cannot be restored this time. From now on it "
                "is saved in every step.",
                never_raise=True,
            )


def _smallest_frozen(parameters: list[Tensor]) -> list[Tensor]:
    """The frozen parameters that count as buffers. Not FSDP's shards, which no forward sees."""
    plain: list[Tensor] = [param for param in parameters if type(param) is nn.Parameter]
    frozen = [p for p in plain if not (p.requires_grad or hasattr(p, FLATTENED)) and _is_plain(p)]
    frozen.sort(key=attrgetter("nbytes"))
    totals = list(accumulate(param.nbytes for param in frozen))
    return frozen[: bisect(totals, _MOST_FROZEN)]


def _memory_of_each(shards: list[Tensor]) -> list[_Memory]:
    return [(weakref.ref(s.untyped_storage()), s.data_ptr(), s.shape) for s in shards]


def _memory_of(shard: Tensor) -> _Memory:
    return _memory_of_each([shard])[0] if _is_plain(shard) else (None, 0, shard.shape)


def _may_get_values(buffer: Tensor | None) -> bool:
    """Whether the buffer has no values yet: it is lazy, on the meta device, or freed."""
    if buffer is None or buffer.is_nested:
        return False
    if nn.parameter.is_lazy(buffer) or (shard := local_of(buffer)).is_meta:
        return True
    return _is_plain(shard) and is_freed(shard)


def _is_plain(shard: Tensor) -> bool:
    return is_ordinary(shard) and not shard.is_quantized


def _is_number(value: Any) -> bool:
    if issubclass(type(value), Tensor):  # `isinstance` would wake up a proxy
        return value.dim() == 0
    return value is None or type(value) in (int, float, bool)


def _versions_of(buffer: Tensor) -> list[int]:
    """The version counters of a buffer and its shard. Inference tensors have none."""
    return [version_of(each) for each in (buffer, local_of(buffer)) if not each.is_inference()]


def _is_alike(shard: Tensor, copy: Tensor) -> bool:
    """Whether the two are equal bit for bit, so that a NaN equals itself."""
    if (shard.shape, shard.dtype) != (copy.shape, copy.dtype):
        return False
    return torch.equal(_bytes_of(shard), _bytes_of(copy.to(shard.device)))


def _bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _write(shard: Tensor, values: Tensor, place: _Memory) -> None:
    with torch.inference_mode(shard.is_inference()), torch.no_grad():
        if _memory_of(shard) == place:
            shard.copy_(values)
        else:  # its new memory may be a batch's. A new dtype stays, as FSDP1 casts only once.
            shard.data = values.to(shard.device, shard.dtype, copy=True)


class RandomStates:
    """The global random states of torch, Python and NumPy. Reading them costs no host sync."""

    def __init__(self, model_devices: Iterable[torch.device]) -> None:
        self._python = random.getstate()
        numpy = sys.modules.get("numpy")
        self._numpy = numpy.random.get_state(legacy=False) if numpy else None
        self._cpu = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in _accelerators(model_devices)
        }
        self._dtensor = dict(_dtensor_random_states())

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        _dtensor_random_states().update(self._dtensor)


def _accelerators(model_devices: Iterable[torch.device]) -> set[torch.device]:
    """The model's accelerators, and the process's own, on which offloaded parameters compute."""
    found, module = set(model_devices), torch.get_device_module()
    if hasattr(module, "is_initialized") and module.is_initialized():
        found.add(devices.current(module.__name__.rpartition(".")[2]))
    return {device for device in found if device.type not in ("cpu", "meta")}


def _dtensor_random_states() -> dict[str, Tensor]:
    """The dict in which older releases keep DTensor's. Later ones use the device's generator."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return getattr(tracker, "rng_states", {})
