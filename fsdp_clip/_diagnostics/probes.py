"""Record the values that go into and come out of each module, during a closure's second run.

A probe wraps a module's whole call, and so its hooks too. It changes no tensor and adds nothing to
the graph, so a normal run has the same bits with probes as without.

In the backward, a hook on a module's input would see only the sum of what all its readers send
back, and torch's backward hooks for modules change the graph. So each node of the graph is assigned
to the call that has made it, and the hooks are on the nodes whose results leave that call.
"""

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
    replaced_attribute,
    require_attributes,
    stored_values,
)
from .._core.kernels import quick_norm
from .._core.memory import has_floats, is_freed, is_ordinary
from .._core.pieces import module_infos

_ROWS = 4096  # of each page of readings


class ProbedModule(NamedTuple):
    """What is known of a module that has a probe."""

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

    probed: ProbedModule
    micro_batch: int
    is_outermost: bool
    is_recomputed: bool  # by activation checkpointing, in the backward
    entry: int  # the place of its first observation
    source: ModuleCall | None = None  # which has made its first argument


class Kind(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    ARRIVING = enum.auto()  # a gradient from the loss, or from a later stage
    LEAVING = enum.auto()  # one that a module hands to another, or to a weight


class Observation(NamedTuple):
    """The tensors that a probe has seen at one point of a call."""

    kind: Kind
    call: ModuleCall
    readings: list[Reading]  # the least and the largest value of each tensor


class Trace:
    """The observations of one run, in the order of time. It holds no activation.

    Nothing but `fetch` syncs with the host.
    """

    def __init__(self, with_norms: bool) -> None:
        self.observations: list[Observation] = []
        self.norms: dict[int, list[Reading]] = defaultdict(list)  # of the weights' gradients
        self._with_norms = with_norms
        self._pages: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._counts: dict[torch.device, int] = defaultdict(int)

    def add(self, kind: Kind, call: ModuleCall, seen: Iterable[Tensor | None]) -> None:
        with _unobserved():
            readings = [self._write(*torch.aminmax(values)) for values in _values_of(seen)]
        self.observations.append(Observation(kind, call, readings))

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
    """Hide our operators from activation checkpointing, which counts those of a forward."""
    with real_tensors(), torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield


def _values_of(seen: Iterable[Tensor | None]) -> Iterator[Tensor]:
    """The local real values of the tensors. Most subclasses, and 8-bit floats, are left out."""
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
def probing(roots: list[nn.Module], trace: Trace) -> Iterator[None]:
    """Inside, the modules of `roots` record into `trace`."""
    with contextlib.ExitStack() as undo:
        backward = _BackwardProbes(trace)
        undo.callback(backward.remove)
        probes = _ForwardProbes(trace, backward)
        for module, probed in _probed_modules(roots).items():
            undo.enter_context(_calling_through(module, functools.partial(probes.run, probed)))
        undo.enter_context(_without_recompiling())
        yield


def _probed_modules(roots: list[nn.Module]) -> dict[nn.Module, ProbedModule]:
    infos = module_infos(roots)
    names = {(info.root, info.prefix) for info in infos.values() if info.prefix}
    names_clash = len({prefix for _, prefix in names}) < len(names)
    hidden = {inner for module in infos for inner in _hidden_by(module)}
    probed_modules = {}
    for module, info in infos.items():
        if module in hidden:
            continue
        prefix = info.prefix
        if names_clash or (len(roots) > 1 and not prefix):
            prefix = f"parameters[{info.root}].{prefix}"
        probed_modules[module] = ProbedModule(
            name=prefix.removesuffix("."),
            root=info.root,
            is_root=not info.prefix,
            has_weight="weight" in parameters_of(module) or "weight" in vars(module),
            is_torchs=type(module).__module__.startswith("torch."),
        )
    return probed_modules


def _hidden_by(module: nn.Module) -> list[nn.Module]:
    """The inner modules that take no probe: it would void compiled code, or be replicated."""
    if _is_compiled_module(module) or isinstance(module, nn.DataParallel):
        return list(module.modules())[1:]
    return []


class _ForwardProbes:
    def __init__(self, trace: Trace, backward: _BackwardProbes) -> None:
        self._trace, self._backward = trace, backward
        self._running: list[ModuleCall] = []
        self._forwards: Counter[ProbedModule] = (
            Counter()
        )  # of the modules that were called outermost
        self._of_roots: dict[int, int] = {}  # the micro-batch of each root's last forward

    def run(
        self, probed: ProbedModule, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_transformed():  # as by vmap, whose tensors must not leave it
            return inner(*args, **kwargs)
        call = self._enter(probed, [*args, *kwargs.values()])
        self._running.append(call)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._running.pop()
        outputs = list(_tensors_in(result))
        self._trace.add(Kind.OUTPUT, call, outputs)
        self._backward.follow(outputs, call)
        if call.is_outermost:
            self._backward.await_gradients(outputs, call)
        return result

    def _enter(self, probed: ProbedModule, arguments: list[Any]) -> ModuleCall:
        caller = self._running[-1] if self._running else None
        is_recomputed = is_in_backward()
        if caller:
            micro_batch = caller.micro_batch
        elif is_recomputed:
            micro_batch = self._backward.micro_batch
        else:
            micro_batch = self._backward.micro_batch = self._count_forward(probed)
        is_outermost, entry = not (caller or is_recomputed), len(self._trace.observations)
        call = ModuleCall(probed, micro_batch, is_outermost, is_recomputed, entry)
        inputs = list(_tensors_in(arguments))
        self._trace.add(Kind.INPUT, call, inputs)
        self._backward.follow(inputs, caller)
        if inputs:
            call.source = self._backward.maker_of(inputs[0]) or caller
        return call

    def _count_forward(self, probed: ProbedModule) -> int:
        """The micro-batch of an outermost call. A loop may also call parts of the model alone."""
        count = self._forwards[probed]
        self._forwards[probed] += 1
        if probed.is_root:
            self._of_roots[probed.root] = count
        return self._of_roots.get(probed.root, count)


def _tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The floating-point tensors inside `value`."""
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
    """The hooks on autograd's nodes. It holds no node, as each keeps its activations alive.

    Attributes:
        micro_batch: The one whose forward or backward is running.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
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
        """Assign to `owner` the nodes behind `tensors` that have none. None is the code outside."""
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
        """Observe the gradients of the model's own outputs, before any other hook on them."""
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
        """Observe a weight's gradient again after the weight's own hooks, which may corrupt it."""
        if self._claim(leaf, owner):
            hook = functools.partial(self._on_weight, owner)
            self._handles.append(leaf.register_prehook(hook))

    def _on_arrival(self, call: ModuleCall, gradient: Tensor | None) -> None:
        self.micro_batch = call.micro_batch
        self._trace.add(Kind.ARRIVING, call, [gradient])

    def _on_node(
        self,
        owner: ModuleCall,
        leaving: list[int],
        to_weights: list[int],
        results: _NodeGradients,
        _: object,
    ) -> None:
        self.micro_batch = owner.micro_batch
        self._trace.add(Kind.LEAVING, owner, [results[index] for index in leaving])
        self._trace.add_norms(owner.micro_batch, [results[index] for index in to_weights])

    def _on_weight(self, first_user: ModuleCall, gradients: _NodeGradients) -> None:
        """All micro-batches may share this node, so the running one is filled in."""
        call = dataclasses.replace(first_user, micro_batch=self.micro_batch)
        self._trace.add(Kind.LEAVING, call, gradients)


def _node_of(tensor: Tensor) -> Any:
    """The tensor's node. Without autograd it is not asked, as some views would raise."""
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


def _calling_through(module: nn.Module, outer: Callable[..., Any]) -> Any:
    """A context in which `module(...)` is `outer(call, ...)`, where `call` is the usual call.

    Forward hooks would lie inside what `module.compile()` has compiled, and invalidate it.
    """
    name = "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"
    return replaced_attribute(module, name, functools.partial(outer, getattr(module, name)))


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
