"""Choosing a device, and describing the machine without identifying it."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Machine


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device `name` or, with none, the best one present."""
    present = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    here = [kind for kind, count in present.items() if count]
    match = re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", str(name or here[0]).lower())
    if not match or int(match[2] or 0) >= present[match[1]]:
        raise PartitionerError(
            f"This machine has no device {str(name)!r}. Use {' or '.join(here)}."
        )
    if match[1] == "cuda":
        return torch.device("cuda", int(match[2] or torch.cuda.current_device()))
    return torch.device(match[1])


def set_threads(threads: int | None) -> None:
    """Use that many CPU threads, or torch's default."""
    if threads is not None:
        if not 1 <= threads <= 4096:
            raise PartitionerError(f"Cannot use {threads} threads. Give from 1 to 4096.")
        torch.set_num_threads(threads)


def settle_allocator() -> None:
    """Put the C allocator in the state that any long run reaches, so that timings repeat.

    glibc hands memory back to the system until it has once freed a large block, of up to 32 MiB.
    Until then a small model pays for page faults in every step, which can add a third to it.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def describe_machine(device: torch.device) -> Machine:
    """This machine, as it is set up now."""
    versions = {
        "partitioner": version("split-partitioner"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    accelerator = f"{_processor()} GPU" if device.type == "mps" else None
    if device.type == "cuda":
        accelerator = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Machine(
        device=device.type,
        processor=_processor(),
        accelerator=accelerator,
        cores=os.cpu_count() or 1,
        threads=torch.get_num_threads(),
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
        settings=_settings(),
    )


def _settings() -> dict[str, bool | str]:
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul

    def tf32(old: Any, new: Any) -> bool:
        # Asking the old way raises once the new way has been used to set it.
        precision = getattr(new, "fp32_precision", None)
        return bool(old.allow_tf32) if precision is None else precision == "tf32"

    return {
        "tf32_matmul": tf32(matmul, matmul),
        "tf32_cudnn": tf32(cudnn, getattr(cudnn, "conv", None)),
        "cudnn_enabled": bool(cudnn.enabled),
        "cudnn_benchmark": bool(cudnn.benchmark),
        "cudnn_deterministic": bool(cudnn.deterministic),
        "onednn_enabled": bool(torch.backends.mkldnn.enabled),
    }


def kernel_switches() -> dict[str, Any]:
    """torch's other switches that choose kernels, which a `Machine` does not list."""
    backends = torch.backends
    cuda = torch.backends.cuda
    onednn = (getattr(backends.mkldnn, part, None) for part in ("matmul", "conv", "rnn"))
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
        "onednn precision": [getattr(part, "fp32_precision", None) for part in onednn],
        "fp16 reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16 reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "flash attention": cuda.flash_sdp_enabled(),
        "efficient attention": cuda.mem_efficient_sdp_enabled(),
        "cudnn attention": cuda.cudnn_sdp_enabled(),
        "attention fast path": backends.mha.get_fastpath_enabled(),
        "quantized engine": backends.quantized.engine,
    }


def _processor() -> str:
    # A Raspberry Pi or a Jetson names its board here, and its processor nowhere.
    board = Path("/proc/device-tree/model")
    cpu_info = Path("/proc/cpuinfo")
    if board.is_file():
        return board.read_text().strip("\0\n ")
    if cpu_info.is_file() and (match := re.search(r"model name\s*: (.+)", cpu_info.read_text())):
        return match[1].strip()
    if platform.system() == "Darwin":
        return subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    return platform.processor() or platform.machine()
