"""For scripts that the user cannot edit: the patch, the audit, and the command for both.

The patch (`patch.py`, `replacements.py`) puts our clip in the place of torch's. The audit lets the
script's own clip run, and says whether its norm was the true one. In reading order, it is
`listeners.py`, `audit.py`, `inspection.py`, `summary.py`, `replicas.py` and `verdict.py`.

Note [The audit sends no gradient, and runs no collective]
  The ranks may pass different lists, make different numbers of calls, or make none. So each reduces
  its own shards to a `RankSummary` of bounded size, and hands that in through the store. One rank
  finds out which of those are copies of each other, adds up the true norm, and gives the verdict.
  Only `Partial` gradients must be summed first, once their ranks have shown that all are there.
"""
