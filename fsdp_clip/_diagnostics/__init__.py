"""What tells where a norm or a bad step comes from. Each part loads when it is first used.

- `validate.py` checks a layout, by comparing the `copies.py` of tensors through `fingerprints.py`.
- `explain.py` names parameters, `blame.py` a rank, and `watch.py` a rank that is off for long.
- `incidents.py` writes the log.
- For a closure's second run, `snapshot.py` restores the start, `probes.py` records each module's
values, and `origin.py` finds where the fault began.
"""
