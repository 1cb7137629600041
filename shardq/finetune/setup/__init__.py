"""From settings to a model, data and a memory plan."""
