"""Turning the weights of a model into packed ones."""
