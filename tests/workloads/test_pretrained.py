"""`timm:` and `hf:` on small checkpoints in a folder, with no download."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import partitioner as pt
from partitioner.workloads import calls_in, read_data

timm = pytest.importorskip("timm")
hf = pytest.importorskip("transformers", minversion="5")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))


def vit(**options):
    config = hf.ViTConfig(**SMALL, intermediate_size=16, image_size=32, patch_size=16, **options)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    return hf.ViTForImageClassification(config), processor


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32})
    return hf.ResNetForImageClassification(config), processor


def tokenizer():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def bert(kind, **options):
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 8, "intermediate_size": 16}
    return kind(hf.BertConfig(**SMALL, **sizes, **options)), tokenizer()


def gpt2():
    ends = {"bos_token_id": 2, "eos_token_id": 3}
    config = hf.GPT2Config(**SMALL, **ends, vocab_size=len(WORDS), n_positions=8)
    return hf.GPT2LMHeadModel(config), tokenizer()


CHECKPOINTS = {
    "vit": vit,
    "multi-label": lambda: vit(problem_type="multi_label_classification"),
    "resnet": resnet,
    "classifier": lambda: bert(hf.BertForSequenceClassification),
    "regressor": lambda: bert(hf.BertForSequenceClassification, num_labels=1),
    "masked": lambda: bert(hf.BertForMaskedLM),
    "causal": gpt2,
}


def saved(*parts):
    for part in parts:
        part.save_pretrained("checkpoint")
    return f"hf:{Path('checkpoint').resolve()}"


def saved_timm(**options):
    model = timm.create_model("test_resnet", **options).eval()
    timm.models.save_for_hf(model, "checkpoint", safe_serialization=True)
    return model


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_its_class_weights_and_loss(kind):
    model, preprocessor = CHECKPOINTS[kind]()
    work = pt.workload(saved(model, preprocessor), batch=2)
    output = work.model(*work.args, **work.kwargs)
    expected = model.eval()(*work.args, **work.kwargs, labels=work.labels)
    assert (type(work.model), work.name, list(output)) == (type(model), "checkpoint", ["logits"])
    assert_close(output.logits, expected.logits)
    assert_close(work.loss(output, work.labels), expected.loss)
    assert pt.profile(work, mode="training", repeats=1, warmup=0).graph.nodes[-1].name == "loss"


@pytest.mark.parametrize(
    ("kind", "at"),
    [("resnet", "resnet.embedder"), ("masked", "bert.embeddings"), ("causal", "transformer.h.0")],
)
def test_two_loads_agree_whatever_the_seed_and_can_be_served(kind, at):
    name = saved(*CHECKPOINTS[kind]())
    work = pt.workload(name, outputs="logits")
    torch.manual_seed(123)
    other = pt.workload(name, outputs="logits")
    assert_close((work.args, work.kwargs, work.labels), (other.args, other.kwargs, other.labels))
    with (
        pt.Server(other, device="cpu") as server,
        pt.connect(server.address, work, at=at) as remote,
    ):
        expected = work.model(*work.args, **work.kwargs).logits
        assert_close(remote(*work.args, **work.kwargs), expected)


def test_weights_in_half_precision_are_loaded_as_float32():
    model, words = gpt2()
    assert pt.workload(saved(model.bfloat16(), words)).model.dtype == torch.float32


@pytest.mark.parametrize("build", [vit, resnet])
def test_images_go_through_the_checkpoints_processor_at_the_examples_size(build):
    model, processor = build()
    name = saved(model, processor)
    expected = processor(PHOTO, return_tensors="pt").pixel_values[0]
    assert_close(pt.workload(name).preprocess(PHOTO), expected)
    assert pt.workload(name, inputs="1x3x48x64").preprocess(PHOTO).shape == (3, 48, 64)


def test_a_text_gives_full_windows_with_their_special_tokens():
    name = saved(*bert(hf.BertForMaskedLM))
    Path("text.txt").write_text("a b c d e f\ng h i j a b\nc d")
    work = pt.workload(name)
    calls = list(calls_in(work, read_data(work, "text.txt")))
    assert [call.kwargs["input_ids"].tolist() for call in calls] == [
        [[2, 5, 6, 7, 8, 9, 10, 3]],
        [[2, 11, 12, 13, 14, 5, 6, 3]],
    ]
    assert list(calls[0].kwargs) == list(work.kwargs)
    shorter = pt.workload(name, inputs="3x4:int64:15")
    calls = calls_in(shorter, read_data(shorter, "text.txt"))
    assert [call.args[0].shape for call in calls] == [(3, 4), (3, 4), (1, 4)]


def test_a_text_model_explains_data_that_it_cannot_read():
    work = pt.workload(saved(*gpt2()))
    Path("short.txt").write_text("a b")
    Path("binary.txt").write_bytes(b"\xff\xd8\xff")
    for source, message in [("short.txt", "too short"), ("binary.txt", "UTF-8"), (".", "a text")]:
        with pytest.raises(pt.PartitionerError, match=message):
            read_data(work, source)


def test_a_tokenizers_output_is_a_batch_unless_its_padding_would_be_lost():
    work = pt.workload(saved(*gpt2()))
    options = {"return_tensors": "pt", "padding": True, "return_token_type_ids": False}
    calls = calls_in(work, [tokenizer()(["a b", "c d"], **options)])
    assert [list(call.kwargs) for call in calls] == [["input_ids"]] * 2
    with pytest.raises(pt.PartitionerError, match="It has attention_mask"):
        next(calls_in(work, [tokenizer()(["a b", "c"], **options)]))


def test_a_folder_with_no_tokenizer_has_no_preprocessing():
    work = pt.workload(saved(bert(hf.BertForMaskedLM)[0]))
    assert (work.preprocess, list(work.kwargs)) == (None, ["input_ids", "attention_mask"])


def test_timm_gives_its_weights_and_its_transform():
    model = saved_timm(num_classes=5)
    work = pt.workload("timm:checkpoint", batch=2)
    assert_close(work.model(*work.args), model(*work.args))
    assert work.labels.shape == (2,) and work.labels.max() < 5
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_close(work.preprocess(PHOTO), transform(PHOTO))
    assert pt.workload("timm:checkpoint", inputs="1x3x40x56").preprocess(PHOTO).shape == (3, 40, 56)


@pytest.mark.parametrize("classes", [5, 0])
def test_the_command_line_profiles_timms_training(classes, cli):
    saved_timm(num_classes=classes)
    done = cli("profile", "timm:checkpoint", "--input", "2x3x32x32", "--repeats", 1, "-o", "a.json")
    assert done.status == 0, done.err
    assert pt.load("a.json").graph.nodes[-1].kind == ("cross_entropy" if classes else "mean_square")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForQuestionAnswering"]}, "is a BertForQuestionAnswering. hf: cov"),
        ({"architectures": ["pipeline"]}, "is a pipeline"),
        ({"architectures": None}, "lists no `architectures`"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never run"),
    ],
)
def test_checkpoints_that_are_not_covered_are_explained(changes, message):
    name = saved(*bert(hf.BertForMaskedLM))
    config = Path("checkpoint/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    Path("checkpoint/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(pt.PartitionerError, match=message):
        pt.workload(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet5", "timm has no model 'resnet5'. Did you mean 'resnet50"),
        ("timm:resnet18.nope", r"Cannot load timm:resnet18.nope .*Check the name"),
        ("hf:./no/such/folder", r"Cannot load hf:./no/such/folder .*Check the name"),
    ],
)
def test_unknown_names_are_explained(name, message):
    with pytest.raises(pt.PartitionerError, match=message):
        pt.workload(name)


@pytest.mark.parametrize(("package", "extra"), [("timm", "timm"), ("transformers", "hf")])
def test_a_missing_package_names_its_extra(package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(pt.PartitionerError, match=rf"pip install '\.\[{extra}\]"):
        pt.workload(f"{extra}:any")


@pytest.mark.parametrize(
    ("kind", "measure"), [("vit", "answers"), ("causal", "answers"), ("regressor", "error")]
)
def test_a_calibration_counts_the_answers_of_a_model_that_has_them(kind, measure):
    work = pt.workload(saved(*CHECKPOINTS[kind]()), batch=2)
    (example,) = work.args or [work.kwargs]
    calibration = pt.calibrate(work, [example] * 16, codecs=["lossless"], max_change="10%")
    assert calibration.basis.measure == measure
