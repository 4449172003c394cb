"""Every built-in codec, by its name."""

from collections.abc import Mapping

from partitioner.core.calibration import Choice
from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.fits import Fit
from partitioner.wire.codecs.codec import BuiltIn
from partitioner.wire.codecs.fp16 import Fp16
from partitioner.wire.codecs.images import Jpeg, Uint8, Webp
from partitioner.wire.codecs.int8 import Int8
from partitioner.wire.codecs.lossless import Lossless
from partitioner.wire.codecs.precision import Plain, Precision
from partitioner.wire.codecs.step import Signs, Step, Unbiased
from partitioner.wire.codecs.transform import Transform

PLAIN = Plain()
PRECISIONS: dict[str, Precision] = {codec.name: codec for codec in (PLAIN, Fp16(), Int8())}
FAMILIES: dict[str, type[BuiltIn]] = {
    kind.family: kind
    for kind in (Plain, Fp16, Int8, Lossless, Step, Signs, Unbiased, Transform, Uint8, Jpeg, Webp)
}


def precision_named(name: str) -> Precision:
    """What `--precision` names, or an error that lists the choices."""
    if name not in PRECISIONS:
        raise PartitionerError(
            f"The precision {name!r} is unknown. Use one of {', '.join(PRECISIONS)}."
        )
    return PRECISIONS[name]


def family_of(name: str) -> str:
    """`jpeg` for `jpeg:95`."""
    return name.partition(":")[0]


def codec_named(name: str, fit: Fit | None = None) -> BuiltIn:
    """The codec with a name such as `lossless` or `step:0.25`."""
    family, _, level = name.partition(":")
    if family not in FAMILIES:
        raise PartitionerError(
            f"The codec {name!r} is unknown.{suggest(family, FAMILIES)} The built-in ones are "
            f"{', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[family](float(level) if level else None, fit)
    except ValueError:
        raise PartitionerError(f"The codec {name!r} is damaged, or has no number.") from None


def fits_for(choice: Choice, fits: Mapping[str, Fit]) -> dict[str, Fit]:
    """Those parts of a calibration's `fits` that the choice's codecs take."""
    taken = {}
    for coded in choice.tensors:
        kind = FAMILIES.get(family_of(coded.value.codec))
        fit = fits.get(coded.tensor, {})
        if kind and (own := {key: fit[key] for key in kind.fit_keys if key in fit}):
            taken[coded.tensor] = own
    return taken
