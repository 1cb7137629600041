"""Reading a transformers layer as the spec of a block, from a table of families."""
