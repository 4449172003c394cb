"""Pretrained models by name: `timm:NAME` and `hf:NAME`. No code from a checkpoint is ever run."""

import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from partitioner.core.errors import PartitionerError, first_line, suggest
from partitioner.introspection.templates import tensors_in
from partitioner.workloads.builtin import BATCH, SEED, cross_entropy, random_classes
from partitioner.workloads.definition import Workload
from partitioner.workloads.preprocessing import ImageToSample, ImageTransform, TextToSamples

TOKENS = 128
_USUAL_TEXT_INPUTS = ("input_ids", "attention_mask")


def timm_workload(name: str) -> Workload:
    """`name` is one of timm's, `hf-hub:OWNER/NAME`, or a folder that timm saved."""
    timm = _library("timm", extra="timm")
    source = f"local-dir:{name}" if Path(name).is_dir() else name
    if ":" not in source and not timm.is_model(source):
        known = timm.list_pretrained()
        raise PartitionerError(f"timm has no model {name!r}.{suggest(name, known)}")
    with _loading(f"timm:{name}"):
        model = timm.create_model(source, pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model)

    def transform_for(shape: tuple[int, ...]) -> Any:
        return timm.data.create_transform(**settings | {"input_size": shape})

    shape = tuple(settings["input_size"])
    is_classifier = model.num_classes > 0
    return Workload(
        model,
        (_random_images(shape),),
        labels=random_classes(model.num_classes) if is_classifier else None,
        loss=cross_entropy if is_classifier else None,
        name=_short(name.removeprefix("local-dir:")),
        preprocess=ImageToSample(transform_for, shape),
    )


