"""Whose code is running: Partitioner's or torch's, an installed library's, or the user's own."""

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

# Each ends in a separator, so that `torchaudio` is not taken for `torch`.
_OUR_FOLDERS = tuple(
    f"{Path(__file__).parent.parent / package}{os.sep}"
    for package in ("introspection", "tracing", "execution")
)
_NOT_THE_MODEL = (*_OUR_FOLDERS, f"{Path(torch.__file__).parent}{os.sep}", "<frozen")


def caller() -> FrameType:
    """The innermost frame of the model's own code."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
        frame = frame.f_back
    return frame


def source_line() -> str:
    """The file name, without its folder, and the line at which the model now is."""
    frame = caller()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def is_importing() -> bool:
    """Whether the running code is part of an import that the traced model began."""
    for frame, _ in traceback.walk_stack(caller()):
        if frame.f_code.co_filename.startswith(_OUR_FOLDERS):
            break
        if frame.f_code.co_name == "_find_and_load":
            return True
    return False


def is_models_file(filename: str) -> bool:
    """Whether the code of that file can be a model's own."""
    return not filename.startswith(_NOT_THE_MODEL) and not _is_standard(filename)


@functools.lru_cache(maxsize=1024)
def is_users_file(filename: str) -> bool:
    """Whether it is, besides, not part of an installed package."""
    return is_models_file(filename) and not _is_installed(filename)


@functools.lru_cache(maxsize=1024)
def is_users_class(kind: Any) -> bool:
    """Whether the class was written in one of the user's own files, or in a notebook."""
    return is_users_module(sys.modules.get(kind.__module__), kind.__module__)


def is_users_module(module: ModuleType | None, name: str) -> bool:
    """A Python module that has no file is judged by its package, or else was made by the user."""
    package = name.partition(".")[0]
    home = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    return is_users_file(home) if home else package not in sys.builtin_module_names


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.lru_cache(maxsize=1024)
def _is_standard(filename: str) -> bool:
    return filename.startswith(sysconfig.get_path("stdlib") + os.sep) and not _is_installed(
        filename
    )
