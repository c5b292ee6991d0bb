"""Recognises a GPU's errors by what they say, since each library has its own classes for them."""

import re
from collections.abc import Iterator

from hotdesk.worker import _texts

_OUT_OF_MEMORY = re.compile(
    "|".join(
        (
            r"\bCUDA\b[^\n]{0,40}\bout of memory",  # torch, onnxruntime, CTranslate2
            r"\bCUDA error:? 2\b|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"\bCU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_\w*DEVICE_ALLOCATION_FAILED",
            r"OOM when allocating.*\bGPU",  # TensorFlow
            r"RESOURCE_EXHAUSTED: (Out of memory|.*\bFailed to allocate)",  # JAX
            r"BFCArena.*Failed to allocate memory",  # onnxruntime
        )
    )
)
# The CUresult values after which every call in the process fails, as cuda.h describes them.
RUINOUS_CODES = frozenset((214, 700, 702, 710, 714, 715, 716, 717, 718, 719))
_RUINOUS = re.compile(
    "|".join(
        (
            rf"\bCUDA (error|failure):? ({'|'.join(map(str, sorted(RUINOUS_CODES)))})\b",
            r"CUDA_ERROR_(ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS|ASSERT|LAUNCH_FAILED)",
            r"an illegal (memory access|instruction) was encountered|device-side assert triggered",
            r"unspecified launch failure|uncorrectable ECC error|CUDA error: misaligned address",
        )
    )
)
_CHARACTERS_MAX = 4096


def is_out_of_memory(error: BaseException) -> bool:
    """Of a GPU's memory, that is."""
    return any(_OUT_OF_MEMORY.search(_text(each)) or _is_cupys(each) for each in family(error))


def find_ruin(error: BaseException) -> str | None:
    """The words, if any, in which the error says that the CUDA context is beyond use."""
    for each in family(error):
        for line in _text(each).splitlines():
            if _RUINOUS.search(line):
                return _texts.escaped(line)
    return None


def _is_cupys(error: BaseException) -> bool:
    """Its message does not say which memory it means."""
    kind = type(error)
    return kind.__name__ == "OutOfMemoryError" and kind.__module__.startswith("cupy")


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_CHARACTERS_MAX]
    except Exception:
        return ""


def family(error: BaseException) -> Iterator[BaseException]:
    """The error with its causes, its contexts and the members of its groups."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            members = getattr(each, "exceptions", None)
            pending += each.__context__, each.__cause__
            pending += members if isinstance(members, tuple) else ()
