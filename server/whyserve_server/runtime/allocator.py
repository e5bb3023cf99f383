"""Controls glibc's malloc. With another C library, these functions do nothing."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator() -> None:
    """Reuse large buffers across calls and threads. Call this before threads start.

    gRPC, protobuf and TensorFlow copy messages with the GIL held, and page faults in a fresh buffer take
    several times as long as the copy.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, os.process_cpu_count())
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def release_free_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
