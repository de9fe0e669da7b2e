"""Look at what goes into each module and what comes out, during the second run alone.

A probe stands around a module's whole call, and so around its hooks. It changes no tensor and adds
nothing to the graph, so a sound run has the same bits with probes as without.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..._model.pieces import homes_in
from ..._torch import autograd, compiler, modules
from .backward import BackwardProbes
from .trail import Call, Kind, Site, Trail

_DEEPEST = 4  # containers around a tensor


@contextlib.contextmanager
def probing(roots: list[nn.Module], trail: Trail) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        backward = BackwardProbes(trail)
        undo.callback(backward.remove)
        probes = _Probes(trail, backward)
        for module, site in _sites_in(roots).items():
            undo.enter_context(modules.calling_through(module, functools.partial(probes.run, site)))
        undo.enter_context(compiler.nothing_anew())
        yield


def _sites_in(roots: list[nn.Module]) -> dict[nn.Module, Site]:
    homes = homes_in(roots)
    names = {(home.root, home.prefix) for home in homes.values() if home.prefix}
    names_clash = len({prefix for _, prefix in names}) < len(names)
    hidden = {inner for module in homes for inner in _hidden_by(module)}
    sites = {}
    for module, home in homes.items():
        if module in hidden:
            continue
        prefix = home.prefix
        if names_clash or (len(roots) > 1 and not prefix):
            prefix = f"parameters[{home.root}].{prefix}"
        sites[module] = Site(
            name=prefix.removesuffix("."),
            root=home.root,
            is_root=not home.prefix,
            has_weight="weight" in modules.parameters_of(module) or "weight" in vars(module),
            is_torchs=type(module).__module__.startswith("torch."),
        )
    return sites


def _hidden_by(module: nn.Module) -> list[nn.Module]:
    """A probe inside would void the compiled code, or be copied to DataParallel's replicas."""
    if compiler.is_compiled_module(module) or isinstance(module, nn.DataParallel):
        return list(module.modules())[1:]
    return []


class _Probes:
    def __init__(self, trail: Trail, backward: BackwardProbes) -> None:
        self._trail, self._backward = trail, backward
        self._running: list[Call] = []
        self._forwards: Counter[Site] = Counter()  # of the modules that were called outermost
        self._of_roots: dict[int, int] = {}  # the micro-batch of each root's last forward

    def run(self, site: Site, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if autograd.is_transformed():  # as by vmap, whose tensors must not leave it
            return inner(*args, **kwargs)
        call = self._enter(site, [*args, *kwargs.values()])
        self._running.append(call)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._running.pop()
        outputs = list(_tensors_in(result))
        self._trail.add(Kind.OUTPUT, call, outputs)
        self._backward.follow(outputs, call)
        if call.is_outermost:
            self._backward.await_gradients(outputs, call)
        return result

    def _enter(self, site: Site, arguments: list[Any]) -> Call:
        caller = self._running[-1] if self._running else None
        is_recomputed = autograd.is_in_backward()
        if caller:
            micro_batch = caller.micro_batch
        elif is_recomputed:
            micro_batch = self._backward.micro_batch
        else:
            micro_batch = self._backward.micro_batch = self._count_forward(site)
        is_outermost, entry = not (caller or is_recomputed), len(self._trail.sightings)
        call = Call(site, micro_batch, is_outermost, is_recomputed, entry)
        inputs = list(_tensors_in(arguments))
        self._trail.add(Kind.INPUT, call, inputs)
        self._backward.follow(inputs, caller)
        if inputs:
            call.source = self._backward.maker_of(inputs[0]) or caller
        return call

    def _count_forward(self, site: Site) -> int:
        """A loop may call a part of the model after the whole, or only ever call its parts."""
        count = self._forwards[site]
        self._forwards[site] += 1
        if site.is_root:
            self._of_roots[site.root] = count
        return self._of_roots.get(site.root, count)


def _tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The ones that can fail to be finite."""
    items: Any = ()
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, (list, tuple)):
        items = value
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth < _DEEPEST:
        for item in items:
            yield from _tensors_in(item, depth + 1)
