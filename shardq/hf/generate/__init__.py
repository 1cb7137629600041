"""`shardq.generate`, and `model.generate` after `optimize_`."""
