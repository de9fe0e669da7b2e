"""Modules and the wrappers around them. A module has a table of children and one of parameters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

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
    """False before its constructor has run."""
    return {"_modules", "_parameters"} <= vars(module).keys()


def children_of(module: nn.Module) -> Table:
    return dict(module._modules.items())


def parameters_of(module: nn.Module) -> Table:
    return dict(module._parameters.items())


def buffers_of(module: nn.Module) -> Table:
    """Its own table, and no copy."""
    return module._buffers


def tables_of(modules: list[nn.Module]) -> list[Table]:
    """The modules' own tables: for each, that of its children and that of its parameters."""
    tables = []
    for module in modules:
        attributes = module.__dict__  # faster than two dots on a module
        tables.append(attributes["_modules"])
        tables.append(attributes["_parameters"])
    return tables


def scripted_tables_of(modules: list[nn.Module]) -> list[Table]:
    """The same for TorchScript, whose tables are no dicts."""
    return [read(module) for module in modules for read in (children_of, parameters_of)]


@contextlib.contextmanager
def calling_through(module: nn.Module, outer: Callable[..., Any]) -> Iterator[None]:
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
