"""The global random states, which both runs of a step must start from."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable

import torch

from ..._base import devices
from ..._torch import dtensor


class RandomStates:
    """Those of torch, Python and NumPy. Reading them costs no host sync."""

    def __init__(self, model_devices: Iterable[torch.device]) -> None:
        self._python = random.getstate()
        numpy = sys.modules.get("numpy")
        self._numpy = numpy.random.get_state(legacy=False) if numpy else None
        self._cpu = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in _accelerators(model_devices)
        }
        self._dtensor = dict(dtensor.own_random_states())

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        dtensor.own_random_states().update(self._dtensor)


def _accelerators(model_devices: Iterable[torch.device]) -> set[torch.device]:
    """Offloaded parameters lie on the CPU, but their model runs on the process's own device."""
    found, module = set(model_devices), torch.get_device_module()
    if hasattr(module, "is_initialized") and module.is_initialized():
        found.add(devices.current(module.__name__.rpartition(".")[2]))
    return {device for device in found if device.type not in ("cpu", "meta")}
