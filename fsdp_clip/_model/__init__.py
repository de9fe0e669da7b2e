"""Reading a model: its modules and parameters, and what its wrappers and marks say of them.

Every call reads a `Model`, which is fast. Only when that fits no kept plan is it described, piece
by piece, which need not be.
"""
