"""PEFT adapters: choosing their targets, initialising them and reading stored ones."""
