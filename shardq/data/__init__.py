"""From the files of a user to batches of tokens with a loss mask."""
