"""The engine: find the plan, fetch the gradients, measure them, and scale them.

Note [Invariants]
  1. A plan holds no parameter, gradient or module. No tensor of the user's outlives a call.
  2. A plan is found by a key that is read off the model anew in every call, so it cannot be stale.
  3. Whatever can be wrong with a call is raised before its first collective.
"""
