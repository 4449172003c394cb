"""Emulated links, and plans checked by running them."""

from .api import verify
