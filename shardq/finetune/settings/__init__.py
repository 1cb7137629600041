"""A run's settings, as flags, as YAML and in `run.json`."""
