"""The optimizer step, and the run's folder."""
