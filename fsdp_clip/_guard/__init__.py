"""`GradClipper` and its parts. `guard.py` has the course of a step."""
