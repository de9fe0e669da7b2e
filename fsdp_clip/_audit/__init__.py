"""The audit: let somebody else's clipper do its work, and say whether its norm was the true one.

Note [The audit sends no gradient, and runs no collective]
  The ranks may pass unlike lists, make unlike numbers of calls, or make none. So each boils its own
  shards down to a `Holding` of bounded size, and hands that in through the store. One rank finds
  out which of those are copies of each other, adds up the true norm, and gives the verdict.
  Only `Partial` gradients must be summed first, once their ranks have shown that all are there.

In reading order: `taps`, `audit`, `clip`, `holding`, `copies` and `verdict`.
"""
