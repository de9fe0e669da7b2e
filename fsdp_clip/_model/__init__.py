"""Reading a model: its modules and parameters, and what its wrappers and marks say of them.

Every call takes a `Survey`, which is fast and yields a key. Only when no plan is known for that
key is the model described, piece by piece, in a `Description`.
"""
