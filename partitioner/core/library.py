"""Finding a profile or a calibration: a file of the user's, or one that ships with the package."""

from pathlib import Path

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.files import PathLike, read_document
from partitioner.core.profile import Profile

_PACKAGE = Path(__file__).parent.parent
# A wheel has these folders inside the package, and a checkout has them beside the package.
_ROOT = _PACKAGE if (_PACKAGE / "profiles").is_dir() else _PACKAGE.parent
SHIPPED = _ROOT / "profiles"
_CALIBRATIONS = _ROOT / "calibrations"


def shipped_profiles() -> list[str]:
    """The names of the profiles that ship with the package, each `machine/profile`."""
    return sorted(f"{path.parent.name}/{path.stem}" for path in SHIPPED.glob("*/*.json"))


def locate(name: PathLike) -> Path:
    """The user's file or folder `name` or, if there is none, the shipped one."""
    if Path(name).exists():
        return Path(name)
    calibrations = {f"calibrations/{path.stem}": path for path in _CALIBRATIONS.glob("*.json")}
    if str(name) in calibrations:
        return calibrations[str(name)]
    shipped = shipped_profiles()
    if str(name) in shipped:
        return SHIPPED / f"{name}.json"
    if any(profile.startswith(f"{name}/") for profile in shipped):
        return SHIPPED / name
    near = suggest(str(name), [*shipped, *calibrations]) if Path(name).suffix != ".json" else ""
    raise PartitionerError(f"There is no file {name}, and no shipped profile of that name.{near}")


def load_profile(name: PathLike) -> Profile:
    """The profile in the file `name`, or the shipped profile of that name."""
    return read_document(locate(name), Profile)


def load_calibration(name: PathLike) -> Calibration | dict[str, Calibration]:
    """One calibration or, for a folder, each `.json` in it by its name."""
    if not (path := locate(name)).is_dir():
        return read_document(path, Calibration)
    return {file.stem: read_document(file, Calibration) for file in sorted(path.glob("[!.]*.json"))}


def load_profiles(name: PathLike, scale: float = 1.0) -> Profile | dict[str, Profile]:
    """One profile or, for a folder, each `.json` in it by its name; all of them scaled."""
    if not (path := locate(name)).is_dir():
        return load_profile(path).scaled(scale)
    if not (files := sorted(path.glob("[!.]*.json"))):
        raise PartitionerError(f"The folder {name} holds no profiles.")
    return {file.stem: load_profile(file).scaled(scale) for file in files}
