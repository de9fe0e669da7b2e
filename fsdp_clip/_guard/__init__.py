"""`GradClipper` and its parts. A step measures, decides, and then applies the decision."""
