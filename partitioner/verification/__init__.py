"""Emulated links, and plans checked by running them."""
