"""What every call runs through: model -> plan -> gradients -> norms -> scale.

Note [Invariants]
  1. A plan keeps no parameter, gradient, module, mesh or group alive. No tensor of the user's
     outlives a call.
  2. A plan is used only if it was made for a key equal to one that is read off the model anew in
     every call, so it cannot be stale.
  3. Making a plan never communicates, so ranks may disagree about which plans they have kept.
  4. Whatever can be wrong with a call is raised before its first collective.
"""
