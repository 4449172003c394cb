"""Pairing each workload's profiles, and its calibration, by name."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.files import PathLike
from partitioner.core.library import load_calibration, load_profiles
from partitioner.core.profile import Profile
from partitioner.reporting.recipe import Case

Profiles = Profile | Mapping[str, Profile] | PathLike
Calibrations = Calibration | Mapping[str, Calibration | PathLike] | PathLike
_BATCH_SUFFIX = re.compile(r"-b\d+$")


def pair_profiles(given: list[Profiles]) -> tuple[Case, ...]:
    """`given` has the device's, the server's and perhaps the edge's."""
    sides = [side if isinstance(side, Profile | Mapping) else load_profiles(side) for side in given]
    singles = [side for side in sides if isinstance(side, Profile)]
    folders = [side for side in sides if isinstance(side, Mapping)]
    if singles and folders:
        raise PartitionerError("Give two profiles or two folders, not one of each.")
    if singles:
        return (_case(singles[0].model, singles),)
    return tuple(
        _case(name, [_partner(name, own, folder) for folder in folders])
        for name, own in folders[0].items()
    )


def _partner(name: str, device: Profile, folder: Mapping[str, Profile]) -> Profile:
    """The profile of that name, or else one of several batch sizes whose name differs by `-bN`."""
    if name in folder:
        return folder[name]
    for other_name, other in folder.items():
        is_alike = _BATCH_SUFFIX.sub("", other_name) == _BATCH_SUFFIX.sub("", name)
        if is_alike and other.other_sizes:
            size = device.batch_size
            return other.with_own_batch(size) if size and size in other.batch_sizes else other
    raise PartitionerError(
        f"The device has a profile {name}, and the other folder has none of that name."
    )


def _case(name: str, profiles: list[Profile]) -> Case:
    device, server, *edge = profiles
    return Case(name, device, server, edge[0] if edge else None)


def with_calibrations(cases: tuple[Case, ...], given: Calibrations) -> tuple[Case, ...]:
    """A case may stay without a calibration, but every calibration must find a case."""
    found = _loaded(given)
    if not isinstance(found, Mapping):
        _check_one_model(cases)
        found = {case.name: found for case in cases}
    names = [case.name for case in cases]
    if not found:
        raise PartitionerError("The folder or dict of calibrations is empty.")
    if strays := [name for name in found if name not in names]:
        raise PartitionerError(
            f"No profile has the name of the calibration {some_of(strays, 3)}. They pair by name, "
            f"and the profiles are {some_of(names, 3)}. Rename it or leave it out, or give just "
            "one calibration's file."
        )
    by_name = {name: _one(own) for name, own in found.items()}
    return tuple(replace(case, calibration=by_name.get(case.name)) for case in cases)


def _loaded(given: Calibrations) -> Calibrations:
    return load_calibration(given) if isinstance(given, str | os.PathLike) else given


def _one(given: Calibrations) -> Calibration:
    if not isinstance(found := _loaded(given), Calibration):
        raise PartitionerError(
            f"The calibration is a {type(found).__name__}. Give what calibrate made, or its file."
        )
    return found


def _check_one_model(cases: tuple[Case, ...]) -> None:
    """Two models can have one graph, and a change measured on one says nothing of the other."""
    models = list(dict.fromkeys(f"{case.device.model} ({case.device.mode})" for case in cases))
    if len(models) > 1:
        raise PartitionerError(
            f"One calibration cannot serve {some_of(models, 3)}. Give a folder of calibrations, "
            "each under its profile's file name."
        )
