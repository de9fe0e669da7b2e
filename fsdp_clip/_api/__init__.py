"""The public functions: clipping, marks, `validate`, and `patch` with its command."""
