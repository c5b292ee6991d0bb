"""Telling a GPU's errors from others, in the words of the libraries that raise them."""

import pytest
from hotdesk.worker import _gpu_errors

OUT_OF_MEMORY = [
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 14.58 GiB",
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "OOM when allocating tensor with shape[9] and type float on /device:GPU:0 by allocator bfc",
    "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes.",
    "RESOURCE_EXHAUSTED: Failed to allocate request for 2.99GiB (3206250496B) on device ordinal 0",
    "INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
    "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate command buffer",
    "Failed copying input tensor from /device:CPU:0 to /device:GPU:0 in order to run _EagerConst: "
    "Dst tensor is not initialized.",
    "cudaErrorMemoryAllocation: out of memory",
    "onnxruntime::BFCArena::AllocateRawInternal(size_t) Failed to allocate memory for requested",
    "CUDA failure 2: out of memory ; GPU=0",
    "CUDA error 2",
]
FATAL = [
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: device-side assert triggered",
    "CUDA error: unspecified launch failure",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUDA error 700",
    "CUDA error: misaligned address",
    "CUDA error: the launch timed out and was terminated",
    "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    "CUDA error: tensor memory not completely freed",
    "CUDA error: the MPS client has been terminated by the server",
    "CUDA error: an async error has occured in external entity outside of CUDA",
    "INTERNAL: failed to synchronize the stream: CUDA_ERROR_CONTAINED",
    *(f"CUDA failure {code}" for code in (226, 721, 810, 911)),
]
NEITHER = [
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes. Error code 12",
    "OOM when allocating tensor with shape[9] and type float on /device:CPU:0 by allocator cpu",
    "RESOURCE_EXHAUSTED: Quota exceeded",
    "RESOURCE_EXHAUSTED: Out of memory allocating 4398046511104 bytes.",  # JAX on the CPU.
    "RESOURCE_EXHAUSTED: Failed to allocate 1GiB (1073741824 bytes) of pinned host memory",
    "failed to allocate memory",
    "CUDA error: too many blocks in cooperative launch",
    "bus error: misaligned address",
    "CUDA error 201",
    "CUDA error 7000",
    "out of memory",
]


@pytest.mark.parametrize("text", OUT_OF_MEMORY + FATAL + NEITHER)
def test_an_error_is_known_by_its_words(text):
    assert _gpu_errors.is_out_of_memory(RuntimeError(text)) == (text in OUT_OF_MEMORY)
    assert _gpu_errors.find_fatal(RuntimeError(text)) == (text if text in FATAL else None)


def test_cupys_memory_error_counts_and_the_hosts_does_not():
    cupys = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})
    assert _gpu_errors.is_out_of_memory(cupys("Out of memory allocating 8 bytes"))
    assert not _gpu_errors.is_out_of_memory(MemoryError("Out of memory allocating 8 bytes"))


@pytest.mark.parametrize(
    ("text", "is_gpus"),
    [
        ("{{function_node __wrapped__Cast_device_/device:GPU:0}} failed to allocate memory", True),
        ("OOM when allocating tensor of shape [9] and type float", True),
        ("OOM when allocating tensor with shape[9] on /device:CPU:0 by allocator mklcpu", False),
        ("weights.h5; No space left on device", False),
    ],
)
@pytest.mark.parametrize("frames", [0, 1000], ids=["eager", "graph"])
def test_tensorflows_exhausted_resource_counts_if_it_is_a_gpus_memory(text, is_gpus, frames):
    module = "tensorflow.python.framework.errors_impl"
    kind = type("ResourceExhaustedError", (Exception,), {"__module__": module})
    stack = '  File "model.py", line 1, in call\n\n' * frames
    assert _gpu_errors.is_out_of_memory(kind(stack + text)) == is_gpus


def test_causes_contexts_and_groups_are_searched_even_in_a_circle():
    outer, group, member = ValueError("no model"), Exception("tasks failed"), KeyError()
    outer.__cause__, group.exceptions, member.__cause__ = group, (member,), outer
    assert not _gpu_errors.is_out_of_memory(outer)
    member.__context__ = RuntimeError("CUDA error 2")
    assert _gpu_errors.is_out_of_memory(outer)
