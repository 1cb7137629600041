"""Writing a model for tools that do not have shardq. (`shardq.hf.export` is the function.)"""
