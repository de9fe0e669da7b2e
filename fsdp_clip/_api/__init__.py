"""The public functions: clipping, and the marks."""
