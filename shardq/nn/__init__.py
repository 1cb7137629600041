"""Layers and losses for a fast training step. Each works alone, on plain tensors."""
