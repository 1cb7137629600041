"""Generating from described blocks: the scheduler, the KV cache, the runner and the sampler."""
