"""What follows a run: `shardq export`, `shardq chat` and `shardq eval`."""
