"""Measuring, on the user's data, what compression saves and how much it changes the answers."""

from .api import calibrate
