"""The codecs that a calibration chooses among, each against the values that it was given."""

import io
import math
from typing import Any

import numpy as np
import pytest
import torch
import zstandard
from PIL import Image
from threadpoolctl import threadpool_limits

import partitioner as pt
from partitioner.execution import decode, encode
from partitioner.wire import FAMILIES, as_vectors, codec_named, fit_range, fit_transform, gather
from partitioner.wire.codecs import blas
from partitioner.wire.codecs.entropy import Expansion, compress, read_rows, write_rows

SHAPES = [(700,), (3, 300), (2, 20, 48), (2, 6, 9, 10), (1, 200, 1, 1), (1, 2, 3, 8, 8), (300, 1)]
ROUNDING = ["step:0.25", "signs:0.25", "unbiased:1"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def through(codec, values):
    """What arrives, and the bytes of its parts."""
    codec = codec_named(codec) if isinstance(codec, str) else codec
    values = values.view()
    values.flags.writeable = False
    parts = codec.encode(values)
    size_bytes = sum(part.nbytes for part in parts.values())
    return codec.decode(parts, values.shape).reshape(values.shape), size_bytes


def over_a_message(codec, tensor):
    message = gather(encode(None, {"x": tensor}, {"x": codec}))
    return decode(message, Any, "cpu", lambda _: {codec.key: codec})[1]["x"]


def entropy_bits(values):
    counts = np.unique(values, return_counts=True)[1]
    return -(counts * np.log2(counts / counts.sum())).sum()


def photo(count=2, side=40):
    """Smooth pixels, and the same as a model takes them."""
    walk = normal(count, 3, side, side).cumsum(2).cumsum(3)
    pixels = np.rint(255 * (walk - walk.min()) / np.ptp(walk))
    pixels[0, :, 0, :2] = (0, 255)
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return pixels, ((pixels / 255 - mean) / deviation).astype(np.float32)


@pytest.mark.parametrize("seed", range(40))
def test_whole_numbers_of_any_size_come_back(seed):
    rng = np.random.default_rng(seed)
    count, length = rng.integers(1, 40, 2)
    dtype, largest = [(np.int16, 2**14 - 1), (np.int32, 2**25)][seed % 2]
    sizes = 10 ** rng.uniform(-2, 6, (count, 1))
    rows = np.rint(sizes * rng.standard_cauchy((count, length)).clip(-1e3, 1e3))
    rows = rows.clip(0 if seed % 3 else -largest, largest).astype(dtype)
    source = Expansion(compress(write_rows(rows.copy())))
    assert np.array_equal(read_rows(source, count, length), rows)
    source.finish()


@pytest.mark.parametrize("spread", [0.25, 0.5, 1, 3, 10, 40, 400])
def test_whole_numbers_take_little_more_than_their_entropy(spread):
    rows = np.rint(np.random.default_rng(0).laplace(0, spread, (16, 4000))).astype(np.int16)
    assert 8 * compress(write_rows(rows.copy())).nbytes < 1.12 * entropy_bits(rows)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_lossless_keeps_every_bit(dtype):
    tensor = torch.from_numpy(normal(40, 30)).relu().to(dtype).T
    tensor[0, :5] = torch.tensor([math.inf, -math.inf, -0.0, torch.finfo(dtype).tiny / 2, -3])
    found = over_a_message(codec_named("lossless"), tensor)
    assert torch.equal(found.view(torch.uint8), tensor.contiguous().view(torch.uint8))


def test_lossless_spends_about_a_bit_on_each_zero():
    values = np.maximum(normal(64, 900), 0)
    assert through("lossless", values)[1] < 0.46 * values.nbytes


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
@pytest.mark.parametrize("name", ROUNDING)
def test_no_value_is_off_by_more_than_its_step(name, scale, shape):
    values = normal(*shape) * np.float32(scale)
    found, _ = through(name, values)
    # A sample's own size can be twice the whole's, and a lone value's is that value.
    typical = np.abs(values) if shape[-1] == 1 and len(shape) == 2 else 1.5 * scale
    most = codec_named(name).level * np.maximum(typical, scale) * 1.1
    assert (np.abs(found - values) <= most * (1 if name.startswith("unbiased") else 0.5)).all()
    assert not np.array_equal(found, values)


def test_outliers_are_kept_and_cost_the_other_channels_nothing():
    values = normal(2, 30, 256)
    values[:, :, 7] *= 300
    values[:, 0] *= 50
    values[0, 3, 9] = 30_000
    found, size_bytes = through("step:0.5", values)
    medians = np.median(np.abs(values), axis=2, keepdims=True)
    assert (np.abs(found - values) < 0.4 * medians).all()
    assert size_bytes < values.nbytes / 7


def test_a_smooth_image_is_predicted_from_its_neighbours():
    smooth = normal(1, 8, 32, 32).cumsum(3) / 10 + 5
    shuffled = np.random.default_rng(0).permuted(smooth, axis=3)
    found, size_bytes = through("step:0.01", smooth)
    assert np.abs(found - smooth).max() < 0.03
    assert size_bytes < 0.8 * through("step:0.01", shuffled)[1]


@pytest.mark.parametrize(
    "odd", [math.nan, math.inf, -math.inf, -1e9, np.finfo(np.float32).min, 1e30]
)
@pytest.mark.parametrize("name", ROUNDING)
def test_a_tensor_that_no_step_suits_arrives_as_it_was(name, odd):
    values = normal(4, 64)
    values[1, 5] = odd
    assert np.array_equal(through(name, values)[0], values, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", [*ROUNDING, "uint8", "jpeg:90"])
def test_zeros_and_tiny_values_survive(name, shape):
    assert not through(name, np.zeros(shape, np.float32))[0].any()
    tiny = normal(*shape) * np.float32(1e-36)
    assert np.abs(through(name, tiny)[0] - tiny).max() < 2e-36


def test_signs_keeps_just_the_zeros():
    values = np.maximum(normal(2, 8, 9, 9), 0)
    values[0, 0, 0, 0] = 1e-20
    assert np.array_equal(through("signs:2", values)[0] != 0, values != 0)


def test_unbiased_rounding_is_right_on_average_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    values = np.tile(np.array([0.1, -0.3, 2.0, 0.0], np.float32), 20_000)
    found, _ = through("unbiased:2", values)
    assert found.reshape(-1, 4).mean(axis=0) == pytest.approx(values[:4], abs=0.02)
    assert np.abs(found - values).max() > 1
    assert torch.equal(state, torch.get_rng_state())


def test_uint8_finds_the_very_pixels_again():
    _, images = photo()
    codec = codec_named("uint8", fit_range([images]))
    found, size_bytes = through(codec, images[1:])
    assert np.abs(found - images[1:]).max() < 1e-5
    assert size_bytes < images[1:].size * 0.7
    # An image beyond the calibration's range is not clipped.
    assert np.abs(through(codec, 3 * images)[0] - 3 * images).max() < 3 * np.ptp(images) / 500


@pytest.mark.parametrize("name", ["jpeg:90", "webp:90"])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_what_pillow_would_make_of_its_pixels(name, channels):
    pixels, images = (own[:, :channels] for own in photo())
    codec = codec_named(name, fit_range([images]))
    image = Image.fromarray(pixels[1].transpose(1, 2, 0).squeeze().astype(np.uint8))
    image.save(file := io.BytesIO(), codec.file_format, quality=90, **codec.settings)
    expected = np.atleast_3d(Image.open(file).convert(image.mode)).transpose(2, 0, 1)
    found = through(codec, images)[0][1]
    step = np.ptp(images, axis=(0, 2, 3))[:, None, None] / 255
    assert np.abs(found - images[1] - (expected - pixels[1]) * step).max() < 1e-4


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (3, 17, 9)])
@pytest.mark.parametrize("name", ["uint8", "jpeg:100", "webp:100"])
def test_noise_is_an_image_too(name, shape):
    values = normal(*shape)
    assert np.corrcoef(through(name, values)[0].ravel(), values.ravel())[0, 1] > 0.5


