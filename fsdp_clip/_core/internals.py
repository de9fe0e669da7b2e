"""Torch's private names for tensors, modules, groups and modes, each behind a plain function.

Those of FSDP and DDP are in `wrappers/`. The tests list the few other files that have any.

Note [A lost name]
  If a later torch drops a private name, that costs the feature that needs it, and never a clip
  whose answer is sure.
  1. If it only saves time, or a public name does the same, it is read with a default.
  2. If a check needs it that torch's own clip lacks too, the check is left out, with a warning.
  3. If the norm is in doubt without it, the call raises.
  4. If an optional feature needs it, that raises when it is turned on, and not in the one step of a
     long run that first has a use for it.
  The names that a warm call needs are read directly, inside a `try`, which costs nothing.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import traceback
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_LEAVE_OUT = "leave that out"


def resolve_or(default: Any, path: str) -> Any:
    """What `path`, as in "module:name", stands for, or `default` if this torch lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def require_attributes(owner: object, *names: str) -> None:
    """Raise the AttributeError now that a later use of these dotted names would."""
    attrgetter(*names)(owner)


def lost_name_error(lost: str | None, user: str, cure: str = _LEAVE_OUT) -> RuntimeError:
    """The error for a torch without the name `lost`. `user` is the feature that needs it."""
    return RuntimeError(
        f"torch {torch.__version__} lacks a private name that {user} needs ({lost}). Upgrade "
        f"fsdp_clip, or use an older torch. Until then, {cure}."
    )


def is_lost_name(error: AttributeError) -> bool:
    """Whether `error` came from our read of a private name, and not from the user's code."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    ours = [module for module in modules if module.startswith("fsdp_clip.")]
    return ours[-1].startswith((__name__, "fsdp_clip._core.wrappers."))


@contextlib.contextmanager
def needed_by(user: str, cure: str = _LEAVE_OUT) -> Iterator[None]:
    """Inside, turn a lost name into a `lost_name_error`. It serves as a decorator too."""
    try:
        yield
    except AttributeError as error:
        if is_lost_name(error):
            raise lost_name_error(error.name, user, cure) from error
        raise


class _Absent:
    """Stands in for a class that this torch lacks. Nothing is an instance of it."""


# Without these, a model under `replicate` counts as the plain replica that it is, and the two
# kinds of tensor go through their own operators, as other subclasses do.
Replicated = resolve_or(_Absent, "torch.distributed._composable.replicate:DDP")
AsyncCollectiveTensor = resolve_or(
    _Absent, "torch.distributed._functional_collectives:AsyncCollectiveTensor"
)
FakeTensor = resolve_or(_Absent, "torch._subclasses.fake_tensor:FakeTensor")
ScriptModule = resolve_or(_Absent, "torch.jit:ScriptModule")  # TorchScript is being removed

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FlatParameter, FSDPModule, FullyShardedDataParallel
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.distributed.tensor import DTensor, Partial, Replicate
else:
    DeviceMesh = DTensor = FlatParameter = FSDPModule = FullyShardedDataParallel = _Absent
    Partial = ProcessGroup = Replicate = ShardedGradScaler = _Absent

_F = TypeVar("_F", bound=Callable[..., Any])

_get_mode = resolve_or(None, "torch._C:_get_dispatch_mode")
_FAKE = resolve_or(None, "torch._C:_TorchDispatchModeKey.FAKE")
# The active FakeTensorMode, whose tensors have no values, or None.
fake_mode: Callable[[], Hashable] = (
    (lambda: None) if _get_mode is None or _FAKE is None else partial(_get_mode, _FAKE)
)
# To read the bookkeeping that torch keeps in tensors, also under such a mode.
real_tensors = resolve_or(nullcontext, "torch.utils._python_dispatch:_disable_current_modes")

profiler_is_on: Callable[[], bool] = resolve_or(
    lambda: True, "torch._C._autograd:_profiler_enabled"
)
# The public way is slower. Only the CPU's autocast refuses any of our operators.
no_autocast = resolve_or(partial(torch.autocast, "cpu", enabled=False), "torch._C:_DisableAutocast")
# On a DTensor, reading `.grad` or `.requires_grad` is mostly a search for an override.
no_overrides = resolve_or(nullcontext, "torch._C:DisableTorchFunctionSubclass")
_disable = resolve_or(torch.compiler.disable, "torch:_disable_dynamo")


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_F, _disable(function))


def run_when_traced(function: _F) -> _F:
    """Make torch.compile run `function` once, while tracing, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def entry_point(function: _F) -> _F:
    """Decorate a public call, to run without autograd, autocast or torch.compile.

    It shows as a named range in the profiler, and reports a lost private name as such.
    """
    name = f"fsdp_clip::{function.__qualname__.replace('._', '.').lstrip('_')}"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.set_grad_enabled(False), no_autocast():
                if not profiler_is_on():
                    return function(*args, **kwargs)
                with torch.profiler.record_function(name):
                    return function(*args, **kwargs)
        except AttributeError as error:
            if is_lost_name(error):
                cure = "try clip_grad_norm_ on the module, which needs the fewest such names"
                raise lost_name_error(error.name, "this call", cure) from error
            raise

    return never_compiled(cast(_F, call))


