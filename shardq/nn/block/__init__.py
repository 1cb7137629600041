"""One transformer block for all families: a spec describes it, and `run` computes it."""
