"""Modules and the wrappers around them. A module has a table of children and one of parameters."""

from __future__ import annotations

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


def tables_of(modules: list[nn.Module]) -> list[Table]:
    """The modules' own tables: those of their children, and then those of their parameters."""
    attributes = [module.__dict__ for module in modules]  # faster than two dots on a module
    return [own["_modules"] for own in attributes] + [own["_parameters"] for own in attributes]


def scripted_tables_of(modules: list[nn.Module]) -> list[Table]:
    """The same for TorchScript, whose tables are no dicts."""
    return [*map(children_of, modules), *map(parameters_of, modules)]
