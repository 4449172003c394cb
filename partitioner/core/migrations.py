"""Bringing a file of an earlier format version up to date, one version at a time.

A migration changes the file's JSON in place. It is the only code that knows the older version.
"""

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def _profile_1_to_2(profile: Json) -> None:
    """Version 1 said only in words that a tie's nodes share something that they change."""
    for tie in profile.get("graph", {}).get("ties", ()):
        if tie["reason"].endswith(", which changes"):
            tie["shares_state"] = True


# For each format, the migration from version 1, then the one from version 2, and so on.
MIGRATIONS: dict[str, list[Callable[[Json], None]]] = {"profile": [_profile_1_to_2]}
