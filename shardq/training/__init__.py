"""How a stack of blocks runs in training: what it keeps, compiles and gathers ahead."""
