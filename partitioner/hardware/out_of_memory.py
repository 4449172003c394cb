"""Telling an accelerator's lack of memory from a fault of the model."""

import torch

# Only torch's own CUDA allocator raises a class of its own. The rest must be known by their words.
_SIGNS = (
    # The CUDA runtime and driver, and torch's allocator as TorchScript passes its error on.
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUDA out of memory",
    # cuBLAS, cuDNN 8, cuFFT, cuSOLVER and cuSPARSE, as in CUBLAS_STATUS_ALLOC_FAILED.
    "_ALLOC_FAILED",
    # cuDNN 9.
    "_DEVICE_ALLOCATION_FAILED",
    # On a Jetson, torch fails while it words its own error.
    "NVML_SUCCESS == r",
    # MPS.
    "MPS backend out of",
    "Invalid buffer size",
)
# A library that finds no room to start or to load a kernel may say no more than one of these. They
# count as a lack of memory if the GPU has less than `_NEARLY_FULL_BYTES` free.
_VAGUE_SIGNS = (
    "_INTERNAL_ERROR",
    "_NOT_INITIALIZED",
    "_EXECUTION_FAILED",
    "CUFFT_EXEC_FAILED",
    "unable to find an engine",
)
_NEARLY_FULL_BYTES = 2**28


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an accelerator ran out of memory."""
    text = str(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or any(sign in text for sign in _SIGNS):
        return True
    return any(sign in text for sign in _VAGUE_SIGNS) and _gpu_is_nearly_full()


def _gpu_is_nearly_full() -> bool:
    try:
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _NEARLY_FULL_BYTES
    except RuntimeError as error:
        # Asking fails too, once a kernel has failed or if there is no room even for that.
        return "out of memory" in str(error)
