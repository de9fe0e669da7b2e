"""What the probes have seen of one run, in the order of time. It holds no activation."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from .._core import devices
from .._core.internals import (
    local_of,
    no_autocast,
    parameters_of,
    real_tensors,
    require_attributes,
    stored_values,
)
from .._core.kernels import quick_norm
from .._core.memory import has_floats, is_freed, is_ordinary
from .._core.pieces import module_infos

_ROWS = 4096  # of each page of readings


class ProbedModule(NamedTuple):
    """A module with a probe."""

    name: str
    root: int  # which of the given modules it lies in
    is_root: bool
    has_weight: bool  # so it cannot take a mask as its first argument
    is_torchs: bool  # so it makes none either, if it has a weight


class Reading(NamedTuple):
    """Where two numbers about a tensor lie, until they are fetched."""

    device: torch.device
    row: int


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One forward of one module."""

    site: ProbedModule
    micro_batch: int
    is_outermost: bool
    is_recomputed: bool  # by activation checkpointing, in the backward
    entry: int  # the place of its first sighting
    source: ModuleCall | None = None  # which has made its first argument


class Kind(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    ARRIVING = enum.auto()  # a gradient from the loss, or from a later stage
    LEAVING = enum.auto()  # one that a module hands to another, or to a weight


class Observation(NamedTuple):
    kind: Kind
    call: ModuleCall
    readings: list[Reading]  # the least and the largest value of each tensor


class Trace:
    """Nothing but `fetch` syncs with the host."""

    def __init__(self, with_norms: bool) -> None:
        self.sightings: list[Observation] = []
        self.norms: dict[int, list[Reading]] = defaultdict(list)  # of the weights' gradients
        self._with_norms = with_norms
        self._pages: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._counts: dict[torch.device, int] = defaultdict(int)

    def add(self, kind: Kind, call: ModuleCall, seen: Iterable[Tensor | None]) -> None:
        with _unobserved():
            readings = [self._write(*torch.aminmax(values)) for values in _values_of(seen)]
        self.sightings.append(Observation(kind, call, readings))

    def add_norms(self, micro_batch: int, gradients: Iterable[Tensor | None]) -> None:
        if self._with_norms:
            with _unobserved():
                for values in _values_of(gradients):
                    norm = quick_norm(values)
                    self.norms[micro_batch].append(self._write(norm, norm))

    def _write(self, first: Tensor, second: Tensor) -> Reading:
        device = first.device
        reading, pages = Reading(device, self._counts[device]), self._pages[device]
        self._counts[device] += 1
        if reading.row % _ROWS == 0:
            pages.append(torch.zeros(_ROWS, 2, dtype=devices.widest(device), device=device))
        pages[-1][reading.row % _ROWS].copy_(torch.stack([first, second]))
        return reading

    def fetch(self) -> dict[Reading, list[float]]:
        return {
            Reading(device, row): numbers
            for device, pages in self._pages.items()
            for row, numbers in enumerate(torch.cat(pages)[: self._counts[device]].tolist())
        }


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Activation checkpointing counts the operators of a forward, and must not meet ours."""
    with real_tensors(), torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield


def _values_of(seen: Iterable[Tensor | None]) -> Iterator[Tensor]:
    """This rank's real numbers. Other subclasses than DTensor, and 8-bit floats, are left out."""
    for tensor in seen:
        if tensor is None or (values := local_of(tensor)).is_nested:
            continue
        if values.is_sparse:
            values = stored_values(values)
        if values.is_complex() and is_ordinary(values) and not is_freed(values):
            values = torch.view_as_real(values.resolve_conj())
        if has_floats(values):
            yield values


_DEEPEST = 4  # containers around a tensor


@contextlib.contextmanager
def probing(roots: list[nn.Module], trail: Trace) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        backward = _BackwardProbes(trail)
        undo.callback(backward.remove)
        probes = _ForwardProbes(trail, backward)
        for module, site in _probed_modules(roots).items():
            undo.enter_context(_calling_through(module, functools.partial(probes.run, site)))
        undo.enter_context(_without_recompiling())
        yield


def _probed_modules(roots: list[nn.Module]) -> dict[nn.Module, ProbedModule]:
    homes = module_infos(roots)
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
        sites[module] = ProbedModule(
            name=prefix.removesuffix("."),
            root=home.root,
            is_root=not home.prefix,
            has_weight="weight" in parameters_of(module) or "weight" in vars(module),
            is_torchs=type(module).__module__.startswith("torch."),
        )
    return sites


def _hidden_by(module: nn.Module) -> list[nn.Module]:
    """A probe inside would void the compiled code, or be copied to DataParallel's replicas."""
    if _is_compiled_module(module) or isinstance(module, nn.DataParallel):
        return list(module.modules())[1:]
    return []


class _ForwardProbes:
    def __init__(self, trail: Trace, backward: _BackwardProbes) -> None:
        self._trail, self._backward = trail, backward
        self._running: list[ModuleCall] = []
        self._forwards: Counter[ProbedModule] = (
            Counter()
        )  # of the modules that were called outermost
        self._of_roots: dict[int, int] = {}  # the micro-batch of each root's last forward

    def run(
        self, site: ProbedModule, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_transformed():  # as by vmap, whose tensors must not leave it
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

    def _enter(self, site: ProbedModule, arguments: list[Any]) -> ModuleCall:
        caller = self._running[-1] if self._running else None
        is_recomputed = is_in_backward()
        if caller:
            micro_batch = caller.micro_batch
        elif is_recomputed:
            micro_batch = self._backward.micro_batch
        else:
            micro_batch = self._backward.micro_batch = self._count_forward(site)
        is_outermost, entry = not (caller or is_recomputed), len(self._trail.sightings)
        call = ModuleCall(site, micro_batch, is_outermost, is_recomputed, entry)
        inputs = list(_tensors_in(arguments))
        self._trail.add(Kind.INPUT, call, inputs)
        self._backward.follow(inputs, caller)
        if inputs:
            call.source = self._backward.maker_of(inputs[0]) or caller
        return call

    def _count_forward(self, site: ProbedModule) -> int:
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


_NodeGradients = tuple[Tensor | None, ...]


class _BackwardProbes:
    """It holds no node, as each keeps its activations alive. The nodes hold their owners instead.

    Attributes:
        micro_batch: The one whose forward or backward is running.
    """

    def __init__(self, trail: Trace) -> None:
        self._trail = trail
        self.micro_batch = 0
        self._handles: list[RemovableHandle] = []
        self._marked: list[dict[object, Any]] = []  # the nodes' metadata, with `self` as our key

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for metadata in self._marked:
            del metadata[self]

    def maker_of(self, tensor: Tensor) -> ModuleCall | None:
        node = _node_of(tensor)
        return node.metadata.get(self) if node else None

    def follow(self, tensors: list[Tensor], owner: ModuleCall | None) -> None:
        """Give `owner` the nodes behind `tensors` that nobody has. None is the code outside."""
        waiting = [node for node in map(_node_of, tensors) if node and self._claim(node, owner)]
        while waiting and owner:
            node = waiting.pop()
            leaving, to_weights = [], []
            for index, (following, _) in enumerate(node.next_functions):
                if following is None:
                    continue
                if leaf := _leaf_behind(following):
                    leaving.append(index)
                    if isinstance(leaf.variable, nn.Parameter):
                        to_weights.append(index)
                        self._follow_weight(leaf, owner)
                elif self._claim(following, owner):
                    waiting.append(following)
                elif following.metadata[self] is not owner:
                    leaving.append(index)
            if leaving:
                hook = functools.partial(self._on_node, owner, leaving, to_weights)
                self._handles.append(node.register_hook(hook))

    def await_gradients(self, outputs: list[Tensor], call: ModuleCall) -> None:
        """Of the model's own outputs, before any hook that a module has put on them."""
        for output in outputs:
            if _node_of(output):
                hook = functools.partial(self._on_arrival, call)
                self._handles.append(_hook_first(output, hook))

    def _claim(self, node: Any, owner: ModuleCall | None) -> bool:
        if self in node.metadata:
            return False
        node.metadata[self] = owner
        self._marked.append(node.metadata)
        return True

    def _follow_weight(self, leaf: Any, owner: ModuleCall) -> None:
        """The weight's own hooks run between our last node and this."""
        if self._claim(leaf, owner):
            hook = functools.partial(self._on_weight, owner)
            self._handles.append(leaf.register_prehook(hook))

    def _on_arrival(self, call: ModuleCall, gradient: Tensor | None) -> None:
        self.micro_batch = call.micro_batch
        self._trail.add(Kind.ARRIVING, call, [gradient])

    def _on_node(
        self,
        owner: ModuleCall,
        leaving: list[int],
        to_weights: list[int],
        results: _NodeGradients,
        _: object,
    ) -> None:
        self.micro_batch = owner.micro_batch
        self._trail.add(Kind.LEAVING, owner, [results[index] for index in leaving])
        self._trail.add_norms(owner.micro_batch, [results[index] for index in to_weights])

    def _on_weight(self, first_user: ModuleCall, gradients: _NodeGradients) -> None:
        """All micro-batches may share this node."""
        call = dataclasses.replace(first_user, micro_batch=self.micro_batch)
        self._trail.add(Kind.LEAVING, call, gradients)


def _node_of(tensor: Tensor) -> Any:
    """A view that was made and written to without autograd raises if it is asked."""
    return tensor.grad_fn if torch.is_grad_enabled() else None


_tracker = ModuleTracker()  # never entered, so it hooks nothing


def require_probe_names() -> None:
    """Raise now if this torch lacks a private name that the probes would need later."""
    require_attributes(torch, "_C._are_functorch_transforms_active", "Tensor._backward_hooks")
    require_attributes(torch, "_dynamo.eval_frame._stance.stance")
    require_attributes(nn.Module, "_call_impl", "_compiled_call_impl")


def is_in_backward() -> bool:
    return _tracker.is_bw


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def _leaf_behind(node: Any) -> Any:
    """The node that accumulates a leaf's gradient, if `node` is that or a mere cast of the leaf.

    Autocast keeps such a cast for all the forwards under it, just as the leaf keeps its own node.
    """
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node if node.name() == "torch::autograd::AccumulateGrad" else None


def _hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """`register_hook`, ahead of the hooks that are there. They run in their order of insertion."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


@contextlib.contextmanager
def _calling_through(module: nn.Module, outer: Callable[..., Any]) -> Iterator[None]:
    """Inside, `module(...)` is `outer(call, ...)`, where `call` runs its hooks and its forward.

    Hooks of our own would lie inside what `module.compile()` has compiled, and void it.
    """
    name = "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"
    attributes, own = vars(module), vars(module).get(name)
    attributes[name] = functools.partial(outer, getattr(module, name))
    try:
        yield
    finally:
        del attributes[name]
        if own is not None:
            attributes[name] = own


def is_compiled(function: Any) -> bool:
    """Whether it comes from torch.compile, and not from torch.compiler.disable."""
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not hasattr(function, "_torchdynamo_disable")


def _is_compiled_module(module: Any) -> bool:
    """By torch.compile on it or on its forward, or by its own `compile`."""
    return module._compiled_call_impl is not None or is_compiled(getattr(module, "forward", None))


def _without_recompiling() -> Any:
    """A context in which compiled code runs where it still fits, and all other code eagerly."""
    is_off = torch._dynamo.eval_frame._stance.stance == "force_eager"
    return torch.compiler.set_stance("force_eager" if is_off else "eager_on_recompile")
