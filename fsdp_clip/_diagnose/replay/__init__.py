"""What it takes to run a bad step again. `_guard/rerun.py` has the order of events.

To start both runs alike: `randomness.py` and `saved_buffers.py`.
To see into the second: `probes.py` and `backward.py` leave sightings in a `trail.py`.
To tell where the fault began: `finding.py` on each rank, and `report.py` among them.
"""
