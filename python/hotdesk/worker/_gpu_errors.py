"""Recognises a GPU's errors by their text, since most libraries have no class for them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hotdesk.base import errors, texts

_OUT_OF_MEMORY = re.compile(
    "|".join(
        (
            r"\bCUDA\b[^\n]{0,40}\bout of memory",  # torch, onnxruntime, CTranslate2
            r"\bCUDA error:? 2\b|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"\bCU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_\w*DEVICE_ALLOCATION_FAILED",
            r"OOM when allocating.*\bGPU|Dst tensor is not initialized",  # TensorFlow
            # XLA, under JAX or TensorFlow. It has other messages for the host's memory.
            r"Out of memory while trying to allocate|Failed to allocate request for .* on device",
            r"Underlying backend ran out of memory",
            r"BFCArena.*Failed to allocate memory",  # onnxruntime
        )
    )
)
# These messages could mean host memory, so they count only from a GPU library's exception class.
_OUT_OF_MEMORY_BY_CLASS = {
    ("cupy", "OutOfMemoryError"): re.compile("Out of memory allocating"),
    ("tensorflow", "ResourceExhaustedError"): re.compile(
        "failed to allocate memory|OOM when allocating (?!.*device:CPU)"
    ),
}

# The errors after which every call in the process fails, as cuda.h describes them: each one's
# code, its name in the driver, and the runtime's message.
_FATAL_ERRORS = (
    (214, "ECC_UNCORRECTABLE", "uncorrectable ECC error"),
    (226, "CONTAINED", "Invalid access of peer GPU memory over nvlink or a hardware error"),
    (700, "ILLEGAL_ADDRESS", "an illegal memory access was encountered"),
    (702, "LAUNCH_TIMEOUT", "the launch timed out and was terminated"),
    (710, "ASSERT", "device-side assert triggered"),
    (714, "HARDWARE_STACK_ERROR", "hardware stack error"),
    (715, "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"),
    # Includes torch's prefix, since "misaligned address" alone matches unrelated errors.
    (716, "MISALIGNED_ADDRESS", "CUDA error: misaligned address"),
    (717, "INVALID_ADDRESS_SPACE", "operation not supported on global/shared address space"),
    (718, "INVALID_PC", "invalid program counter"),
    (719, "LAUNCH_FAILED", "unspecified launch failure"),
    (721, "TENSOR_MEMORY_LEAK", "tensor memory not completely freed"),
    (810, "MPS_CLIENT_TERMINATED", "the MPS client has been terminated by the server"),
    (911, "EXTERNAL_DEVICE", "in external entity outside of CUDA"),
)
FATAL_CODES = frozenset(code for code, _, _ in _FATAL_ERRORS)
_FATAL = re.compile(
    "|".join(
        rf"\bCUDA (error|failure):? {code}\b|CUDA_ERROR_{name}\b|{message}"
        for code, name, message in _FATAL_ERRORS
    )
)
_END_CHARACTERS_MAX = 4096


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that a GPU's memory ran out."""
    for each in chain_of(error):
        kind, text = type(each), _text(each)
        by_class = _OUT_OF_MEMORY_BY_CLASS.get((kind.__module__.partition(".")[0], kind.__name__))
        if _OUT_OF_MEMORY.search(text) or (by_class and by_class.search(text)):
            return True
    return False


def find_fatal(error: BaseException) -> str | None:
    """Returns the line, if any, in which the error says that the CUDA context is unusable."""
    for each in chain_of(error):
        for line in _text(each).splitlines():
            if _FATAL.search(line):
                return texts.escaped(line)
    return None


def _text(error: BaseException) -> str:
    """Returns the error's text, or both ends if long: TensorFlow puts a stack before the cause."""
    text = errors.text_of(error)
    if len(text) <= 2 * _END_CHARACTERS_MAX:
        return text
    return f"{text[:_END_CHARACTERS_MAX]}\n{text[-_END_CHARACTERS_MAX:]}"


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, its causes, its contexts and the members of its groups."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += each.__context__, each.__cause__, *members_of(each)


def members_of(error: Any) -> Sequence[BaseException]:
    """Returns the members of an exception group, or nothing. The lookup may run the user's code."""
    with contextlib.suppress(Exception):
        if isinstance(members := error.exceptions, tuple | list):
            return members
    return ()