def correlated(seed):
    """Tokens of 32 channels that vary along only four directions."""
    return normal(8, 50, 4, seed=seed) @ normal(4, 32, seed=99) + 0.01 * normal(8, 50, 32) + 3


def test_a_transform_sends_what_channels_share_only_once():
    codec = codec_named("transform:0.05", fit_transform(as_vectors(correlated(1), 1), None, 1))
    values = correlated(2)
    found, size_bytes = through(codec, values)
    plain, plain_bytes = through("step:0.03", values)
    assert np.std(found - values) < np.std(plain - values)
    assert size_bytes < plain_bytes / 3
    other = normal(2, 5, 31)
    assert np.array_equal(through(codec, other)[0], other)


@pytest.mark.parametrize(
    ("shape", "side"), [((40, 16), 1), ((3, 4, 12, 8), 2), ((9, 3, 16, 24), 4)]
)
def test_a_transform_rounds_most_finely_what_the_answer_depends_on(shape, side):
    values = normal(*shape)
    gradients = np.zeros_like(values)
    gradients[:, 0] = normal(*shape, seed=1)[:, 0]
    fit = fit_transform(as_vectors(values, side), as_vectors(gradients, side), side)
    errors = through(codec_named("transform:0.1", fit), values)[0] - values
    assert errors[:, 0].std() < 0.03 and errors[:, 0].std() < errors[:, 1].std() / 4 < 0.1


