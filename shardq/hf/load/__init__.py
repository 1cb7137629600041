"""From a checkpoint's files to a quantized, adapted and sharded model."""
