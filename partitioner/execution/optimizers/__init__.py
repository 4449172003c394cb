"""Optimizers for some of a model's parameters."""