@pytest.mark.parametrize("name", ["lossless", *ROUNDING, "uint8", "jpeg:90", "webp:90"])
def test_a_damaged_message_is_refused_or_has_the_right_shape(name):
    codec = codec_named(name)
    tensor = torch.from_numpy(photo(1, 16)[1])
    message = bytearray().join(encode(None, {"x": tensor}, {"x": codec}))
    rng = np.random.default_rng(0)
    refused = 0
    for place in rng.integers(len(message), size=150):
        damaged = message.copy()
        damaged[place] ^= 1 << rng.integers(8)
        try:
            with np.errstate(all="ignore"):
                found = decode(memoryview(damaged), Any, "cpu", lambda _: {name: codec}, 10**6)[1]
            assert all(t.numel() <= 10**6 for t in found.values())
        except pt.PartitionerError:
            refused += 1
    assert refused > 10


def test_nothing_is_expanded_beyond_its_tensor():
    bomb = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=17)
    ).compress(b"\4" + bytes(50_000_000))
    with pytest.raises(ValueError, match="too many"):
        codec_named("lossless").decode({"lossless": np.frombuffer(bomb, np.uint8)}, (100,))
    parts = codec_named("jpeg:50").encode(np.zeros((1, 1, 2000, 2000), np.float32))
    with pytest.raises(ValueError, match="another size"):
        codec_named("jpeg:50").decode(parts, (1, 1, 20, 20))


def test_a_message_that_would_expand_past_the_limit_is_refused_before_any_codec_runs():
    codec = codec_named("lossless")
    message = gather(encode(None, {"x": torch.zeros(10**6)}, {"x": codec}))
    assert len(message) < 2000
    with pytest.raises(pt.PartitionerError, match=r"would expand to 4\.00 MB"):
        decode(message, Any, "cpu", lambda _: {"lossless": None}, 10**6)
    with pytest.raises(pt.PartitionerError, match="not agreed"):
        decode(message, Any)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("jpg:90", "unknown. Did you mean"),
        ("jpeg", "like jpeg:"),
        ("jpeg:0", "from 1 to 100"),
        ("step:nan", "is not"),
        ("step:fine", "no number"),
        ("lossless:1", "like lossless."),
        ("transform:0.1", "fitted by a calibration"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(pt.PartitionerError, match=message):
        codec_named(name)


def test_every_level_has_a_name_that_gives_it_back():
    for family, kind in FAMILIES.items():
        for level in kind.levels if family != "transform" else ():
            assert codec_named(f"{family}:{level:g}").level == level


def test_numpys_products_get_one_thread_within_a_codec_and_their_own_number_back():
    def counts():
        return {own["num_threads"] for own in blas._libraries().info()}

    with threadpool_limits(2, user_api="blas"):
        before = counts()
        with blas.on_one_thread():
            assert counts() <= {1}
        assert counts() == before
