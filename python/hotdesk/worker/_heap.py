"""The C library's heap."""

import ctypes


def trim() -> None:
    """Gives freed pages back, such as those of weights that went to a GPU. glibc keeps them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