def hf_workload(name: str) -> Workload:
    """`name` is a model on the Hugging Face hub, or a folder from `save_pretrained`."""
    transformers = _library("transformers", extra="hf")
    with _loading(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture, build = _task_of(name, config)
    # A cache would be part of every output, and so cross the link.
    config.get_text_config().use_cache = False
    with _loading(f"hf:{name}"):
        model_class = getattr(transformers, architecture)
        model = model_class.from_pretrained(name, config=config, dtype=torch.float32)
    return build(name, model.eval())


SOURCES: dict[str, Callable[[str], Workload]] = {"timm": timm_workload, "hf": hf_workload}


def _library(package: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise PartitionerError(
            f"{extra}: models need the package {package} ({first_line(error)}). "
            f"Install it from a clone of Partitioner: pip install '.[{extra}]'."
        ) from error


@contextmanager
def _loading(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            mend = "It brings its own code, which is never run. Load it yourself in file.py:name."
        else:
            mend = "Check the name, and that this machine can download it or has it cached."
        cause = first_line(error).rstrip(".")
        raise PartitionerError(f"Cannot load {model} ({cause}). {mend}") from error


def _short(name: str) -> str:
    """The last part of a name or a folder, because a profile holds no path."""
    return Path(name).resolve().name


def _seed_example() -> None:
    """How many numbers a library draws to build a model depends on its version."""
    torch.manual_seed(SEED)


def _random_images(shape: tuple[int, ...]) -> Tensor:
    _seed_example()
    return torch.randn(BATCH, *shape)


def _task_of(name: str, config: Any) -> tuple[str, Callable[[str, Any], Workload]]:
    """The checkpoint's class, and the function that makes a workload of it."""
    from transformers.models.auto import modeling_auto as auto

    tasks: list[tuple[Any, Callable[[str, Any], Workload]]] = [
        (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, _image_classifier),
        (auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, _text_classifier),
        (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, _masked_language_model),
        (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _causal_language_model),
    ]
    architecture = next(iter(config.architectures or ()), None)
    for classes_by_type, build in tasks:
        classes = classes_by_type.get(config.model_type, ())
        classes = [classes] if isinstance(classes, str) else classes
        if architecture in classes and not config.is_encoder_decoder:
            return str(architecture), build
    if architecture is None:
        problem = "lists no `architectures` in its config.json"
    else:
        problem = f"is a {architecture}" + (
            ", an encoder-decoder" if config.is_encoder_decoder else ""
        )
    raise PartitionerError(
        f"hf:{name} {problem}. hf: covers image classifiers, text classifiers, and masked and "
        "causal language models. Build any other in a function that returns a pt.Workload, and "
        "give file.py:name."
    )


def _image_classifier(name: str, model: Any) -> Workload:
    from transformers import AutoImageProcessor

    with _loading(f"the image processor of hf:{name}"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        shape = tuple(_processed(processor, Image.new("RGB", (256, 256))).shape)
    labels, loss = _classifier_objective(model.config)
    return Workload(
        model,
        (_random_images(shape),),
        labels=labels,
        loss=loss,
        name=_short(name),
        preprocess=ImageToSample(partial(_scaled_processor, processor, shape), shape),
    )


def _processed(processor: Any, image: Image.Image, **sizes: Any) -> Tensor:
    sample: Tensor = processor(image, return_tensors="pt", **sizes)["pixel_values"][0]
    return sample


def _scaled_processor(
    processor: Any, own_shape: tuple[int, ...], shape: tuple[int, ...]
) -> ImageTransform:
    """The processor with all its sizes scaled until it covers `shape`, and cropped to that."""
    from torchvision.transforms.functional import center_crop

    scale = max(wanted / own for wanted, own in zip(shape[1:], own_shape[1:], strict=True))
    sizes = {
        option: {side: math.ceil(pixels * scale) for side, pixels in dict(size).items() if pixels}
        for option in ("size", "crop_size")
        if scale != 1 and (size := getattr(processor, option, None))
    }
    return lambda image: center_crop(_processed(processor, image, **sizes), list(shape[1:]))


def _text_classifier(name: str, model: Any) -> Workload:
    labels, loss = _classifier_objective(model.config)
    return _text_workload(name, model, labels, loss, batch=BATCH)


def _masked_language_model(name: str, model: Any) -> Workload:
    return _text_workload(name, model, _own_tokens, token_loss, batch=1)


def _causal_language_model(name: str, model: Any) -> Workload:
    return _text_workload(name, model, _own_tokens, next_token_loss, batch=1, only_ids=True)


def _text_workload(
    name: str, model: Any, labels: Any, loss: Any, *, batch: int, only_ids: bool = False
) -> Workload:
    """Random tokens, and the tokenizer's other outputs as they are for a text with no padding."""
    config = model.config.get_text_config()
    tokenizer = _tokenizer(name)
    offered = _USUAL_TEXT_INPUTS if tokenizer is None else tokenizer.model_input_names
    taken = ("input_ids",) if only_ids else inspect.signature(model.forward).parameters
    names = tuple(key for key in offered if key in taken)
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = positions if 0 < positions < TOKENS else TOKENS
    _seed_example()
    ids = torch.randint(config.vocab_size, (batch, length))
    usual = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Workload(
        model,
        kwargs={key: usual.get(key, torch.zeros_like(ids)) for key in names},
        labels=labels,
        loss=loss,
        name=_short(name),
        preprocess=None if tokenizer is None else TextToSamples(tokenizer, names, length),
    )


def _tokenizer(name: str) -> Any:
    """None for a folder that was saved without one, which can still be profiled and served."""
    from transformers import AutoTokenizer

    if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
        return None
    with _loading(f"the tokenizer of hf:{name}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _classifier_objective(config: Any) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Labels and their loss, for one class a sample, for several, or for scores."""

    def random_scores(*args: Any, **kwargs: Any) -> Tensor:
        return torch.rand(len(tensors_in((args, kwargs))[0]), config.num_labels)

    if config.problem_type == "multi_label_classification":
        return random_scores, multi_label_loss
    if config.problem_type == "regression" or config.num_labels == 1:
        return random_scores, regression_loss
    return random_classes(config.num_labels), cross_entropy


def _own_tokens(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
    return input_ids.clone()


def multi_label_loss(output: Any, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(output.logits, labels)


def regression_loss(output: Any, labels: Tensor) -> Tensor:
    return F.mse_loss(output.logits, labels.view_as(output.logits))


def token_loss(output: Any, labels: Tensor) -> Tensor:
    """Positions whose label is -100 do not count."""
    return F.cross_entropy(output.logits.flatten(0, 1), labels.flatten())


def next_token_loss(output: Any, labels: Tensor) -> Tensor:
    """Each position predicts the next label, so the labels are the tokens themselves."""
    return token_loss(output, F.pad(labels[:, 1:], (0, 1), value=-100))
