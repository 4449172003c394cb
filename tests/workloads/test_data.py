"""Reading folders and the user's own batches, and turning batches into calls."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn
from torch.testing import assert_close
from torchvision.models import SqueezeNet1_1_Weights
from torchvision.transforms.functional import pil_to_tensor

import partitioner as pt
from partitioner.workloads import Call, calls_in, read_data

A = torch.arange(15.0).reshape(5, 3)
B = -A
Y = torch.arange(5)


class Takes(nn.Module):
    def forward(self, left, right=None, labels=None, scale=1):
        return left * scale


def example(*args, **kwargs):
    return pt.Workload(Takes(), args, kwargs)


def pixels(batch=1):
    return pt.Workload(Takes(), torch.zeros(batch, 3, 2, 4), preprocess=pil_to_tensor)


def save(name, mode="RGB", colour=0, **options):
    path = Path("photos", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (4, 2), colour).save(path, **options)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("upper.JPG", "L", 128, [128, 128, 128]),
        ("deep/er/alpha.png", "RGBA", (1, 2, 3, 255), [1, 2, 3]),
        ("print.tiff", "CMYK", (0, 255, 255, 0), [255, 0, 0]),
        ("sixteen.png", "I;16", 0x4000, [64, 64, 64]),
        ("palette.gif", "P", (9, 8, 7), [9, 8, 7]),
    ],
)
def test_every_kind_of_image_arrives_as_rgb(name, mode, colour, expected):
    save(name, mode, colour)
    (batch,) = read_data(pixels(), "photos")
    assert batch[0, :, 0, 0].tolist() == expected


def test_a_rotated_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save("phone.jpg", exif=exif)
    assert [batch.shape for batch in read_data(pixels(), "photos")] == [(1, 3, 4, 2)]


def test_hidden_and_other_files_are_skipped_and_a_linked_folder_is_read_once():
    for name in ("a.png", "._a.png", ".thumbnails/a.png", "folder.png/b.png", "../far/c.png"):
        save(name)
    Path("photos/notes.txt").write_text("not an image")
    Path("photos/far").symlink_to(Path("far").resolve())
    Path("photos/loop").symlink_to(Path("photos").resolve())
    assert len(read_data(pixels(), "photos")) == 3


def test_classes_are_mixed_in_a_fixed_order_with_no_global_random_numbers():
    for number in range(22):
        save(f"class{number // 11}/{number}.png", "L", number)
    before = torch.get_rng_state()
    first, again = ([b[:, 0, 0, 0].tolist() for b in read_data(pixels(8), "photos")] for _ in "12")
    assert first == again and torch.equal(before, torch.get_rng_state())
    assert [len(batch) for batch in first] == [8, 8, 6]
    assert sorted(number for batch in first for number in batch) == list(range(22))
    assert {number // 11 for number in first[0]} == {0, 1}


def test_a_damaged_image_is_named_when_it_is_reached():
    save("cut.png")
    Path("photos/cut.png").write_bytes(Path("photos/cut.png").read_bytes()[:45])
    batches = read_data(pixels(), "photos")
    with pytest.raises(pt.PartitionerError, match=r"Cannot read the image .*cut.png"):
        list(batches)


def test_torchvisions_classifiers_have_imagenets_preprocessing_at_the_examples_size():
    photo = Image.effect_noise((300, 280), 50)
    expected = SqueezeNet1_1_Weights.DEFAULT.transforms()(photo.convert("RGB"))
    assert_close(pt.workload("squeezenet1_1").preprocess(photo), expected)
    assert pt.workload("squeezenet1_1", inputs="1x3x64x96").preprocess(photo).shape == (3, 64, 96)


def test_the_users_own_text_preprocessing_gives_the_samples():
    Path("text.txt").write_text("1 2 3")

    def numbers(text):
        return [torch.tensor([float(word)]) for word in text.split()]

    work = pt.Workload(Takes(), torch.zeros(2, 1), preprocess=numbers)
    assert [batch.tolist() for batch in read_data(work, "text.txt")] == [[[1], [2]], [[3]]]


@pytest.fixture
def own_code():
    Path("loaders.py").write_text(
        "import torch\n"
        "one = torch.ones(4, 3)\n"
        "loader = torch.utils.data.DataLoader(one, batch_size=2)\n"
        "def generate(): yield from loader\n"
        "def broken(): raise ValueError('no disk')\n"
    )


@pytest.mark.parametrize("name", ["loader", "generate"])
def test_the_users_own_code_gives_batches(name, own_code):
    assert_close(list(read_data(example(A), f"loaders.py:{name}")), [torch.ones(2, 3)] * 2)


@pytest.mark.parametrize(
    ("work", "source", "message"),
    [
        (example(A), ".", "no preprocessing.*preprocess=.*file.py:name"),
        (pixels(), ".", "holds no images"),
        (pixels(), "nowhere", "no folder or file nowhere"),
        (pixels(), "loaders.py", "loaders.py:name"),
        (pixels(), "loaders.py:one", "is a Tensor, not an iterable of batches"),
        (pixels(), "loaders.py:broken", "no disk"),
    ],
)
def test_bad_sources_are_explained(work, source, message, own_code):
    with pytest.raises(pt.PartitionerError, match=message):
        read_data(work, source)


@pytest.mark.parametrize(
    ("work", "batch", "args", "kwargs", "labels"),
    [
        (example(B), A, (A,), {}, None),
        (example(B), A.double().numpy(), (A,), {}, None),
        (example(B), [A], (A,), {}, None),
        (example(B), (A, Y), (A,), {}, Y),
        (example(B), [A, Y.numpy()], (A,), {}, Y),
        (example(B), {"image": A, "labels": Y}, (A,), {}, Y),
        (example(B), {"left": A, "id": Y}, (A,), {}, None),
        (example(B, scale=2), A, (A,), {"scale": 2}, None),
        (example(left=B), (A, Y), (), {"left": A}, Y),
        (example(B, B), (A, B), (A, B), {}, None),
        (example(B, B), (A, B, Y), (A, B), {}, Y),
        (example(B, B), [[A, B], Y], (A, B), {}, Y),
        (example(B, right=A), {"right": B, "left": A}, (A,), {"right": B}, None),
        (example(left=B, right=A), ({"left": A, "right": B}, Y), (), {"left": A, "right": B}, Y),
        (example(B, labels=-Y), (A, Y), (A,), {"labels": Y}, Y),
        (example([B, B]), [A, B], ([A, B],), {}, None),
        (example([B, B]), ([A, B], Y), ([A, B],), {}, Y),
        (example({"a": B}), {"a": A}, ({"a": A},), {}, None),
        (example({"a": B}), ({"a": A}, Y), ({"a": A},), {}, Y),
        (example({"a": B}, B), ({"a": A}, B), ({"a": A}, B), {}, None),
    ],
)
def test_each_form_of_batch_becomes_a_call_like_the_example(work, batch, args, kwargs, labels):
    assert_close(list(calls_in(work, [batch])), [Call(args, kwargs, labels, 5)])


def test_large_batches_are_divided_and_small_ones_never_joined():
    calls = list(calls_in(example(B[:2], right=B[:2]), [(A, B, Y), (A[:1], B[:1], Y[:1])]))
    pieces = [slice(0, 2), slice(2, 4), slice(4, 5), slice(0, 1)]
    assert_close(calls, [Call((A[p],), {"right": B[p]}, Y[p], len(Y[p])) for p in pieces])


def test_an_input_that_has_no_batch_is_not_divided():
    mask = torch.eye(5)
    calls = calls_in(example(B[:2], mask), [(A, mask)])
    assert [call.args[1].shape for call in calls] == [(5, 5)] * 3


def test_labels_in_a_list_follow_their_samples():
    targets = [{"boxes": torch.full((5, 4), number)} for number in range(5)]
    calls = calls_in(example(B[:2]), [(A, targets)])
    assert_close([call.labels for call in calls], [targets[:2], targets[2:4], targets[4:]])


def test_a_batch_on_the_second_axis_is_divided_there():
    sequences = torch.randn(7, 5, 3)
    calls = list(calls_in(pt.Workload(nn.LSTM(3, 3), torch.randn(7, 2, 3)), [(sequences, Y)]))
    assert [call.samples for call in calls] == [2, 2, 1]
    assert_close(calls[1], Call((sequences[:, 2:4],), {}, Y[2:4], 2))


def test_an_example_with_no_batch_takes_one_sample_at_a_time():
    save("a.png")
    work = pt.Workload(Takes(), pixels().args[0].byte(), batched=False, preprocess=pil_to_tensor)
    (call,) = calls_in(work, read_data(work, "photos"))
    assert (call.args[0].shape, call.samples) == ((3, 2, 4), 1)


@pytest.mark.parametrize(
    ("work", "batches", "message"),
    [
        (example(A), A, "is a Tensor, not an iterable of batches"),
        (example(A), [A, A[0]], "batch 2. Its left is 3, and the example's is 5x3"),
        (example(A), [np.zeros((5, 3), np.uint8)], "is of torch.uint8"),
        (example(A), ["cat.jpg"], "is a str, not a tensor"),
        (example(A), [()], "is a tuple, not a tensor"),
        (example(A), [(A, Y, Y)], "It has 3 parts"),
        (example(A), [{"a": A, "b": B}], "It has no left"),
        (example(A), [{"left": A, "right": B}], "It has right, which the example does not pass"),
        (example(A, B), [A], "It has no right"),
        (example(left=A, right=B), [(A, B)], "a dict with the keys left, right"),
        (example(), [A], "has no example input"),
    ],
)
def test_bad_batches_are_explained(work, batches, message):
    with pytest.raises(pt.PartitionerError, match=message):
        list(calls_in(work, batches))
