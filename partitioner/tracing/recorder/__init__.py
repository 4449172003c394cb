"""Watching one real run of a model, and writing it down as a recording."""
