"""`optimize_`, and the fast path that it gives a transformers model."""