Table = dict[str, Any]

# Where FSDP1, torch.compile, activation checkpointing and Fabric keep the module that they wrap.
WRAPPER_ATTRIBUTES = frozenset(
    {
        "_fsdp_wrapped_module",
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)


def has_tables(module: nn.Module) -> bool:
    """Whether the module has its dicts of children and parameters, which its constructor makes."""
    return {"_modules", "_parameters"} <= vars(module).keys()


def children_of(module: nn.Module) -> Table:
    return dict(module._modules.items())


def parameters_of(module: nn.Module) -> Table:
    return dict(module._parameters.items())


def buffers_of(module: nn.Module) -> Table:
    """The module's own dict of buffers, and not a copy."""
    return module._buffers


def tables_of(modules: list[nn.Module]) -> list[Table]:
    """For each module, its own dict of children and then its own dict of parameters."""
    tables = []
    for module in modules:
        attributes = module.__dict__  # faster than two dots on a module
        tables.append(attributes["_modules"])
        tables.append(attributes["_parameters"])
    return tables


def scripted_tables_of(modules: list[nn.Module]) -> list[Table]:
    """The same for TorchScript, whose tables are not dicts, and so are copied."""
    return [read(module) for module in modules for read in (children_of, parameters_of)]


RUNNING_STATISTICS = ("running_mean", "running_var")


def before_forward(module: nn.Module, call: Callable[[], None]) -> RemovableHandle | None:
    """Run `call` before each forward of `module`, or once while torch.compile traces that.

    Returns None for a module that takes no hooks: TorchScript's, or one that is half unpickled.
    """
    if isinstance(module, ScriptModule) or "training" not in vars(module):
        return None
    return module.register_forward_pre_hook(_ForwardHook(call))


class _ForwardHook:
    def __init__(self, call: Callable[[], None]) -> None:
        self.call = run_when_traced(lambda: call())

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of the model get `{}.get`, which hands `args` back as they are."""
        return getattr, ({}, "get")


@contextlib.contextmanager
def replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside, `owner` has `value` under `name`. This bypasses a module's `__setattr__`."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


_IS_AVAILABLE = dist.is_available()


def is_distributed() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def registered_groups() -> Collection[ProcessGroup]:
    """This rank's live groups, in the order of their creation, which all ranks share.

    Without torch's table, ties between layouts go by the order of the parameters, and a group
    that is destroyed between two calls gets torch's error in place of ours.
    """
    try:
        return dist.distributed_c10d._world.pg_map
    except AttributeError:
        return ()


def is_registered(group: ProcessGroup) -> bool:
    """False for a group that has been destroyed, or that was made outside torch.distributed."""
    try:
        dist.get_group_rank(group, dist.get_rank())
    except ValueError:
        return False
    return True


def was_registered(group: ProcessGroup) -> bool:
    """Whether `init_process_group` or `new_group` made it. Only they give it a description."""
    return type(group) is ProcessGroup and bool(group.group_desc)


def groups_version() -> Hashable:
    """A value that changes whenever a group is created or destroyed."""
    if not _IS_AVAILABLE or (default := dist.group.WORLD) is None:
        return None
    return weakref.ref(default), dist.get_pg_count(), len(registered_groups())


def related_meshes(mesh: DeviceMesh) -> list[DeviceMesh]:
    """The mesh that `mesh` was sliced from, and the meshes flattened out of that one."""
    try:
        if hasattr(mesh, "_flatten_mapping"):
            root = mesh._get_root_mesh()
            return [root, *root._flatten_mapping.values()]
        registry: Any = dist.device_mesh._mesh_resources  # older releases keep these globally
        root = registry.get_root_mesh(mesh)
        return [root, *registry.root_to_flatten_mapping.get(root, {}).values()]
    except AttributeError:  # their groups only save an all-reduce
        return [mesh]


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()


_ALREADY_LOCAL = {Tensor, nn.Parameter, NoneType}
LEFT_SPEC = "_st_info"  # DDP turns a DTensor into its shard, and leaves the spec there

FLATTENED = "_fsdp_flattened"  # FSDP1 sets this on flat parameters and on their originals

HIDING_BACKENDS = "DEEPSPEED", "MEGATRON_LM", "XLA"  # those of Accelerate that hide the gradients


class _PublicSpec(NamedTuple):
    """A spec is a DTensor's mesh and placements. This stands in if torch's own cannot be read."""

    mesh: Any
    placements: tuple[Any, ...]


def spec_of(tensor: Tensor | None) -> Any:
    """A DTensor's spec, the one that DDP has left on a shard, or None."""
    if not isinstance(tensor, DTensor):
        return getattr(tensor, LEFT_SPEC, None)
    try:
        spec = tensor._spec
        _ = spec.mesh, spec.placements  # these are private too
    except AttributeError:
        return _PublicSpec(tensor.device_mesh, tensor.placements)
    return spec


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or else the tensor itself."""
    try:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    except AttributeError:
        with torch.no_grad():
            local = tensor.to_local()  # type: ignore[attr-defined]
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def specs_of(tensors: Sequence[Any], types: set[type] | None = None) -> list[Any]:
    """The spec of each DTensor among `tensors`, and None for the rest. `types` are theirs."""
    types = types or set(map(type, tensors))
    if types <= _ALREADY_LOCAL:
        return [None] * len(tensors)
    try:
        if types == {DTensor}:
            specs = [tensor._spec for tensor in tensors]
        else:
            specs = [tensor._spec if isinstance(tensor, DTensor) else None for tensor in tensors]
        if sample := next(filter(None, specs), None):
            _ = sample.mesh, sample.placements
    except AttributeError:
        return [spec_of(tensor) if isinstance(tensor, DTensor) else None for tensor in tensors]
    return specs


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """`local_of` for each of `tensors`. None stays None."""
    try:
        shards = [each._local_tensor if type(each) is DTensor else each for each in tensors]
    except AttributeError:
        shards = list(tensors)
    return shards if set(map(type, shards)) <= _ALREADY_LOCAL else list(map(local_of, shards))


def shards_placed_as(tensors: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """The local part of each DTensor that has the very spec beside it, and None for the others.

    If there are no specs at all, each plain tensor is its own local part.
    """
    if not any(specs):
        return [tensor if type(tensor) is Tensor else None for tensor in tensors]
    try:
        return [
            tensor._local_tensor if type(tensor) is DTensor and tensor._spec is spec else None
            for tensor, spec in zip(tensors, specs, strict=True)
        ]
    except AttributeError:
        return [None] * len(tensors)


def empty_with_spec(dtype: torch.dtype, device: torch.device, mesh: Any, placements: Any) -> Tensor:
    """An empty tensor for which `spec_of` gives this mesh and these placements, if there is a mesh.

    It is a `Parameter`, as a plain tensor is never asked for its spec.
    """
    tensor = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
    if mesh is not None:
        setattr(tensor, LEFT_SPEC, _PublicSpec(mesh, tuple(placements)))
    return tensor


def _foreach(name: str) -> Any:
    """These operators are public from torch 2.15 on."""
    return resolve_or(None, f"torch.foreach:{name}") or getattr(torch, f"_foreach_{name}")


PLAIN_TYPES = frozenset({Tensor, nn.Parameter, FakeTensor})
supports_foreach = functools.cache(
    resolve_or(
        lambda device: device.type in ("cpu", "cuda"),
        "torch.utils._foreach_utils:_device_has_foreach_support",
    )
)
version_of: Callable[[Tensor], int] = attrgetter("_version")
# Of a view, else None. A clip only uses it to save making a view.
base_of: Callable[[Tensor], Any] = (
    attrgetter("_base") if hasattr(Tensor, "_base") else lambda _: None
)
foreach_norm = _foreach("norm")
foreach_mul_ = _foreach("mul_")
foreach_copy_ = _foreach("copy_")
foreach_zero_ = _foreach("zero_")
_clamp_min_, _clamp_max_ = _foreach("clamp_min_"), _foreach("clamp_max_")


def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    _clamp_min_(tensors, -bound)
    _clamp_max_(tensors, bound)


def foreach_unscale_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply by a float32 `factor` without rounding it to the tensors' dtype."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def stored_values(sparse: Tensor) -> Tensor:
    """The memory behind a sparse tensor's values, coalesced or not."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_hooked_by(tensor: Tensor, handle: RemovableHandle) -> bool:
    """Whether the hook is still on this tensor. Another one may have taken over its id."""
    return handle.id in (tensor._backward_hooks or ())
