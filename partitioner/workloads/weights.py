"""Loading a checkpoint into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.torch_version import TorchVersion

from partitioner.core.errors import PartitionerError, first_line, some_of
from partitioner.core.files import PathLike
from partitioner.core.graph import without_wrappers

# Before this release, a crafted file runs code despite `weights_only=True` (CVE-2025-32434 and
# CVE-2026-24747). Its pre-releases count as earlier.
_FIRST_SAFE_TORCH = "2.10.0"


def load_weights(model: nn.Module, path: PathLike) -> None:
    """Load a safetensors or `torch.save` file of tensors, which is never allowed to run code.

    The state may lie under `state_dict`, `model_state_dict` or `model`, and either side may have
    been wrapped by `DataParallel` or `torch.compile`.
    """
    state = _read(Path(path))
    if not isinstance(state, Mapping):
        raise PartitionerError(f"{path} holds a {type(state).__name__}, not a state_dict.")
    nested = (state.get(key) for key in ("state_dict", "model_state_dict", "model"))
    given: Any = next((inner for inner in nested if isinstance(inner, Mapping)), state)
    own = model.state_dict(keep_vars=True)
    keys = {without_wrappers(key): key for key in own}
    renamed = {
        key if key in own else keys.get(without_wrappers(str(key)), key): v
        for key, v in given.items()
    }
    # safetensors keeps one name of a tied weight.
    loaded = {id(own[key]) for key in renamed if key in own}
    try:
        result = model.load_state_dict(renamed, strict=False)
    except RuntimeError as error:
        detail = str(error).splitlines()[1:2] or [first_line(error)]
        raise PartitionerError(f"{path} does not fit the model: {detail[0].strip()}") from error
    missing = [key for key in result.missing_keys if id(own[key]) not in loaded]
    for problem, names in (("lacks", missing), ("has the unknown", result.unexpected_keys)):
        if names:
            raise PartitionerError(f"{path} does not fit the model: it {problem} {some_of(names)}.")


def _read(path: Path) -> object:
    if not path.is_file():
        raise PartitionerError(f"There is no weights file {path}.")
    is_pickle = path.suffix.lower() != ".safetensors"
    if is_pickle and TorchVersion(torch.__version__) < _FIRST_SAFE_TORCH:
        raise PartitionerError(
            f"Cannot read tensors from {path}: with torch {torch.__version__}, a file from "
            f"torch.save can run code. Upgrade torch to {_FIRST_SAFE_TORCH}, or convert the file: "
            "if you trust it, load it into the model yourself and call "
            f"safetensors.torch.save_model(model, {path.stem + '.safetensors'!r})."
        )
    try:
        if is_pickle:
            return torch.load(path, map_location="cpu", weights_only=True)
        return safetensors.torch.load_file(path)
    except Exception as error:
        raise PartitionerError(
            f"Cannot read tensors from {path} ({type(error).__name__}). "
            "Save them with safetensors.torch.save_model(model, 'weights.safetensors')."
        ) from error
