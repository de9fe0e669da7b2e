"""Modules and the wrappers around them."""

# The names of a module's two tables. Reading them from `vars(module)` is twice as fast as
# reading the attributes, but a traced module has only the attributes.
CHILDREN, PARAMETERS = "_modules", "_parameters"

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
