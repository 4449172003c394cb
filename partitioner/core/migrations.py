"""Bringing a file of an earlier format version up to date, one version at a time.

A migration changes the file's JSON in place. It is the only code that knows the older version.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]


def _profile_1_to_2(profile: Json) -> None:
    """Version 1 said only in words that a tie's nodes share something that they change."""
    for tie in profile.get("graph", {}).get("ties", ()):
        if tie["reason"].endswith(", which changes"):
            tie["shares_state"] = True


def _report_1_to_2(report: Json) -> None:
    """A report holds its profiles with no version of their own."""
    for case in report["cases"]:
        for machine in ("device", "edge", "server"):
            _profile_1_to_2(case.get(machine) or {})


def _plan_1_to_2(plan: Json) -> None:
    """Version 1 said only in words what each note is about, and what the device was measured on."""
    plan["note_kinds"] = [_first_match(_NOTE_KINDS, note) or "caveat" for note in plan["notes"]]
    plan["change"] = 0.0 if plan["options"].get("precision", "fp32") == "fp32" else None
    plan["device_type"] = _first_match(_DEVICE_TYPES, plan["sources"]["device"])


def _verification_1_to_2(verification: Json) -> None:
    """Version 1 timed single steps, whatever the objective."""
    verification["figure"] = "total_s"


_NOTE_KINDS = {
    r"The raw input \(.*\) leaves the device\.": "raw_input",
    r"The labels leave the device\.": "labels",
    r"The (device|edge|server) is scaled ×.*": "scale",
}
_DEVICE_TYPES = {
    r".*, scaled ×.*": None,
    r"measured on .*, \d+ threads?": "cpu",
    r"measured on Apple .*GPU": "mps",
    r"measured on .*": "cuda",
}


def _first_match(meanings: Mapping[str, str | None], text: str) -> str | None:
    return next((own for pattern, own in meanings.items() if re.fullmatch(pattern, text)), None)


# For each format, the migration from version 1, then the one from version 2, and so on.
MIGRATIONS: dict[str, list[Callable[[Json], None]]] = {
    "profile": [_profile_1_to_2],
    "plan": [_plan_1_to_2],
    "verification": [_verification_1_to_2],
    "report": [_report_1_to_2],
}
