"""torch.compile. Nothing here imports the compiler, which takes a second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .absent import name_or, require
from .modes import never_compiled

_F = TypeVar("_F", bound=Callable[..., Any])

_HAS_GROUPS = dist.is_available()
_CAN_GUARD_GROUPS = all(
    name_or(False, f"torch.distributed.distributed_c10d:_world.{name}") is not False
    for name in ("default_pg", "pg_map")
)
# Older compilers cannot hand a module to a function that they run while tracing. A call that is
# not traced is a graph break, and as right as any other.
CAN_TRACE = torch.__version__ >= "2.13" and (_CAN_GUARD_GROUPS or not _HAS_GROUPS)


def traced_if_possible(function: _F) -> _F:
    """An older compiler must not even enter `function`, as it raises on some FSDP1 modules."""
    return function if CAN_TRACE else never_compiled(function)


def run_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def require_names() -> None:
    """Those with which a second run gets around compiled code."""
    require(torch, "_dynamo.eval_frame._stance.stance")
    require(torch.nn.Module, "_call_impl", "_compiled_call_impl")


def is_compiled(function: Any) -> bool:
    """Whether it comes from torch.compile, and not from torch.compiler.disable."""
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not hasattr(function, "_torchdynamo_disable")


def is_compiled_module(module: Any) -> bool:
    """By torch.compile on it or on its forward, or by its own `compile`."""
    return module._compiled_call_impl is not None or is_compiled(getattr(module, "forward", None))


def nothing_anew() -> Any:
    """A context in which compiled code runs where it still fits, and all other code eagerly."""
    is_off = torch._dynamo.eval_frame._stance.stance == "force_eager"
    return torch.compiler.set_stance("force_eager" if is_off else "eager_on_recompile")


def real_object(argument: Any) -> Any:
    """Such a function is handed groups and meshes in a wrapper."""
    return argument.real_obj if type(argument).__name__ == "FakeScriptObject" else argument


def groups_in_trace() -> tuple[Any, int]:
    """Reading these in a trace makes the compiler trace again when a group is made or destroyed."""
    if not _HAS_GROUPS:
        return None, 0
    return dist.distributed_c10d._world.default_pg, len(dist.distributed_c10d._world.pg_map)
