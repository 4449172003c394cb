"""Every codec, by the name that `--precision` takes."""

from partitioner.core.errors import PartitionerError
from partitioner.wire.codecs.codec import Codec, Plain
from partitioner.wire.codecs.fp16 import Fp16
from partitioner.wire.codecs.int8 import Int8

PLAIN = Plain()
CODECS = {codec.name: codec for codec in (PLAIN, Fp16(), Int8())}


def codec_named(name: str) -> Codec:
    """The codec, or an error that lists them."""
    if name not in CODECS:
        raise PartitionerError(
            f"The precision {name!r} is unknown. Use one of {', '.join(CODECS)}."
        )
    return CODECS[name]
