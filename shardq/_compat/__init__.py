"""Every private API of torch and transformers that shardq uses, in one module each."""
