"""Parameters that stay whole on every rank, outside FSDP2."""
