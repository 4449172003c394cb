"""Finding a profile or a calibration: a file of the user's, or one that ships with the package."""

from pathlib import Path
from typing import Any, cast

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.files import D, PathLike, read_document
from partitioner.core.profile import Profile

_PACKAGE = Path(__file__).parent.parent
# A wheel has these folders inside the package, and a checkout has them beside the package.
_ROOT = _PACKAGE if (_PACKAGE / "profiles").is_dir() else _PACKAGE.parent
SHIPPED = _ROOT / "profiles"
_CALIBRATIONS = _ROOT / "calibrations"


# The shipped profiles of a workload hold several batch sizes. With `-b8` after it, a name means the
# same measurements as a profile of that batch. These are the sizes that have such a name.
_NAMED_SIZES = {
    "alexnet": (1, 8),
    "mlp-resnet": (1,),
    "preact-resnet56": (1, 128),
    "preact-resnet56-masked": (1, 128),
    "preact-resnet56-multiply": (1, 128),
    "residual-learning": (1, 2),
}


def shipped_profiles() -> list[str]:
    """The names of the profiles that ship with the package, each `machine/profile`."""
    return sorted(_shipped())


def _shipped() -> dict[str, tuple[Path, int | None]]:
    """Each name's file, and the batch size that it asks for, if any."""
    found: dict[str, tuple[Path, int | None]] = {}
    for path in SHIPPED.glob("*/*.json"):
        name = f"{path.parent.name}/{path.stem}"
        found[name] = (path, None)
        found |= {f"{name}-b{size}": (path, size) for size in _named_sizes(path)}
    return found


def _named_sizes(path: Path) -> tuple[int, ...]:
    """Those of a file such as `alexnet-training.json`."""
    return _NAMED_SIZES.get(path.stem.rpartition("-")[0], ())


def _locate(name: PathLike) -> tuple[Path, int | None]:
    """The user's file or folder `name` or, if there is none, the shipped one and its batch."""
    if Path(name).exists():
        return Path(name), None
    known = _shipped()
    if any(profile.startswith(f"{name}/") for profile in known):
        return SHIPPED / name, None
    known |= {f"calibrations/{path.stem}": (path, None) for path in _CALIBRATIONS.glob("*.json")}
    if str(name) in known:
        return known[str(name)]
    near = suggest(str(name), sorted(known)) if Path(name).suffix != ".json" else ""
    raise PartitionerError(f"There is no file {name}, and no shipped profile of that name.{near}")


def open_named(name: PathLike, *kinds: type[D]) -> D:
    """The document in the file `name`, or the shipped one of that name. It is one of `kinds`."""
    path, batch_size = _locate(name)
    document: Any = read_document(path, *kinds)
    return cast(D, document if batch_size is None else document.with_own_batch(batch_size))


def load_profile(name: PathLike) -> Profile:
    """The profile in the file `name`, or the shipped profile of that name."""
    return open_named(name, Profile)


def load_calibration(name: PathLike) -> Calibration | dict[str, Calibration]:
    """One calibration or, for a folder, each `.json` in it by its name."""
    path, _ = _locate(name)
    if not path.is_dir():
        return read_document(path, Calibration)
    return {file.stem: read_document(file, Calibration) for file in sorted(path.glob("[!.]*.json"))}


def load_profiles(name: PathLike, scale: float = 1.0) -> Profile | dict[str, Profile]:
    """One profile or, for a folder, each `.json` in it by its name; all of them scaled.

    A shipped folder gives a profile for each batch size that has a name.
    """
    path, _ = _locate(name)
    if not path.is_dir():
        return load_profile(name).scaled(scale)
    if not (files := sorted(path.glob("[!.]*.json"))):
        raise PartitionerError(f"The folder {name} holds no profiles.")
    profiles: dict[str, Profile] = {}
    for file in files:
        profile = load_profile(file).scaled(scale)
        sizes = _named_sizes(file) if path.parent == SHIPPED else ()
        named = {f"{file.stem}-b{size}": profile.with_own_batch(size) for size in sizes}
        profiles |= named or {file.stem: profile}
    return profiles
