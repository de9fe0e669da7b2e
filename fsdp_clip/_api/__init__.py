"""The public functions: clipping, eagerly and in a compiled graph, the marks, and `validate`."""
