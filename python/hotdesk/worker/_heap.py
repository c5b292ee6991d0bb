"""The C library's heap."""

import ctypes

# Sizes that `fill_holes` allocates, down to malloc's minimum. Largest first, so that the pages
# inside a large hole stay untouched.
_HOLE_BYTES = 65528, 4088, 1016, 248, 56, 24


def trim() -> None:
    """Gives freed pages back, such as those of weights that went to a GPU. glibc keeps them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))


class _Usage(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("others", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("top_bytes", ctypes.c_size_t),
    )


def fill_holes() -> None:
    """Allocates every free chunk for good, so that later forks allocate from new pages.

    A small allocation in a hole would cost a fork its own copy of the whole page around it.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return
    libc.mallinfo2.restype = _Usage
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes = libc.sbrk.argtypes = (ctypes.c_size_t,)
    usage = libc.mallinfo2()
    top, left = libc.sbrk(0) - usage.top_bytes, usage.free_bytes - usage.top_bytes
    for size in _HOLE_BYTES:
        while left >= size:
            address = libc.malloc(size) or top
            if address >= top:  # It came from the heap's top, so no hole of this size is left.
                break
            left -= size
