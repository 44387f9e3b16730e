"""A setting of the allocator, for programs that train."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in trim_threshold, mmap_threshold:
            ctypes.CDLL(None).mallopt(option, 2**30)
