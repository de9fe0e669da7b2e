"""What tells where a norm or a bad step comes from. Each part loads when it is first used.

- `validate.py` checks a layout, by comparing the `copies.py` of tensors through `fingerprints.py`.
- `explain.py` names parameters, `blame.py` a rank, and `watch.py` a rank that is off for long.
- `divergence.py` tells from the losses that a run has diverged.
- `incidents.py` writes the log. `logs.py` reads it, for `report.py` and `plot.py`.
- For a closure's second run, `snapshot.py` restores the start, `probes.py` records each module's
values, and `origin.py` finds where the fault began.
"""
