"""Settings of the C memory allocator that speed up computation on a CPU."""

import ctypes
import functools
import mmap
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MADV_HUGEPAGE = 14
_HUGE_PAGE_HEAP_BYTES = 2**31


@functools.cache
def configure_allocator() -> None:
    """Make glibc reuse freed memory, and back the next 2 GiB of its heap with huge pages where Linux allows them.

    Otherwise page faults would dominate loading weights, and every step would fault its large buffers in again. This
    has no effect with other C libraries.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    # The block is never touched, so it takes no memory. The advice stays in effect after it is freed.
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size := ctypes.c_size_t(_HUGE_PAGE_HEAP_BYTES)):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
