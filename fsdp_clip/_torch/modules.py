"""Modules and the wrappers around them. A module has a table of children and one of parameters."""

from __future__ import annotations

from operator import itemgetter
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


def children_of(module: nn.Module) -> Table:
    return dict(module._modules.items())


def parameters_of(module: nn.Module) -> Table:
    return dict(module._parameters.items())


def tables_of(modules: list[nn.Module]) -> tuple[list[Table], list[Table]]:
    """The modules' own tables of children, and of parameters. `vars` is twice as fast as a dot."""
    attributes = list(map(vars, modules))
    children = list(map(itemgetter("_modules"), attributes))
    return children, list(map(itemgetter("_parameters"), attributes))


def scripted_tables_of(modules: list[nn.Module]) -> tuple[list[Table], list[Table]]:
    """The same for TorchScript, whose tables are no dicts."""
    return list(map(children_of, modules)), list(map(parameters_of, modules))
