"""A rule sets thresholds from the run's own norms. Each one is a file of its own."""
